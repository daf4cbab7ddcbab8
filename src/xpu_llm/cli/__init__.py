"""The `xpu-llm` command. Each command's file imports what is heavy only when it runs."""

import argparse
from collections.abc import Sequence

from . import doctor, serve


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "xpu-llm", description="Low-bit models on Intel GPUs and CPUs."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {"doctor": doctor, "serve": serve}.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except ValueError as error:
        parser.exit(2, f"xpu-llm: {error}\n")
