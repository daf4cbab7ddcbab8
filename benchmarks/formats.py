"""Times each weight format beside sym_int4, in alternating runs.

python benchmarks/formats.py
"""

import argparse
import time
from functools import partial
from statistics import median

import psutil

from compare import LARGE
from engines import Ours, Work, in_own_process
from xpu_llm.quant import CHOICES

WORKS = Work(new=12), Work(prompt=128)


def ratio(work, runs, engine, baseline):
    """The median over pairs of runs, which drift in the machine's speed affects least."""
    return median([engine("rate", work) / baseline("rate", work) for _ in range(runs + 1)][1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=LARGE, help="a hub name or a folder")
    parser.add_argument("--formats", nargs="+", default=list(CHOICES), help="+mixed may follow one")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    options = parser.parse_args()

    start = partial(in_own_process, Ours, options.model, options.threads, options.device)
    print("| Format | MB | Decode | Prefill | Seconds to quantize |\n|---|--:|--:|--:|--:|")
    with start() as baseline:
        baseline("load")
        for spec in options.formats:
            low_bit = spec.removesuffix("+mixed")
            with start(low_bit=low_bit, mixed_precision=low_bit != spec) as engine:
                began = time.perf_counter()
                engine("load")
                seconds, (size, _) = time.perf_counter() - began, engine("describe")
                ratios = (f"{ratio(work, options.runs, engine, baseline):.2f}x" for work in WORKS)
                cells = f"{size / 1e6:,.0f} | {' | '.join(ratios)} | {seconds:.0f}"
                print(f"| {spec} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
