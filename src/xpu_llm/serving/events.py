"""What an answer consists of, in no API's terms."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal


@dataclass(frozen=True)
class Text:
    text: str
    is_reasoning: bool = False


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """As JSON."""
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")


@dataclass(frozen=True)
class End:
    """The last event of an answer that does not fail."""

    reason: Literal["stop", "length"]
    prompt_tokens: int
    answer_tokens: int


Event = Text | ToolCall | End


def joined(events: Iterable[Event]) -> Iterator[Event]:
    """Neighbouring texts of one kind become one, and empty ones go."""
    for kind, run in groupby(events, lambda e: e.is_reasoning if isinstance(e, Text) else None):
        if kind is None:
            yield from run
        elif text := "".join(each.text for each in run if isinstance(each, Text)):
            yield Text(text, kind)
