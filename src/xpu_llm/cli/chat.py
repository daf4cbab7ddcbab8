"""`xpu-llm chat`."""

import argparse
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from .answer_settings import AnswerSettings
from .answering import Answerer
from .chat_commands import END_KEY, ENDINGS, QUOTES, obey
from .conversation import Conversation
from .model import ModelOptions
from .pictures import checked_path
from .terminal import say
from .text import read_stdin, typed

# Not a path such as /etc/hosts, or a comment such as /* or //.
_COMMAND = re.compile(r"(/[^\s/*]*)(?:\s+(.*))?", re.DOTALL)
_OPENS_QUOTES = re.compile(rf"\s*(?:/set\s+system\s+)?{QUOTES}")

_Reader = Callable[[str], str]
"""Takes a prompt to show, and gives a line, or raises EOFError."""


def is_typed() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty()


def _typed_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return typed(input(prompt), "The message")
    # Only answers belong in a file that takes the output.
    print(prompt, end="", file=sys.stderr, flush=True)
    return typed(input(), "The message")


def _piped_lines() -> _Reader:
    lines = read_stdin().split("\n")[::-1]

    def read(prompt: str) -> str:
        if not lines:
            raise EOFError
        return lines.pop()

    return read


def _message(read: _Reader) -> str:
    text = read(">>> ")
    if opening := _OPENS_QUOTES.match(text):
        try:
            while not text[opening.end() :].rstrip().endswith(QUOTES):
                text += "\n" + read("... ")
        except EOFError:
            raise ValueError(f"The message has no closing {QUOTES}, so it was not sent.") from None
    return text.strip()


def _take_turn(chat: Conversation, read: _Reader) -> None:
    message = _message(read)
    if command := _COMMAND.fullmatch(message):
        if (name := command[1].lower()) in ENDINGS:
            raise EOFError
        return obey(chat, name, command[2] or "")
    if message.startswith(QUOTES):
        message = message[len(QUOTES) : -len(QUOTES)].strip()
    if message:
        chat.ask(message)


def _talk(chat: Conversation) -> None:
    """No mistake ends a chat that is typed."""
    with suppress(ImportError):
        # Importing it gives `input` its editing keys and its history.
        import_module("readline").parse_and_bind("set enable-bracketed-paste on")
    say(f"Type a message, or /? for help. {END_KEY} or /bye ends the chat.")
    while True:
        print(file=sys.stderr)
        try:
            _take_turn(chat, _typed_line)
        except KeyboardInterrupt:
            say(f"\n{END_KEY} or /bye ends the chat.")
        except EOFError:
            return print(file=sys.stderr)
        except BrokenPipeError:
            raise
        except (OSError, ValueError) as error:
            say(str(error))


def run(options: argparse.Namespace) -> int:
    settings, pictures = AnswerSettings.of(options), list(map(checked_path, options.image))
    answerer = Answerer(ModelOptions.of(options).seeing(bool(pictures)), settings)
    if not answerer.prompter.template:
        raise ValueError(
            f"{answerer.prompter.without_template} `xpu-llm generate` continues a text."
        )
    chat = Conversation(answerer, pictures)
    if is_typed():
        _talk(chat)
        return 0
    read = _piped_lines()
    with suppress(EOFError):
        while not answerer.interrupted.is_set():
            _take_turn(chat, read)
        raise KeyboardInterrupt
    return 0
