"""`xpu-llm doctor`."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from ..doctor import examine
from .bug_report import examine_and_write
from .terminal import table

_ROW = "{:<44}  {:<9}  {:>7}  {:>9}  {:>7}  {:>11}"


def _facts(report: dict[str, Any]) -> dict[str, Any]:
    facts = report["versions"] | {"cpu backend": report.get("cpu_backend")}
    return facts | {f"xpu:{index}": name for index, name in enumerate(report["gpus"])}


def _kernel_row(name: str, result: dict[str, Any]) -> str:
    cells = [name, "passed" if result["passed"] else "FAILED", "", "", "", ""]
    if "share_of_copy" in result:
        cells[2:4] = f"{result['gb_per_s']:.1f}", f"{result['share_of_copy']:.0%}"
    if result.get("share_of_matmul"):
        cells[4:] = f"{result['gop_per_s']:,.0f}", f"{result['share_of_matmul']:.0%}"
    return _ROW.format(*cells).rstrip()


def _findings(report: dict[str, Any]) -> Iterator[str]:
    """None of them changes once it is in a report."""
    sycl = {f"sycl {key}": value for key, value in report.get("sycl", {}).items()}
    for facts in filter(None, [_facts(report), sycl]):
        yield table((k, "not installed" if v is None else str(v)) for k, v in facts.items()) + "\n"
    if "matmul_gop_per_s" in report:
        yield (
            f"PyTorch copies {report['copy_gb_per_s']:.1f} GB/s, and multiplies matrices at "
            f"{report['matmul_gop_per_s']:,.0f} GOP/s.\n"
        )
    if "kernels" in report:
        yield _ROW.format("kernel", "self-test", "GB/s", "of a copy", "GOP/s", "of a matmul")
        yield from (_kernel_row(*each) for each in report["kernels"].items())
    if "decode_tokens_per_s" in (model := report.get("model", {})):
        yield (
            f"On the {model['backend']} backend, {model['name']} prefills "
            f"{model['prefill_tokens_per_s']:,.1f} tokens/s and decodes "
            f"{model['decode_tokens_per_s']:,.1f}."
        )
    yield from (f"Note: {note}" for note in report["notes"])
    yield from (f"Problem: {problem}" for problem in report["problems"])


def run(options: argparse.Namespace) -> int:
    shown: set[str] = set()

    def show(report: dict[str, Any]) -> None:
        for finding in () if options.json else _findings(report):
            if finding not in shown:
                shown.add(finding)
                # Above the progress bar.
                tqdm.write(finding, sys.stdout)
        sys.stdout.flush()

    if options.report:
        report = examine_and_write(options, show)
    elif options.model:
        raise ValueError("--model is timed for a report. Add --report, or use `xpu-llm bench`.")
    else:
        report = examine(options.device, options.kernels, show)
    show(report)
    if options.json:
        print(json.dumps(report, indent=2))
    elif not report["problems"]:
        print("\nNo problems found.")
    elif "kernels" in report:
        # The table may have pushed them off the screen.
        print("\nThe problems again:", *report["problems"], sep="\n")
    return 1 if report["problems"] else 0
