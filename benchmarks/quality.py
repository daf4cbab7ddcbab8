"""How far a low-bit model's predictions are from those of the float32 model.

python benchmarks/quality.py --text FILE
"""

import argparse
from pathlib import Path

import torch
import transformers

import xpu_llm

WINDOW = 512


@torch.no_grad()
def log_probabilities(model, windows):
    return torch.cat([model(ids[None]).logits[0, :-1].float().log_softmax(-1) for ids in windows])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", default=["sym_int4", "sym_int8"])
    parser.add_argument("--kv-cache", default="normal")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    if len(ids) < options.tokens:
        parser.error(f"{options.text} has only {len(ids)} tokens. Lower --tokens.")
    windows = torch.tensor(ids[: options.tokens]).split(WINDOW)
    targets = torch.cat([window[1:] for window in windows])
    stock = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    exact = log_probabilities(stock, windows)
    del stock

    print("| Format | KL divergence | Same top token | Perplexity |\n|---|--:|--:|--:|")
    for name in ["float32", *options.formats]:
        ours = exact
        if name != "float32":
            model = xpu_llm.AutoModelForCausalLM.from_pretrained(
                options.model, load_in_low_bit=name, kv_cache=options.kv_cache
            )
            ours = log_probabilities(model, windows)
        divergence = (exact.exp() * (exact - ours)).sum(-1).mean()
        agreement = (ours.argmax(-1) == exact.argmax(-1)).float().mean()
        perplexity = torch.nn.functional.nll_loss(ours, targets).exp()
        print(f"| {name} | {divergence:.4f} | {agreement:.1%} | {perplexity:.2f} |", flush=True)


if __name__ == "__main__":
    main()
