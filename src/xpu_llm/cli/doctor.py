"""`xpu-llm doctor`."""

import argparse
import json
from typing import Any

from ..doctor import examine
from .terminal import table


def _as_text(report: dict[str, Any]) -> str:
    facts = report["versions"] | {"cpu backend": report.get("cpu_backend")}
    facts |= {f"xpu:{index}": name for index, name in enumerate(report["gpus"])}
    facts |= {f"sycl {key}": value for key, value in report.get("sycl", {}).items()}
    lines = [table((k, "not installed" if v is None else str(v)) for k, v in facts.items()), ""]
    if "kernels" in report:
        rows = [["kernel", "self-test", "GB/s", f"of a copy's {report['copy_gb_per_s']:.1f}"]]
        for name, result in report["kernels"].items():
            rows.append([name, "passed" if result["passed"] else "FAILED"])
            if "gb_per_s" in result:
                rows[-1] += f"{result['gb_per_s']:.1f}", f"{result['share_of_copy']:.0%}"
        lines += table(rows), ""
    lines += [f"Note: {note}" for note in report["notes"]]
    lines += [f"Problem: {problem}" for problem in report["problems"]] or ["No problems found."]
    return "\n".join(lines)


def run(options: argparse.Namespace) -> int:
    report = examine(options.device, options.kernels)
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return 1 if report["problems"] else 0
