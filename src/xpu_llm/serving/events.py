"""What an answer consists of, in no API's terms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple


class Score(NamedTuple):
    token: bytes
    logprob: float | None
    """A prompt's first token has none."""
    top: list[tuple[bytes, float]]
    offset: int
    """In the text, of its first character."""


@dataclass(frozen=True)
class Text:
    text: str
    is_reasoning: bool = False
    scores: tuple[Score, ...] = ()


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """As JSON."""
    id: str = ""


@dataclass(frozen=True)
class End:
    """The last event of an answer that does not fail."""

    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None
    """The stop string that has ended it."""
    prompt_tokens: int
    cached_tokens: int
    answer_tokens: int
    reasoning_tokens: int


Event = Text | ToolCall | End


def joined(events: Iterable[Event]) -> Iterator[Event]:
    """Neighbouring texts of one kind become one, and empty ones go."""
    filled = (e for e in events if not isinstance(e, Text) or e.text or e.scores)
    for kind, run in groupby(filled, lambda e: e.is_reasoning if isinstance(e, Text) else None):
        if kind is None:
            yield from run
        else:
            texts = [each for each in run if isinstance(each, Text)]
            scores = tuple(score for each in texts for score in each.scores)
            yield Text("".join(each.text for each in texts), kind, scores)
