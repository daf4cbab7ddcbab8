"""OpenAI's completions, and all that its chat completions have in common with them."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ...prompts import encode_text
from ..events import End, Event, Text
from ..texts import Engine, Job
from .base import Body, Count, Json, Reply, error_of, sse

_Filled = Annotated[str, Field(min_length=1)]
_Stops = Annotated[
    list[_Filled],
    Field(max_length=16, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
_TokenId = Annotated[int, Field(ge=0, strict=False)]
_Bias = Annotated[float, Field(ge=-100, le=100)]


def _refuse_if_true(value: bool) -> bool:
    if value:
        raise ValueError("This server does not support it. Leave it out.")
    return value


class Completing(Body):
    max_tokens: Count | None = None
    stop: _Stops = Field(default_factory=list)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[_TokenId, _Bias] = Field({}, fail_fast=True)
    n: Literal[1] = 1
    # Not a `Literal`, which 0 would pass for. That asks for the chosen tokens' values.
    logprobs: Annotated[bool, AfterValidator(_refuse_if_true)] = False


class CompletionBody(Completing):
    prompt: _Filled
    best_of: Literal[1] = 1
    echo: Literal[False] = False

    def job(self, engine: Engine) -> Job:
        ids = encode_text(engine.tokenizer, self.prompt, engine.longest)
        return Job(ids, self.max_tokens, self.sampling, self.logit_bias, self.stop)

    def reply(self, model: str) -> Reply:
        return CompletionReply(self, model)


def _usage(end: End) -> Json:
    counts = {"prompt_tokens": end.prompt_tokens, "completion_tokens": end.answer_tokens}
    return counts | {"total_tokens": sum(counts.values())}


def text_in(events: list[Event], is_reasoning: bool = False) -> str:
    return "".join(e.text for e in events if isinstance(e, Text) and e.is_reasoning == is_reasoning)


class CompletionReply:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Completing, model: str) -> None:
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._includes_usage = body.stream_options.get("include_usage")

    def content(self, events: list[Event], is_chunk: bool) -> Json:
        """The fields of a choice that hold `events`."""
        return {"text": text_in(events)}

    def finish_reason(self, end: End) -> str:
        return end.reason

    def _choices(self, content: Json, last: Event | None) -> list[Json]:
        reason = self.finish_reason(last) if isinstance(last, End) else None
        return [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]

    def _chunk(self, choices: list[Json], usage: Any = None) -> str:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return sse(chunk | {"usage": usage} if self._includes_usage else chunk)

    def start(self) -> Iterator[str]:
        yield from ()

    def add(self, event: Event) -> Iterator[str]:
        yield self._chunk(self._choices(self.content([event], is_chunk=True), event))
        if isinstance(event, End):
            if self._includes_usage:
                yield self._chunk([], _usage(event))
            yield "data: [DONE]\n\n"

    def fail(self, message: str) -> Iterator[str]:
        yield sse(error_of(500, message))

    def whole(self, events: list[Event]) -> Json:
        end = events[-1]
        assert isinstance(end, End)
        choices = self._choices(self.content(events, is_chunk=False), end)
        return self._head | {"object": self.whole_object, "choices": choices, "usage": _usage(end)}
