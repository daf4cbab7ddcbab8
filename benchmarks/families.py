"""Times each family beside Llama, in weights multiplied per second, in alternating runs.

    python benchmarks/families.py --llama-cpp

The models have random weights at sym_int4, the widths of a real one, and fewer layers.
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median

import psutil

from engines import (
    LlamaCpp,
    Ours,
    Work,
    add_baseline_option,
    check_baseline,
    in_own_process,
    paired_ratio,
    take_turns,
)
from random_models import SIZES, WITH_GGUF, files_of

# Each with its number of runs.
WORKS = {"Decode": (Work(new=32), 9), "Prefill of 512": (Work(prompt=512), 3)}
TITLES = (
    "Family",
    "Work",
    "Tokens/s",
    "Billion weights/s",
    "To Llama",
    "To llama.cpp",
    "To baseline",
)


class Family(Ours):
    def hide_families(self):
        from xpu_llm.families.registry import FAMILIES

        FAMILIES.clear()

    def text_of(self, work):
        self.rate(work)
        return tuple(self.output[0].tolist())

    def load_if_fast(self, path):
        """An earlier version may have no fast path for the family."""
        try:
            self.load_from(path)
            self.rate(Work())
        except self.xpu_llm.SlowPathWarning:
            return False
        return True


def measure(engines, peers, work, runs):
    """The cells of one row."""
    contestants = {name: partial(call, "rate", work) for name, call in engines.items()}
    if peers:
        # The same tokens go to the same experts.
        fed = work if work.new == 1 else replace(work, ids=engines["ours"]("text_of", work))
        contestants |= {name: partial(call, "rate", fed) for name, call in peers.items()}
    results = take_turns(runs, contestants)
    ratio = partial(paired_ratio, results, "ours")
    own, llama = (engines[name]("per_token", work).weights for name in ("ours", "llama"))
    rate = median(each["ours"] for each in results)
    return [
        f"{rate:,.1f}",
        f"{rate * own / 1e9:.0f}",
        f"{ratio('llama') * own / llama:.2f}x",
        # Its flash attention helps some work and hurts other, so it gets the better of both.
        f"{min(map(ratio, peers)):.2f}x" if peers else "",
        f"{ratio('baseline'):.2f}x" if "baseline" in engines else "",
    ]


def report(files, options, stack):
    def start(kind, **extra):
        arguments = "", options.threads, options.device
        return stack.enter_context(in_own_process(kind, *arguments, **extra))

    ours, llama = start(Family), start(Family)
    llama("load_from", files["llama"][0])
    if options.hide_families:
        ours("hide_families")
    if baseline := options.baseline and start(Family, python=options.baseline):
        check_baseline(ours, baseline)
    flashes = {"peer": False, "peer, flash": True} if options.llama_cpp else {}
    llama_cpps = {name: start(LlamaCpp, flash=flash) for name, flash in flashes.items()}

    print(f"| {' | '.join(TITLES)} |\n|---|---|{'--:|' * (len(TITLES) - 2)}")
    for family in options.families:
        checkpoint, gguf = files[family]
        ours("load_from", checkpoint)
        engines, peers = {"ours": ours, "llama": llama}, llama_cpps if gguf else {}
        if baseline and baseline("load_if_fast", checkpoint):
            engines["baseline"] = baseline
        for peer in peers.values():
            peer("load_from", gguf)
        for title, (work, runs) in WORKS.items():
            cells = measure(engines, peers, work, options.runs or runs)
            print(f"| {family} | {title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--families", nargs="+", default=list(SIZES)[1:], choices=SIZES)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--llama-cpp", action="store_true", help="also time it on Qwen3.5, at Q4_0")
    parser.add_argument("--hide-families", action="store_true", help="leave each to recognition")
    add_baseline_option(parser)
    parser.add_argument("--build-only", action="store_true", help="make the models, and time none")
    parser.add_argument("--runs", type=int, help="for each row; by default, 3 or 9")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    options = parser.parse_args()
    if options.layers < 4 and set(options.families) & set(WITH_GGUF):
        parser.error("Qwen3.5 needs --layers 4 or more, since every fourth layer is attention.")

    files = {
        name: files_of(name, options.layers, options.llama_cpp and name in WITH_GGUF)
        for name in ["llama", *options.families]
    }
    if not options.build_only:
        with ExitStack() as stack:
            report(files, options, stack)


if __name__ == "__main__":
    main()
