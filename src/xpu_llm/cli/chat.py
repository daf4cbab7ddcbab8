"""`xpu-llm chat`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from ..prompts import Message, PromptTooLongError
from .answering import Answerer, system_messages
from .model import ModelOptions
from .prefix_cache import shared_length
from .terminal import say
from .text import read_stdin, typed

_QUOTES = '"""'
_END_KEY = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
_HELP = (
    f"Ctrl-C stops an answer, and {_END_KEY} or /exit ends the chat. /clear starts a new one.\n"
    f"Put {_QUOTES} around a message of several lines."
)


class Conversation:
    def __init__(self, answerer: Answerer, system: list[Message]) -> None:
        self._answerer, self._system = answerer, system
        self.turns: list[Message] = []

    def _fitting(self, question: Message) -> tuple[int, list[int]]:
        """How many old messages must go to leave room for an answer, and the prompt after that."""
        answerer = self._answerer
        wanted = min(answerer.longest_answer, max(1, (answerer.context or 0) // 4))
        for dropped in range(0, len(self.turns), 2):
            with suppress(PromptTooLongError):
                ids = answerer.rendered([*self._system, *self.turns[dropped:], question])
                if answerer.room_after(ids) >= wanted:
                    return dropped, ids
        ids = answerer.rendered([*self._system, question])
        answerer.check_room(ids)
        return len(self.turns), ids

    def _shared_with_next(self, messages: list[Message], ids: list[int]) -> int:
        """Templates rewrite the end of a prompt once it is answered, which a trial turn shows."""
        trial = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
        try:
            later = self._answerer.rendered([*self._system, *messages, *trial])
        except ValueError:
            return 0
        # The last of them may merge with the start of the real answer.
        return shared_length(ids, later) - 1

    def ask(self, text: str) -> None:
        answerer, question = self._answerer, {"role": "user", "content": text}
        try:
            dropped, ids = self._fitting(question)
        except PromptTooLongError as error:
            return say(f"{error} The chat goes on without it.")
        if dropped:
            oldest = "exchange" if dropped == 2 else f"{dropped // 2} exchanges"
            say(f"The context of {answerer.context:,} tokens is full: forgot the oldest {oldest}.")
        asked = [*self.turns[dropped:], question]
        answer = answerer.answer(ids, shared=self._shared_with_next(asked, ids))
        self.turns = [*asked, {"role": "assistant", "content": answer}]


def _is_typed() -> bool:
    return sys.stdin.isatty()


def _line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    # Only answers belong in a file that takes the output.
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _typed_message() -> str:
    print(file=sys.stderr)
    text = _line(">>> ")
    if text.startswith(_QUOTES):
        text = text.removeprefix(_QUOTES)
        while not text.rstrip().endswith(_QUOTES):
            text += "\n" + _line("... ")
        text = text.rstrip().removesuffix(_QUOTES)
    return typed(text, "The message")


def _typed_messages() -> Iterator[str]:
    with suppress(ImportError):
        # Importing it gives `input` its editing keys and its history.
        import_module("readline").parse_and_bind("set enable-bracketed-paste on")
    say(_HELP)
    while True:
        try:
            yield _typed_message()
        except KeyboardInterrupt:
            say(f"\n{_END_KEY} or /exit ends the chat.")
        except ValueError as error:
            say(str(error))
        except EOFError:
            return print(file=sys.stderr)


def run(options: argparse.Namespace) -> int:
    model, tokenizer = ModelOptions.of(options).load_and_report()
    if not tokenizer.chat_template:
        raise ValueError(
            f"{options.model} has no chat template. Choose a model that is tuned to chat, or use "
            "`xpu-llm generate`."
        )
    answerer, is_typed = Answerer(model, tokenizer, options), _is_typed()
    conversation = Conversation(answerer, system_messages(options))
    for message in map(str.strip, _typed_messages() if is_typed else read_stdin().split("\n")):
        if message in ("/exit", "/quit", "/bye"):
            break
        if message == "/clear":
            conversation.turns.clear()
            say("This is a new chat.")
        elif message.startswith("/") and (message[1:].isalpha() or message == "/?"):
            say(_HELP)
        elif message:
            conversation.ask(message)
            if answerer.interrupted.is_set() and not is_typed:
                raise KeyboardInterrupt
    return 0
