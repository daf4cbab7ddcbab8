"""From the words of a command line to a command's options, with Typer."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from copy import copy
from inspect import Parameter, Signature, get_annotations
from typing import Any, get_origin

import typer
from typer.models import OptionInfo

from .commands import COMMANDS, REPORT_FILE

# Typer exports this class only through its subclass.
_UsageError: Any = typer.BadParameter.__base__


def _parameters(command: type) -> list[Parameter]:
    found = {}
    for group in reversed(command.__mro__):
        for name, kind in get_annotations(group).items():
            info = copy(getattr(group, name))
            if isinstance(info, OptionInfo):
                info.rich_help_panel = getattr(group, "panel", None)
                # Otherwise a metavar that is the name in capitals becomes the option's name.
                info.param_decls = info.param_decls or [f"--{name.replace('_', '-')}"]
            found[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=info, annotation=kind)
    return list(found.values())


def _add(app: typer.Typer, name: str, command: type) -> None:
    """Typer only parses. Its handling of Ctrl-C and of closed pipes would get before ours."""
    parameters = _parameters(command)
    kinds = {each.name: each.annotation for each in parameters}

    def options(**given: Any) -> Namespace:
        lists = {key: given[key] or [] for key in given if get_origin(kinds[key]) is list}
        return Namespace(command=name, **given | lists)

    vars(options)["__signature__"], options.__annotations__ = Signature(parameters), kinds
    app.command(name, help=command.__doc__)(options)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("xpu-llm", version("xpu-llm"))
        raise typer.Exit


def _top(
    version: bool = typer.Option(
        False, "--version", "-v", help="Show the version.", callback=_print_version, is_eager=True
    ),
) -> None:
    """Run low-bit language models on Intel GPUs and on CPUs."""


def _application() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode="rich",
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog="Try: xpu-llm chat HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    app.callback()(_top)
    for name, command in COMMANDS.items():
        _add(app, name, command)
    return app


def _spelled_out(words: list[str]) -> list[str]:
    """Typer has no option with several values or an optional one, and no prompt such as "- a"."""
    end = words.index("--") if "--" in words else len(words)
    spelled: list[str] = []
    texts = words[end + 1 :]
    for word, following in zip(words[:end], [*words[1:end], "-"], strict=False):
        if words[0] == "fit" and spelled[-2:-1] == ["--context"] and word.isdecimal():
            spelled += "--context", word
        elif words[0] == "doctor" and word == "--report" and following.startswith("-"):
            spelled += word, REPORT_FILE
        elif word.startswith("-") and " " in word.split("=")[0] and spelled[-1:] != ["--system"]:
            texts.append(word)
        else:
            spelled.append(word)
    return [*spelled, "--", *texts] if texts else spelled


def parse(arguments: Sequence[str] | None) -> Namespace:
    """Ends the process after help, and after a mistake."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] in ([], ["help"]):
        words = [*words[1:2], "--help"]
    try:
        options = _application()(_spelled_out(words), "xpu-llm", standalone_mode=False)
    except _UsageError as error:
        # A value that is wrong needs no list of options.
        if error.ctx is not None and type(error) is not typer.BadParameter:
            with redirect_stdout(sys.stderr):
                print(error.ctx.get_help(), end="")
        print("xpu-llm:", *error.format_message().split(), file=sys.stderr)
        sys.exit(2)
    if not isinstance(options, Namespace):
        sys.exit(options)
    return options
