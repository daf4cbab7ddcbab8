"""Times xpu_llm at sym_int4 beside llama.cpp at Q4_0 and stock Transformers, in alternating runs.

pip install ".[benchmark]" && python benchmarks/compare.py
"""

import argparse
import json
import platform
import re
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

import psutil

from engines import (
    LlamaCpp,
    Ours,
    Stock,
    Work,
    add_baseline_option,
    check_baseline,
    in_own_process,
    paired_ratio,
    take_turns,
)
from gguf_files import gguf_of
from limits import Bandwidth

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
DECODE = Work(new=64)
SHORT_CONTEXT, LONG_CONTEXT = 1024, 4352


@dataclass(frozen=True)
class Row:
    title: str
    work: Work
    not_for: str | None = None
    """The default model that this row leaves out."""
    peer: Work | None = None
    """Other work of our own to compare with, in place of llama.cpp."""
    with_stock: bool = False
    runs: int = 5
    """Quick work gets more, since a neighbour's burst can cover the whole of one run."""

    @property
    def is_time(self):
        return self.work.method == "forward_milliseconds"

    @property
    def length(self):
        is_short = self.work.context + self.work.prompt + self.work.new <= SHORT_CONTEXT
        return SHORT_CONTEXT if is_short else LONG_CONTEXT


_LONG_DECODE = replace(DECODE, context=4096)
_LONG_FP8 = replace(_LONG_DECODE, kv_cache="fp8")
_FORWARD = Work(context=128, method="forward_milliseconds")
_COPYING = replace(DECODE, method="copying_rate")
# Peak memory is read after the first two.
ROWS = {
    "decode": Row("Decode", DECODE, with_stock=True, runs=9),
    "prefill": Row("Prefill of 512", Work(prompt=512), with_stock=True, runs=3),
    "sampled": Row("Decode, sampled", replace(DECODE, sampled=True), LARGE, runs=15),
    "batch": Row("Decode of 8, to our 1", replace(DECODE, batch=8), SMALL, peer=DECODE),
    "verify": Row("4 drafts, to 1 token, ms", replace(_FORWARD, prompt=5), peer=_FORWARD, runs=9),
    "lookup": Row("Prompt lookup, to none", replace(_COPYING, drafts=4), SMALL, peer=_COPYING),
    "long-decode": Row("Decode after 4,096", _LONG_DECODE, LARGE),
    "long-decode-fp8": Row("Decode after 4,096, FP8", _LONG_FP8, LARGE),
    "fp8-gain": Row("FP8 cache, to the normal", _LONG_FP8, LARGE, peer=_LONG_DECODE, runs=15),
    "long-prefill": Row("Prefill of 4,096", Work(prompt=4096), LARGE, runs=3),
}


def alternate(runs, contestants, is_time=False):
    """Each contestant's median, and as "gain", our speed as a multiple of the baseline's."""
    results = take_turns(runs, contestants)
    medians = {name: median(each[name] for each in results) for name in contestants}
    if "baseline" in contestants:
        medians["gain"] = paired_ratio(results, "ours", "baseline") ** (-1 if is_time else 1)
    return medians


class Comparison:
    """One model, in every engine."""

    def __init__(self, model, options, stack):
        self.model, self.options, self._stack = model, options, stack
        self._engines = {}
        needs_file = options.gguf or "llama.cpp" in options.peers
        self.gguf = gguf_of(model, options.gguf or "Q4_0") if needs_file else None
        self.source = self.gguf if options.gguf else model
        self.ours = self.engine(Ours, self.source)
        self.weight_bytes, self.backend = self.ours("describe")
        self.memory = {"weights": self.weight_bytes, "load": self.ours("memory_growth")}
        self.pythons = {"ours": None}
        self.versions = {"ours": self.ours}
        if options.baseline:
            self.pythons["baseline"] = options.baseline
            self.versions["baseline"] = self.engine(Ours, self.source, python=options.baseline)
            check_baseline(*self.versions.values())

    def engine(self, kind, path, **extra):
        key = kind, path, *extra.values()
        if key not in self._engines:
            arguments = path, self.options.threads, self.options.device
            call = self._stack.enter_context(in_own_process(kind, *arguments, **extra))
            call("load")
            self._engines[key] = call
        return self._engines[key]

    def engines_for(self, row):
        engines = dict(self.versions)
        if "llama.cpp" in self.options.peers and row.peer is None:
            # Its flash attention helps some work and hurts other, so it gets the better of both.
            for name, flash in (("peer", False), ("peer, flash", True)):
                engines[name] = self.engine(LlamaCpp, self.gguf, length=row.length, flash=flash)
        if "stock" in self.options.peers and row.with_stock:
            engines["stock"] = self.engine(Stock, self.model)
        return engines

    def measure(self, row):
        engines = self.engines_for(row)
        jobs = {name: (call, row.work) for name, call in engines.items()}
        if "stock" in jobs and row.work.new > 1:
            # It is ten times slower, and its rate does not depend on the count.
            jobs["stock"] = engines["stock"], replace(row.work, new=8)
        if row.peer is not None:
            jobs["peer"] = self.ours, row.peer
        if row.work == DECODE:
            jobs["bandwidth"] = self.engine(Bandwidth, ""), row.work
        runs = {name: lambda job=job: job[0](job[1].method, job[1]) for name, job in jobs.items()}
        result = alternate(self.options.runs or row.runs, runs, row.is_time)
        if "peer, flash" in result:
            result["peer"] = max(result["peer"], result.pop("peer, flash"))
        if row.with_stock:
            self.memory |= {name: call("memory_growth") for name, call in engines.items()}
        return result

    def prefill_memory(self):
        growth = {length: {} for length in (2048, 4096, 8192)}
        arguments = self.source, self.options.threads, self.options.device
        for name, python in self.pythons.items():
            with in_own_process(Ours, *arguments, python=python) as call:
                call("load")
                for length, size in call("prefill_memory", list(growth)).items():
                    growth[length][name] = size / 1e6
        return growth

    def time_loading(self):
        """This goes last, since it leaves our engines with the models that they saved."""
        engines = self.engines_for(replace(ROWS["decode"], with_stock=False))
        engines.pop("peer, flash", None)
        with tempfile.TemporaryDirectory() as folder:
            for name, call in self.versions.items():
                call("save", Path(folder, name))
                call("load_from", Path(folder, name))
            runs = {name: lambda c=call: c("time_to_first_token") for name, call in engines.items()}
            return alternate(self.options.runs or Row.runs, runs, is_time=True)


def print_cells(title, cells):
    print(f"| {title:<26} | {' | '.join(f'{cell:>9}' for cell in cells)} |", flush=True)


def print_row(title, result, digits=1):
    def figure(key):
        return f"{result[key]:,.{digits}f}" if key in result else ""

    ratio = f"{result['ours'] / result['peer']:.2f}x" if "peer" in result else ""
    cells = [*map(figure, ("ours", "peer", "stock")), ratio]
    if "baseline" in result:
        cells += [figure("baseline"), f"{result['gain']:.2f}x" if "gain" in result else ""]
    print_cells(title, cells)


def report(model, options):
    with ExitStack() as stack:
        comparison, results = Comparison(model, options, stack), {}
        print(f"\n{model}, on {comparison.backend}\n")
        titles = ["xpu_llm", "peer", "stock", "ratio"]
        titles += ["baseline", "speed-up"] if options.baseline else []
        print_cells("tokens/s", titles)
        print(f"|{'-' * 28}|{'----------:|' * len(titles)}")
        for name, row in ROWS.items():
            if name in options.rows and model != row.not_for:
                results[name] = comparison.measure(row)
                print_row(row.title, results[name])
        if "load" in options.rows and model != SMALL:
            results["load"] = comparison.time_loading()
            print_row("Load to first token, s", results["load"], digits=2)
        is_measurable = sys.platform == "linux" and options.device == "cpu"
        if "prefill-memory" in options.rows and model != LARGE and is_measurable:
            for length, sizes in comparison.prefill_memory().items():
                print_row(f"Prefill of {length:,}, MB", sizes, digits=0)
        results["memory"] = memory = comparison.memory

    if "ours" in memory:
        print_row("Peak memory, MB", {name: size / 1e6 for name, size in memory.items()}, digits=0)
    weights = memory["weights"]
    print(
        f"\nWeights: {weights / 1e6:,.0f} MB. Quantizing while loading raised peak memory", end=""
    )
    print(f" by {memory['load'] / weights:.2f}x that.")
    if decode := results.get("decode"):
        streamed, ceiling = decode["ours"] * weights, decode["bandwidth"]
        print(f"Decode reads them at {streamed / 1e9:.1f} GB/s:", end=" ")
        print(f"{streamed / ceiling:.0%} of the {ceiling / 1e9:.1f} GB/s that memory streams at.")
    return results


def processor():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    rows, peers = [*ROWS, "load", "prefill-memory"], ["llama.cpp", "stock"]
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGE], help="hub names or folders")
    parser.add_argument("--rows", nargs="+", default=rows, choices=rows)
    parser.add_argument("--peers", nargs="*", default=peers, choices=peers)
    add_baseline_option(parser)
    parser.add_argument("--gguf", help="a llama.cpp format, such as Q4_K_M, for both to load")
    parser.add_argument("--runs", type=int, help="for each row; by default, 3 to 15")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()

    packages = ["torch", "transformers", *["llama-cpp-python"] * ("llama.cpp" in options.peers)]
    try:
        versions = ", ".join(f"{name} {version(name)}" for name in packages)
    except ImportError as error:
        sys.exit(f'{error}. Run: pip install ".[benchmark]"')
    print(f"{processor()}, {options.threads} threads; {versions}; medians")
    print("The peer is llama.cpp, unless the row names other work of our own.")
    results = {model: report(model, options) for model in options.models}
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
