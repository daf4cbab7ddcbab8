"""From the words of a command line to options, help or a complaint."""

from pathlib import Path

import pytest

import xpu_llm
from support import run_python
from support.cli import command
from xpu_llm_cli.commands import COMMANDS
from xpu_llm_cli.parsing import parse


def test_help_and_the_version_do_not_import_torch():
    script = """
import contextlib, sys, xpu_llm_cli
for words in [[], ["--version"], *([each, "--help"] for each in xpu_llm_cli.commands.COMMANDS)]:
    with contextlib.suppress(SystemExit):
        xpu_llm_cli.main(words)
assert not {"torch", "transformers", "xpu_llm"} & sys.modules.keys()
"""
    assert run_python("-c", script).count("Usage: xpu-llm") == 1 + len(COMMANDS)


def test_the_bare_command_lists_the_others():
    done = command()
    assert done.status == 0 and all(name in done.out for name in COMMANDS)
    assert command("--version").out == f"xpu-llm {xpu_llm.__version__}\n"
    assert command("help", "fit").out == command("fit", "-h").out


def test_a_wrong_option_shows_its_own_commands_help():
    done = command("bench", "m", "--run=2")
    assert done.status == 2 and "--runs" in done.failure and not done.out
    assert "Usage: xpu-llm bench" in done.err and "--prompt-tokens" in done.err
    done = command("bench", "m", "--runs=0")
    assert done.status == 2 and "above 0" in done.failure and done.err.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        (["fit", "m", "--context", "8", "16", "--json"], "context", [8, 16]),
        (["fit", "--context", "8", "16", "m"], "model", "m"),
        (["fit", "m"], "context", []),
        (["doctor", "--report"], "report", Path("xpu-llm-report.json")),
        (["doctor", "--report", "--json"], "report", Path("xpu-llm-report.json")),
        (["doctor", "--report", "a", "--model", "m"], "report", Path("a")),
        (["generate", "m", "- a list", "--raw"], "prompt", "- a list"),
        (["generate", "m", "--", "--raw"], "prompt", "--raw"),
        (["generate", "m", "-", "--system", "- be brief"], "system", "- be brief"),
        (["generate", "m", "a", "--system=be brief"], "system", "be brief"),
        (["chat", "m", "--low-bit", "3.5"], "low_bit", 3.5),
        (["chat", "m", "--low-bit", "4"], "low_bit", 4.0),
        (["chat", "m", "--temp", ".5", "-c", "64"], "temperature", 0.5),
        (["serve", "m", "--allowed-host=a", "--allowed-host=b"], "allowed_host", ["a", "b"]),
    ],
)
def test_values(words, name, value):
    found = getattr(parse(words), name)
    assert found == value and type(found) is type(value)
