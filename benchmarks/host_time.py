"""Times what the host does between two native decode steps.

python benchmarks/host_time.py
"""

import time
from statistics import median
from unittest import mock

import torch
import transformers

import xpu_llm
from compare import SMALL
from xpu_llm.backends import cpu


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.tokens = []

    def put(self, value):
        self.tokens.append(value)

    def end(self):
        pass


SAMPLED = {"do_sample": True, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
WAYS = {
    "greedy": {"do_sample": False},
    "sampled": SAMPLED,
    "greedy, with a streamer": {"do_sample": False, "streamer": Collector()},
    "sampled, with a streamer": SAMPLED | {"streamer": Collector()},
}


def microseconds(model, options):
    """The medians of a token's time in Python, in the sampling op, and in the model's step."""
    calls, clock, extension = [], time.perf_counter, cpu._extension()
    run = extension.run

    def timed(isa, ops, count, step, threads):
        start = clock()
        run(isa, ops, count, step, threads)
        calls.append((count, start, clock()))

    with mock.patch.object(extension, "run", timed):
        ids = torch.tensor([[100]])
        model.generate(ids, max_new_tokens=200, eos_token_id=None, **options)
    tokens = [
        (after[1] - step[2] - (own := draw[2] - draw[1]), own, step[2] - step[1])
        for step, draw, after in zip(calls, calls[1:], calls[2:], strict=False)
        # The sampling op has a call to itself.
        if draw[0] == 1
    ]
    return [1e6 * median(each) for each in zip(*tokens, strict=True)]


def main():
    model = xpu_llm.AutoModelForCausalLM.from_pretrained(SMALL, load_in_4bit=True)
    print("| Microseconds | Python | Sampling op | Model's step |\n|---|--:|--:|--:|")
    for name, options in WAYS.items():
        print(f"| {name} | {' | '.join(f'{each:,.0f}' for each in microseconds(model, options))} |")


if __name__ == "__main__":
    main()
