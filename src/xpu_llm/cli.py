"""The `xpu-llm` command."""

import argparse
import json
import re
from collections.abc import Sequence


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|xpu(:\d+)?", name):
        raise argparse.ArgumentTypeError(f"{name!r} is not cpu, xpu or xpu:N")
    return name


def _doctor(options: argparse.Namespace) -> int:
    from .doctor import as_text, examine

    report = examine(options.device, options.kernels)
    print(json.dumps(report, indent=2) if options.json else as_text(report))
    return 1 if report["problems"] else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "xpu-llm", description="Low-bit models on Intel GPUs and CPUs."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "check the installation, and test and time the SYCL kernels"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--json", action="store_true", help="print a report to attach to a bug")
    doctor.add_argument("--device", type=_device, help="cpu, xpu or xpu:N; by default, the GPU")
    doctor.add_argument("--kernels", default="*", metavar="PATTERN", help='for example "gemv*"')
    doctor.set_defaults(run=_doctor)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except ValueError as error:
        parser.exit(2, f"xpu-llm: {error}\n")
