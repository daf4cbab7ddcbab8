"""How far low-bit models' predictions are from those of the float32 model.

python benchmarks/quality.py --text FILE --formats sym_int4 sym_int4+self --llama-cpp Q4_0
"""

import argparse
from functools import partial
from pathlib import Path

import gguf
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import xpu_llm
from gguf_files import gguf_of
from xpu_llm.cli.scoring import logits_of, predictions, score
from xpu_llm.cli.text import read_text

WINDOW = 512
_MODIFIERS = {"self": {"calibration": "self"}, "mixed": {"mixed_precision": True}}


def ours(name, spec, kv_cache="normal"):
    """`spec` is a GGUF file, or a format with any of the modifiers, joined by "+"."""
    auto, options = xpu_llm.AutoModelForCausalLM, {"dtype": torch.float32, "kv_cache": kv_cache}
    if spec and spec.endswith(".gguf"):
        model, _ = auto.from_gguf(spec, **options)
    else:
        low_bit, *modifiers = spec.split("+") if spec else [None]
        for modifier in modifiers:
            if modifier not in _MODIFIERS:
                raise SystemExit(f"{spec}: a format takes only +{' and +'.join(_MODIFIERS)}.")
            options |= _MODIFIERS[modifier]
        model = auto.from_pretrained(name, load_in_low_bit=low_bit, **options)
    return logits_of(model), xpu_llm.explain(model).weight_bytes


def plainly_rounded(name):
    """Q4_0's rounding, for any architecture. The embedding and the head stay float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    kind, size = gguf.GGMLQuantizationType.Q4_0, xpu_llm.explain(model).weight_bytes
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            rows = module.weight.T if isinstance(module, Conv1D) else module.weight
            packed = gguf.quantize(rows.contiguous().numpy(force=True), kind)
            rows.copy_(torch.from_numpy(gguf.dequantize(packed, kind)))
            size -= rows.nbytes - packed.nbytes
    return logits_of(model), size


def llama_cpp(name, kind):
    from llama_cpp import Llama

    path = gguf_of(name, kind)
    model = Llama(str(path), n_ctx=WINDOW, n_batch=WINDOW, logits_all=True, verbose=False)

    def logits(ids):
        model.reset()
        model.eval(ids.tolist())
        return torch.tensor(model.scores[: len(ids)])

    return logits, path.stat().st_size


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True, help="a text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--formats",
        nargs="*",
        default=["sym_int4", "sym_int8"],
        help="formats, with +self to calibrate or +mixed for mixed precision, or GGUF files",
    )
    parser.add_argument("--kv-cache", default="normal", help="for each of --formats")
    parser.add_argument("--caches", nargs="*", default=[], help="caches, with float32 weights")
    parser.add_argument("--llama-cpp", nargs="*", default=[], help="its formats, such as Q4_K_M")
    parser.add_argument("--plain", action="store_true", help="add plain rounding to 4 bits")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    name, tokenizer = options.model, transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(read_text(options.text), verbose=False).input_ids
    if len(ids) < options.tokens:
        parser.error(f"{options.text} has only {len(ids)} tokens. Lower --tokens.")
    windows = torch.tensor(ids[: options.tokens]).split(WINDOW)
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact, size = list(predictions(logits_of(stock), windows)), xpu_llm.explain(stock).weight_bytes
    del stock

    def report(title, predicted, size):
        found = score(windows, predicted, exact)
        cells = f"{found.kl_divergence:.4f} | {found.same_top_token:.1%} | {found.perplexity:.2f}"
        print(f"| {title} | {size / 1e6:,.1f} | {cells} |", flush=True)

    print("| Format | MB | KL divergence | Same top token | Perplexity |\n|---|--:|--:|--:|--:|")
    report("float32", exact, size)
    loaders = {spec: partial(ours, name, spec, options.kv_cache) for spec in options.formats}
    loaders |= {f"{kind} cache": partial(ours, name, None, kind) for kind in options.caches}
    loaders |= {f"llama.cpp {kind}": partial(llama_cpp, name, kind) for kind in options.llama_cpp}
    loaders |= {"plain rounding": partial(plainly_rounded, name)} if options.plain else {}
    for title, load in loaders.items():
        logits, size = load()
        report(title, predictions(logits, windows), size)
        del logits


if __name__ == "__main__":
    main()
