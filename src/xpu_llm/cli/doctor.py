"""`xpu-llm doctor`."""

import argparse
import json
from typing import Any

from ..doctor import examine
from .bug_report import examine_and_write
from .terminal import table


def _kernel_rows(report: dict[str, Any]) -> list[list[str]]:
    rows = [["kernel", "self-test"]]
    if "matmul_gop_per_s" in report:
        rows[0] += "GB/s", f"of a copy's {report['copy_gb_per_s']:.1f}"
        rows[0] += "GOP/s", f"of a matmul's {report['matmul_gop_per_s']:,.0f}"
    for name, result in report["kernels"].items():
        rows.append([name, "passed" if result["passed"] else "FAILED"])
        if "share_of_copy" in result:
            rows[-1] += f"{result['gb_per_s']:.1f}", f"{result['share_of_copy']:.0%}"
        if result.get("share_of_matmul"):
            rows[-1] += f"{result['gop_per_s']:,.0f}", f"{result['share_of_matmul']:.0%}"
    return rows


def _as_text(report: dict[str, Any]) -> str:
    facts = report["versions"] | {"cpu backend": report.get("cpu_backend")}
    facts |= {f"xpu:{index}": name for index, name in enumerate(report["gpus"])}
    facts |= {f"sycl {key}": value for key, value in report.get("sycl", {}).items()}
    lines = [table((k, "not installed" if v is None else str(v)) for k, v in facts.items()), ""]
    if "kernels" in report:
        lines += table(_kernel_rows(report)), ""
    if "decode_tokens_per_s" in (model := report.get("model", {})):
        lines.append(
            f"On the {model['backend']} backend, {model['name']} reads "
            f"{model['prefill_tokens_per_s']:,.1f} tokens/s and writes "
            f"{model['decode_tokens_per_s']:,.1f}."
        )
    lines += [f"Note: {note}" for note in report["notes"]]
    lines += [f"Problem: {problem}" for problem in report["problems"]] or ["No problems found."]
    return "\n".join(lines)


def run(options: argparse.Namespace) -> int:
    if options.report:
        report = examine_and_write(options)
    elif options.model:
        raise ValueError("--model is timed for a report. Add --report, or use `xpu-llm bench`.")
    else:
        report = examine(options.device, options.kernels)
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return 1 if report["problems"] else 0
