"""Times each family beside Llama, in weights multiplied per second.

    python benchmarks/families.py

The models have random weights at sym_int4, the widths of a real one, and fewer layers.
"""

import argparse
import time
import warnings
from functools import partial
from statistics import median

import psutil
import torch
import transformers

import xpu_llm
from xpu_llm.quant import PackedExperts, PackedWeight

TOKENS, PROMPT = 32, 512
_NAMES = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
# Each type's sizes, in the order above, are those of the model that its comment names.
SIZES = {
    "llama": ((2048, 8192, 32, 8, 128256), {"head_dim": 64}),  # Llama 3.2 1B
    "starcoder2": ((3072, 12288, 24, 2, 49152), {"sliding_window": 4096}),  # 3B
    "opt": ((2048, 8192, 32, 32, 50272), {"ffn_dim": 8192, "word_embed_proj_dim": 2048}),  # 1.3B
    "qwen3": ((2048, 6144, 16, 8, 151936), {"head_dim": 128}),  # 1.7B
    "gemma3_text": ((1152, 6912, 4, 1, 262144), {"head_dim": 256, "sliding_window": 512}),  # 1B
    "qwen3_moe": (  # 30B-A3B, with a quarter of its experts
        (2048, 6144, 32, 4, 151936),
        {
            "head_dim": 128,
            "num_experts": 32,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
    ),
    "qwen3_5_text": (  # 0.8B
        (1024, 3584, 8, 2, 248320),
        {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    ),
    "qwen3_5_moe_text": (  # 35B-A3B, with an eighth of its experts
        (2048, 512, 16, 2, 248320),
        {
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "num_experts": 32,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
    ),
}


def random_model(model_type, layers, device):
    sizes, others = SIZES[model_type]
    entries = dict(zip(_NAMES.split(), sizes, strict=True)) | others
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=layers, tie_word_embeddings=True, **entries
    )
    with transformers.initialization.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    # Drawing every weight afresh would take longer than all the rest.
    noise = (0.02 * torch.randn(1_000_003)).bfloat16()
    for parameter in model.parameters():
        for part in parameter.view(-1).split(len(noise)) if parameter.ndim > 1 else ():
            part.copy_(noise[: len(part)])
        if parameter.ndim == 1:
            parameter.uniform_(0, 1)
    return xpu_llm.optimize_model(model.eval()).to(device)


def active_weights(model):
    """Of the packed ones, without the experts that a token passes over."""
    packed = [each for each in model.parameters() if isinstance(each, PackedWeight)]
    chosen = getattr(model.config, "num_experts_per_tok", 0)
    return sum(
        each.numel() * (chosen / len(each) if isinstance(each, PackedExperts) else 1)
        for each in packed
    )


def weights_per_second(model, prompt, new):
    ids = 100 + torch.arange(prompt, device=model.device)[None]
    options = {"attention_mask": torch.ones_like(ids), "eos_token_id": None, "pad_token_id": 0}
    # Only a prompt's last token meets the head.
    head = model.get_output_embeddings().weight.numel()
    weights = (prompt + new - 1) * (active_weights(model) - head) + new * head
    start = time.perf_counter()
    model.generate(ids, max_new_tokens=new, do_sample=False, **options).cpu()
    return weights / (time.perf_counter() - start)


def compared(models, runs, *work):
    """The first model's rate, and its ratio to the second's."""
    pairs = [[weights_per_second(each, *work) for each in models] for _ in range(runs + 1)][1:]
    ratio = median(own / other for own, other in pairs)
    return f"{median(own for own, _ in pairs) / 1e9:.0f} | {ratio:.2f}x"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--families", nargs="+", default=list(SIZES)[1:], choices=SIZES)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("error", xpu_llm.SlowPathWarning)

    build = partial(random_model, layers=options.layers, device=options.device)
    llama = build("llama")
    print("| Family | Decode, billions/s | To Llama | Prefill | To Llama |\n|---|--:|--:|--:|--:|")
    for name in options.families:
        models = build(name), llama
        cells = (compared(models, options.runs, *work) for work in ((1, TOKENS), (PROMPT, 1)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
