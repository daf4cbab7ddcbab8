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
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.backends.ops import Sample


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.tokens = []

    def put(self, value):
        self.tokens.append(value)

    def end(self):
        pass


WAYS = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    # It could change the model, so the guards are checked after each token.
    "greedy, with the caller's own streamer": {"do_sample": False, "streamer": Collector()},
}


def microseconds(model, options):
    """The medians of a token's time in Python, in the sampling op, and in the model's step."""
    launch, calls = CpuPlan._launch, []

    def timed(plan, *arguments):
        start = time.perf_counter()
        launch(plan, *arguments)
        calls.append((plan, start, time.perf_counter()))

    with mock.patch.object(CpuPlan, "_launch", timed):
        ids = torch.tensor([[100]])
        model.generate(ids, max_new_tokens=200, eos_token_id=None, **options)
    tokens = [
        (after[1] - step[2] - (own := draw[2] - draw[1]), own, step[2] - step[1])
        for step, draw, after in zip(calls, calls[1:], calls[2:], strict=False)
        if isinstance(draw[0].ops[0], Sample)
    ]
    return [1e6 * median(each) for each in zip(*tokens, strict=True)]


def main():
    model = xpu_llm.AutoModelForCausalLM.from_pretrained(SMALL, load_in_4bit=True)
    print("| Microseconds | Python | Sampling op | Model's step |\n|---|--:|--:|--:|")
    for name, options in WAYS.items():
        print(f"| {name} | {' | '.join(f'{each:,.0f}' for each in microseconds(model, options))} |")


if __name__ == "__main__":
    main()
