"""Turns an engine's tokens into an answer's events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from ..prompts import ChatEncoder
from . import Limits, engine
from .answer import Answer, AnswerError
from .decoding import Detokenizer, Parser, Vocabulary
from .events import Event, joined
from .response_templates import response_template_of


@dataclass
class Job:
    prompt: list[int]
    max_tokens: int | None
    sampling: dict[str, Any]
    logit_bias: dict[int, float] = field(default_factory=dict)
    stops: list[str] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    is_chat: bool = False


class Engine(engine.Engine):
    def __init__(self, model: Any, tokenizer: Any, limits: Limits) -> None:
        self._vocabulary = Vocabulary(tokenizer)
        self._template = response_template_of(tokenizer, model.config.model_type)
        super().__init__(model, tokenizer, engine.EngineOptions(**vars(limits)))
        self.chat_encoder = (
            ChatEncoder(tokenizer, self.longest) if tokenizer.chat_template else None
        )

    def prepare(self, job: Job) -> Any:  # type: ignore[override]
        ids = job.prompt
        own = super().prepare([engine.Job(ids, job.max_tokens, job.sampling, job.logit_bias)])
        plain = Detokenizer(self._vocabulary, continues=not job.is_chat)
        template = self._template if job.is_chat else None
        decoder = Parser(self.tokenizer, template, ids, job.tools, plain) if template else plain
        return own, Answer(own.answers[0], decoder, [*job.stops, *self.stops])

    async def run(self, both: Any, streams: bool) -> AsyncGenerator[list[Event], None]:  # type: ignore[override]
        generation, answer = both
        try:
            async with aclosing(super().run(generation, streams or answer.has_stops)) as deltas:
                async for _ in deltas:
                    if events := list(joined(answer.news())):
                        yield events
                    if answer.has_ended:
                        return
        except engine.EngineError as error:
            raise AnswerError(str(error)) from error
