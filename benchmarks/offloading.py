"""Times a mixture with its experts on the host beside one that is whole, in alternating runs.

    python benchmarks/offloading.py --device xpu

Both have random weights at sym_int4, with the widths of Qwen3.5-35B-A3B, and fewer layers, experts
and tokens. On a CPU they do the same arithmetic, so the difference is what the split itself costs.
"""

import argparse
import copy
import time
from functools import partial
from statistics import median

import torch
import transformers

import xpu_llm
from engines import paired_ratio, take_turns
from xpu_llm.mixins import extend
from xpu_llm.quant.host_experts import HostExperts, routed_experts

# A prompt's tokens, and the new ones.
WORKS = {"Decode": (1, 32), "Prefill of 128": (128, 1)}


def seconds(model, prompt, new):
    ids = torch.arange(prompt, device=model.device)[None]
    start = time.perf_counter()
    model.generate(ids, max_new_tokens=new, eos_token_id=None, do_sample=False).tolist()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    parser.add_argument("--layers", type=int, default=4, help="4 or more")
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe_text", num_hidden_layers=options.layers, num_experts=8, vocab_size=1024
    )
    floats = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    whole = xpu_llm.optimize_model(floats.eval().requires_grad_(False), "sym_int4")
    split = copy.deepcopy(whole)
    for module in routed_experts(split).values():
        extend(module, HostExperts)
    models = {"whole": whole.to(options.device), "split": split.to(options.device)}
    assert all(xpu_llm.explain(each).fused for each in models.values())

    print("| Work | Tokens/s, split | To whole | More for a layer's step |\n|---|--:|--:|--:|")
    for title, (prompt, new) in WORKS.items():
        contestants = {name: partial(seconds, each, prompt, new) for name, each in models.items()}
        results = take_turns(options.runs, contestants)
        rate = max(prompt, new) / median(each["split"] for each in results)
        more = median(each["split"] - each["whole"] for each in results) / new / options.layers
        ratio = paired_ratio(results, "whole", "split")
        print(f"| {title} | {rate:,.1f} | {ratio:.2f}x | {more * 1e6:,.0f} us |")


if __name__ == "__main__":
    main()
