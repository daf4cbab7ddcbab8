"""`xpu-llm doctor`."""

import argparse
import json

from ..doctor import as_text, examine


def run(options: argparse.Namespace) -> int:
    report = examine(options.device, options.kernels)
    print(json.dumps(report, indent=2) if options.json else as_text(report))
    return 1 if report["problems"] else 0
