"""Times the check of drafted tokens, and what a useless MTP head costs, on a random Qwen3.5.

python benchmarks/mtp.py
"""

import argparse
import time
from statistics import median

import torch

import xpu_llm
from random_models import files_of
from xpu_llm.kv import DynamicNormalCache
from xpu_llm.loading.mtp import load_head
from xpu_llm.patches.generation.mtp import MtpHead, attach_head
from xpu_llm.runtime.runner import Inputs
from xpu_llm.runtime.static_step import StaticStep

DRAFTS = 3


def ratios(ways, runs, clock):
    """The first way's median seconds, and the median ratio of each other way to it."""

    def seconds(way):
        start = clock()
        way()
        return clock() - start

    rows = [[seconds(way) for way in ways] for _ in range(runs)]
    others = (median(row[index] / row[0] for row in rows) for index in range(1, len(ways)))
    return median(row[0] for row in rows), *others


def checking(model, prompt, clock):
    runner = model.model.fusion.current(model.model, model).whole.runner
    caches = [DynamicNormalCache(config=model.config) for _ in range(2)]
    for cache in caches:
        cache.fits(runner.layout)
        runner(Inputs(prompt, cache))
    step = StaticStep(runner, caches[0], prompt[:, 0], None, None)
    bare = runner.step(runner.prepare(Inputs(prompt[:, : 1 + DRAFTS], caches[1])), caches[1])

    def check():
        step(prompt[:, :DRAFTS])
        step.take_back(1)

    one, checked, kernels = ratios([step, check, lambda: runner.plan.run(bare)], 15, clock)
    print(f"One token: {one * 1e3:.1f} ms")
    print(f"Checking {DRAFTS} drafts, and taking one back: {checked:.2f}x")
    print(f"As many tokens, with no way back: {kernels:.2f}x")


def with_useless_head(model, prompt, tokens, runs, clock):
    decoder = model.model
    attach_head(model, MtpHead(decoder.layers, decoder.norm, model.config).to(model.dtype))
    # Its drafts then ignore the text.
    model.mtp_head.embedding_proj.weight.zero_()
    load_head(model)

    def generate(use_mtp, tokens=tokens):
        model.generate(prompt, max_new_tokens=tokens, eos_token_id=None, use_mtp=use_mtp)

    # The first trials are free of the bound.
    generate(True, 24)
    _, drafted = ratios([lambda: generate(False), lambda: generate(True)], runs, clock)
    print(f"{tokens} tokens with a useless head: {drafted:.3f}x the time")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--runs", type=int, default=5, help="0 only times the check")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    options = parser.parse_args()

    folder, _ = files_of("qwen3_5_text", options.layers)
    model, prompt = xpu_llm.AutoModelForCausalLM.load_low_bit(folder), torch.randint(9999, (1, 32))
    clock = time.process_time if options.cpu_time else time.perf_counter
    with torch.no_grad():
        checking(model, prompt, clock)
        if options.runs:
            with_useless_head(model, prompt, options.tokens, options.runs, clock)


if __name__ == "__main__":
    main()
