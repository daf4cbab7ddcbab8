"""OpenAI's completions, and all that its chat completions have in common with them."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..answer import Answers
from ..decoding import text_in
from ..events import End, Event, Score, Text
from ..model import Json, ServedModel
from .base import MOST_ANSWERS, MOST_TEXTS, Body, Count, Reply, Stops, Texts, TopCount, sse
from .conversation import schema_of
from .errors import openai_error

_TokenId = Annotated[int, Field(ge=0, strict=False)]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class Completing(Body):
    stop: Stops = Field(default_factory=list)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[_TokenId, _Bias] = Field({}, fail_fast=True)
    n: Count = Field(1, le=MOST_ANSWERS)
    response_format: Json = Field(default_factory=dict)


class CompletionBody(Completing):
    prompt: Texts
    max_tokens: int | None = Field(None, ge=0)
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda n: None if n is False else n)] = (
        None
    )
    echo: bool = False
    best_of: Count | None = None
    suffix: Literal[""] = ""

    def answers(self, model: ServedModel) -> Answers:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("This server does not support `best_of`. Ask for `n` answers.")
        if len(self.prompt) * self.n > MOST_TEXTS:
            raise ValueError(f"`n` for each prompt is over {MOST_TEXTS} answers. Ask for fewer.")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("`max_tokens` can be 0 only with `echo`.")
        schema = schema_of(self.response_format)
        prompts = [model.text_prompt(each, self.echo, schema) for each in self.prompt]
        more = self.model_dump(include={"logit_bias", "n", "logprobs"})
        more["scores_prompt"] = self.echo and self.logprobs is not None
        return Answers(model, prompts, self.job(model, self.max_tokens, **more), self.stop)

    def reply(self, name: str, answers: Answers) -> Reply:
        return CompletionReply(self, name, answers)


def scores_in(events: list[Event]) -> list[Score]:
    return [score for each in events if isinstance(each, Text) for score in each.scores]


def spelling(token: bytes) -> str:
    """As OpenAI writes it, so that two parts of characters stay apart."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _top(score: Score) -> Json | None:
    if score.logprob is None:
        return None
    # Of two tokens with one spelling, the likelier counts.
    top: Json = {}
    for token, logprob in [*score.top, (score.token, score.logprob)]:
        top.setdefault(spelling(token), logprob)
    return top


class CompletionReply:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Completing, model: str, answers: Answers) -> None:
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._includes_usage = body.stream_options.get("include_usage")
        self._job, self.count, self._ends = answers.job, len(answers), dict[int, End]()

    def content(self, index: int, events: list[Event], is_chunk: bool) -> Json:
        """The fields of a choice that hold `events`."""
        return {"text": text_in(events)}

    def logprobs(self, scores: list[Score]) -> Json:
        return {
            "tokens": [spelling(each.token) for each in scores],
            "token_logprobs": [each.logprob for each in scores],
            "top_logprobs": list(map(_top, scores)),
            "text_offset": [each.offset for each in scores],
        }

    def _choice(self, index: int, events: list[Event], is_chunk: bool) -> Json:
        reason = None
        if isinstance(end := events[-1], End):
            self._ends[index], reason = end, end.reason
        logprobs = None if self._job.logprobs is None else self.logprobs(scores_in(events))
        content = self.content(index, events, is_chunk)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        ends = self._ends.values()
        firsts = [end for index, end in self._ends.items() if index % self._job.n == 0]
        prompt, answer = sum(e.prompt_tokens for e in firsts), sum(e.answer_tokens for e in ends)
        reasoning = sum(each.reasoning_tokens for each in ends)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(e.cached_tokens for e in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def chunk(self, choices: list[Json], usage: Any = None) -> str:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return sse(chunk | {"usage": usage} if self._includes_usage else chunk)

    def start(self) -> Iterator[str]:
        yield from ()

    def add(self, index: int, event: Event) -> Iterator[str]:
        yield self.chunk([self._choice(index, [event], is_chunk=True)])
        if len(self._ends) == self.count:
            if self._includes_usage:
                yield self.chunk([], self._usage())
            yield "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        """Not a comment, which simple readers trip over, and clients' timers do not count."""
        index = next(each for each in range(self.count) if each not in self._ends)
        return self.chunk([self._choice(index, [Text("")], is_chunk=True)])

    def fail(self, message: str) -> Iterator[str]:
        yield sse(openai_error(500, message))

    def whole(self, answers: list[list[Event]]) -> Json:
        choices = [self._choice(*each, is_chunk=False) for each in enumerate(answers)]
        return self._head | {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }
