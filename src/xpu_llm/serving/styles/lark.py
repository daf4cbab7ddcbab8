"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from .markers import Markers
from .schemas import Schema

ANY = "/(?s:.*)/"
# Bounded, or a small model would write spaces until its tokens run out.
SPACE = r"/[ \n]{1,4}/?"
_JSON_SPACE = r"[ \n\t]{1,40}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: Iterable[str]) -> str:
    if not (listed := list(choices)):
        raise ValueError("A schema with an empty `enum` or `anyOf` allows no value.")
    return f"({' | '.join(listed)})"


class Lark:
    """Its methods give expressions, and keep the rules that those need."""

    def __init__(self, markers: Markers) -> None:
        self._markers, self._rules = markers, list[str]()
        self._names: dict[Any, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, key: Any, body: Callable[[], str], options: str = "", prefix: str = "r") -> str:
        """One for each `key`. It is named before its body is made, which may refer to it."""
        if key not in self._names:
            self._names[key] = name = f"{prefix}{len(self._names)}"
            self._rules.append(f"{name}{options}: {body()}")
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(("terminal", body), lambda: body, prefix="T")

    def _pieces(self, marker: str) -> list[str]:
        return list(filter(None, re.split("([\n\ud800-\udfff])", self._markers.marked(marker))))

    def _sequence(self, pieces: list[str]) -> str:
        tokens = self._markers.tokens
        return " ".join(
            f"<[{tokens[each]}]>" if each in tokens else SPACE if each == "\n" else literal(each)
            for each in pieces
        )

    def marker(self, marker: str) -> str:
        return self._sequence(self._pieces(marker))

    def until(self, marker: str, text: str = ANY, pad: str = "") -> str:
        """What matches the terminal `text`, then `pad`, and the first `marker` to come."""
        first, *rest = pieces = self._pieces(marker)
        if first in self._markers.tokens:
            start = self.terminal(f"{text} {literal(pad)}" if pad else text)
            return f"{start} {self._sequence(pieces)}"
        # One terminal, since the lexer never gives back what it has taken.
        start = self.terminal(f"{text} {literal(pad + first)}")
        if not (rest and rest[0] in self._markers.tokens):
            start = self.rule(("lazy", start), start.__str__, "[lazy]")
        return f"{start} {self._sequence(rest)}"

    def without(self, marker: str) -> str:
        """A terminal for text that does not hold `marker`."""
        first, *rest = self._pieces(marker)
        if first in self._markers.tokens or (rest and rest[0] in self._markers.tokens):
            return ANY
        return self.terminal(f"{ANY} & ~({ANY} {literal(first)} {ANY})")

    def not_after(self, marker: str, text: str) -> str:
        """The terminal `text`, less all that starts with `marker`."""
        if (first := self._pieces(marker)[0]) in self._markers.tokens:
            return text
        return self.terminal(rf"{text} & ~(/\s*/ {literal(first)} {ANY})")

    def json(self, schema: Schema) -> str:
        options = {
            "whitespace_pattern": _JSON_SPACE,
            "coerce_one_of": not schema.is_strict,
            "lenient": not schema.is_strict,
        }
        body = json.dumps(schema.standalone() | {"x-guidance": options})
        return self.rule(("json", body), lambda: f"%json {body}")
