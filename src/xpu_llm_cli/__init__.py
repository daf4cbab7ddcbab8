"""The start of the `xpu-llm` command.

It is a package of its own, because importing any part of `xpu_llm` imports PyTorch, which takes
seconds. Each command's work is in the file of its name in `xpu_llm.cli`.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from types import ModuleType

from .failures import one_line_failures
from .parsing import parse


def _imported(command: str) -> ModuleType:
    notice = "Starting PyTorch..." if sys.stderr.isatty() else ""
    print(notice, end="", file=sys.stderr, flush=True)
    module = import_module(f"xpu_llm.cli.{command}")
    if notice:
        print("", " " * len(notice), "", sep="\r", end="", file=sys.stderr, flush=True)
    return module


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    if isinstance(sys.stdout, TextIOWrapper):
        # Windows would give files and pipes a legacy code page, and our commands read UTF-8.
        is_legacy = sys.platform == "win32" and not os.getenv("PYTHONIOENCODING")
        # A model can write letters that the output's encoding lacks.
        sys.stdout.reconfigure(encoding="utf-8" if is_legacy else None, errors="backslashreplace")
    with one_line_failures():
        status = _imported(options.command).run(options)
        # Here, or a closed pipe would be found only as Python ends.
        sys.stdout.flush()
    return status
