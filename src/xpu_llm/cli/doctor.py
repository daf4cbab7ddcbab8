"""`xpu-llm doctor`."""

import argparse
import json

from . import values

SUMMARY = "check the installation, and test and time the SYCL kernels"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a report to attach to a bug")
    parser.add_argument(
        "--device", type=values.device, help="cpu, xpu or xpu:N; by default, the GPU"
    )
    parser.add_argument("--kernels", default="*", metavar="PATTERN", help='for example "gemv*"')


def run(options: argparse.Namespace) -> int:
    from ..doctor import as_text, examine

    report = examine(options.device, options.kernels)
    print(json.dumps(report, indent=2) if options.json else as_text(report))
    return 1 if report["problems"] else 0
