"""Times `generate` beside the faster of llama.cpp and ik_llama.cpp, in alternating runs.

python benchmarks/peers.py --llama-bench PATH --ik-llama-bench PATH --json figures.json
"""

import argparse
import json
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median

import psutil

from compare import LARGE, SMALL, processor
from engines import Ours, Stock, Work, in_own_process, paired_ratio
from gguf_files import gguf_of
from limits import Bandwidth, arithmetic_peaks
from llama_bench import IkLlamaBench, LlamaBench
from random_models import files_of

MIXTURE = "qwen3_5_moe_text"
DECODE, PREFILL, SMALL_DECODE = Work(new=32), Work(prompt=512), Work(new=128)
FILES = "Q4_K_M", "IQ4_XS", "Q8_0", "Q3_K_M", "Q2_K"
FLOATS = "bf16", "fp16", "fp8_e4m3"
STOCK, OURSELVES = "stock", "one sequence"


@dataclass(frozen=True)
class Row:
    model: str
    title: str
    work: Work
    formats: tuple[str, ...]
    """Ours. Each is a name of `low_bit`, a saved checkpoint, or the peer's own file."""
    peer: str
    """The kind of GGUF file that the peers get, or what stands in for them."""
    caches: tuple[str, ...] = ("normal",)

    def __str__(self):
        size = self.model.split("-")[-2] if self.model != MIXTURE else "Qwen3.5 mixture"
        return f"{self.title}, {size}"


def _rows():
    for formats, peer in [(("sym_int4", "auto"), "Q4_0"), *(((each,), each) for each in FILES)]:
        yield Row(LARGE, "Decode", DECODE, formats, peer)
        yield Row(LARGE, "Prefill", PREFILL, formats, peer)
    yield Row(LARGE, "Batch of 8", replace(DECODE, batch=8, new=16), ("auto",), OURSELVES)
    yield Row(LARGE, "Prefill", PREFILL, FLOATS, STOCK)
    small = partial(Row, SMALL, formats=("sym_int4", "auto"), peer="Q4_0")
    yield small("Decode", SMALL_DECODE)
    yield small("Sampled decode", replace(SMALL_DECODE, sampled=True))
    for context in (4096, 16384):
        work, caches = replace(DECODE, context=context), ("normal", "int8")
        yield small(f"Decode after {context:,}", work, formats=("auto",), caches=caches)
    yield Row(MIXTURE, "Decode", DECODE, ("sym_int4",), "Q4_0")
    yield Row(MIXTURE, "Prefill", PREFILL, ("sym_int4",), "Q4_0")


class Contest:
    """The engines for one model and one peer."""

    def __init__(self, model, options, stack):
        self.model, self.options, self._stack, self._engines = model, options, stack, {}

    def _engine(self, kind, path, **extra):
        key = kind, path, *extra.values()
        if key not in self._engines:
            started = in_own_process(kind, path, self.options.threads, "cpu", **extra)
            self._engines[key] = self._stack.enter_context(started)
            self._engines[key]("load")
            self._engines[key]("rate", Work(prompt=8, new=2))
        return self._engines[key]

    def _file(self, kind):
        if self.model == MIXTURE:
            return files_of(MIXTURE, self.options.layers, True)[1]
        return gguf_of(self.model, kind)

    def ours(self, format, peer):
        if self.model == MIXTURE:
            return self._engine(Ours, files_of(MIXTURE, self.options.layers, True)[0])
        if format == peer or Path(format).is_dir():
            return self._engine(Ours, self._file(peer) if format == peer else format)
        return self._engine(Ours, self.model, low_bit=format)

    def peers(self, row):
        if row.peer == OURSELVES:
            return {OURSELVES: partial(self.ours(row.formats[0], None), "rate", DECODE)}
        if row.peer == STOCK:
            dtypes = "float32", "bfloat16"
            each = [(self._engine(Stock, self.model, dtype=dtype), dtype) for dtype in dtypes]
            # Without instructions for it, a whole prompt in bfloat16 takes minutes.
            best, dtype = max(each, key=lambda pair: pair[0]("rate", Work(prompt=64)))
            return {f"stock {dtype}": partial(best, "rate", row.work)}
        job = self.model, self._file(row.peer), row.work
        return {f"{each.name} {row.peer}": partial(each.rate, *job) for each in self.options.peers}

    def measure(self, row):
        """Yields a line for each of our formats and caches."""
        ours = {
            (format, cache): (self.ours(format, row.peer), replace(row.work, kv_cache=cache))
            for format in row.formats
            for cache in row.caches
        }
        peers = self.peers(row)
        turn = {key: partial(call, "rate", work) for key, (call, work) in ours.items()} | peers
        if row.work.new > 1:
            turn["bandwidth"] = partial(self._engine(Bandwidth, ""), "rate", row.work)
        is_long = row.work.new == 1 or row.work.context
        runs = self.options.long_runs if is_long else self.options.runs
        # The peers take minutes to fill such a context, each time.
        runs = 1 if row.work.context > 4096 else runs
        results = [{name: run() for name, run in turn.items()} for _ in range(runs)]
        rates = {name: median(each[name] for each in results) for name in turn}
        best = max(peers, key=rates.get)
        for key, (call, work) in ours.items():
            cost, rate, (format, cache) = call("per_token", work), rates[key], key
            is_memory_bound = row.work.new > 1 and row.work.batch == 1
            yield {
                "work": str(row),
                "format": Path(format).name + f", {cache} cache" * (cache != "normal"),
                "rate": rate,
                "peers": {name: rates[name] for name in peers},
                "ratio": paired_ratio(results, key, best),
                "bandwidth": rate * cost.bytes / rates["bandwidth"] if is_memory_bound else None,
                "peak": rate * cost.weights / self.options.peaks[format in FLOATS],
                "bytes_per_second": rates.get("bandwidth"),
            }


def print_line(line):
    peers = ", ".join(f"{name} {rate:.1f}" for name, rate in line["peers"].items())
    share = f"{line['bandwidth']:.0%}" if line["bandwidth"] else ""
    cells = f"{line['rate']:.1f} | {peers} | {line['ratio']:.2f}x | {share} | {line['peak']:.0%}"
    print(f"| {line['work']} | {line['format']} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama-bench", type=Path, required=True, help="llama.cpp's program")
    parser.add_argument("--ik-llama-bench", type=Path, help="that of ik_llama.cpp")
    parser.add_argument("--rows", default="", help='a pattern for lines like "Decode, 1.7B, Q2_K"')
    parser.add_argument(
        "--pair",
        nargs=2,
        action="append",
        metavar=("FOLDER", "KIND"),
        help="instead, decode a saved checkpoint of the 1.7B beside that kind of file",
    )
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--long-runs", type=int, default=3, help="for prompts and long contexts")
    parser.add_argument("--layers", type=int, default=8, help="of the mixture")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()

    programs = {LlamaBench: options.llama_bench, IkLlamaBench: options.ik_llama_bench}
    options.peers = [kind(path, options.threads) for kind, path in programs.items() if path]
    rows = [Row(LARGE, "Decode", DECODE, (ours,), kind) for ours, kind in options.pair or []]
    rows = rows or [row for row in _rows() if re.search(options.rows, f"{row}, {row.peer}")]
    if not rows:
        parser.error(f"No row matches {options.rows!r}.")
    options.peaks = arithmetic_peaks(options.threads)
    peaks = " and ".join(f"{each / 1e9:.0f}" for each in options.peaks)
    print(f"{processor()}, {options.threads} threads: {peaks} GMAC/s in int8 and float32\n")
    print("| Work | Format | Tokens/s | Peers | Ratio | Of bandwidth | Of peak |")
    print("|---|---|--:|---|--:|--:|--:|")
    lines = []
    for (model, _), group in groupby(rows, lambda row: (row.model, row.peer)):
        with ExitStack() as stack:
            contest = Contest(model, options, stack)
            for line in (line for row in group for line in contest.measure(row)):
                print_line(line)
                lines.append(line)
                if options.json:
                    options.json.write_text(json.dumps(lines, indent=2) + "\n")
    if rates := [line["bytes_per_second"] for line in lines if line["bytes_per_second"]]:
        print(f"\nMemory streamed at {min(rates) / 1e9:.1f} to {max(rates) / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    main()
