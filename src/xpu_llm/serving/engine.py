"""Runs jobs on the model's scheduler, and brings their answers to the event loop."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from ..prompts import ChatEncoder, ending_ids
from ..runtime.request import Request
from . import Limits
from .answer import Answer, AnswerError
from .decoding import Detokenizer, Parser, Vocabulary
from .events import Event, joined
from .generation_config import check_generation_config, processors_of, sampling_of, stops_of
from .response_templates import response_template_of

# Requests share a prefix by whole pages, and a page this small costs the kernels nothing.
_PAGE_TOKENS = 64
# Where nobody waits for each token, the event loop is woken once for this many.
_QUIET_TOKENS = 64


@dataclass
class Job:
    """What a request asks for, in no API's terms."""

    prompt: list[int]
    max_tokens: int | None
    sampling: dict[str, Any]
    """Those fields of `Sampling` that it sets."""
    logit_bias: dict[int, float] = field(default_factory=dict)
    stops: list[str] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    is_chat: bool = False


class Engine:
    def __init__(self, model: Any, tokenizer: Any, limits: Limits) -> None:
        self.tokenizer, self._vocabulary = tokenizer, Vocabulary(tokenizer)
        self._template = response_template_of(tokenizer, model.config.model_type)
        self._endings = ending_ids(model, tokenizer)
        ignores = limits.ignores_generation_config
        self._defaults = GenerationConfig() if ignores else model.generation_config
        check_generation_config(self._defaults)
        config = ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=limits.cache_tokens and -(-limits.cache_tokens // _PAGE_TOKENS),
            max_batch_tokens=limits.step_tokens,
            max_requests_per_batch=None if limits.batches else 1,
        )
        # Each request brings its own settings.
        self.manager = model.init_continuous_batching(GenerationConfig(), config)
        text, pager = model.config.get_text_config(), self.manager.scheduler.pager
        bounds: dict[str, Any] = {
            "--max-model-len": limits.request_tokens,
            "the model": getattr(text, "max_position_embeddings", None),
            "--cache-tokens": pager.count * pager.page_size,
        }
        self._limited_by = min(filter(bounds.get, bounds), key=bounds.__getitem__)
        self.longest: int = bounds[self._limited_by]
        """In tokens, for a prompt and its answer together."""
        self.chat_encoder = (
            ChatEncoder(tokenizer, self.longest) if tokenizer.chat_template else None
        )
        self._vocabulary_size, self._numbers = text.vocab_size, count()
        self._readers: set[asyncio.Event] = set()
        self.is_stopped = False

    def __enter__(self) -> "Engine":
        self.manager.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.manager.stop(hard_stop=True)

    def stop(self) -> None:
        """Answers under way fail at once. The scheduler's thread ends after its step."""
        self.is_stopped = True
        self.manager.stop(block=False, hard_stop=True)
        for reader in self._readers:
            reader.set()

    def prepare(self, job: Job) -> Answer:
        """Raises for a job that cannot run. It reads the prompt, so keep it off the event loop."""
        ids, asked, defaults = job.prompt, job.max_tokens, self._defaults
        if not ids:
            raise ValueError("The prompt has no tokens.")
        if (largest := max([*ids, *job.logit_bias])) >= self._vocabulary_size:
            raise ValueError(
                f"The prompt or `logit_bias` has token {largest}, and the model has only "
                f"{self._vocabulary_size} tokens."
            )
        if (asked or 1) > (room := self.longest - len(ids)):
            raise ValueError(
                f"This request is too long: {len(ids)} tokens of prompt and {asked or 1} of "
                f"answer, where {self._limited_by} allows {self.longest} in all. Shorten the "
                "prompt, or ask for fewer tokens."
            )
        name, sampling = str(next(self._numbers)), sampling_of(job.sampling, defaults)
        processors = processors_of(job.logit_bias, defaults)
        request = Request(
            name, ids, asked or room, self._endings, sampling, processors, streams=True
        )
        plain = Detokenizer(self._vocabulary, continues=not job.is_chat)
        template = self._template if job.is_chat else None
        decoder = Parser(self.tokenizer, template, ids, job.tools, plain) if template else plain
        return Answer(request, decoder, stops_of(job.stops, defaults))

    async def run(self, answer: Answer, streams: bool) -> AsyncGenerator[list[Event], None]:
        """Gives all the events that are ready in one go. Closing it cancels the request."""
        loop, has_news = asyncio.get_running_loop(), asyncio.Event()
        stride = 1 if streams or answer.has_stops else _QUIET_TOKENS

        def wake(request: Request) -> None:
            is_due = request.is_finished or len(request.tokens) % stride == 0
            if is_due and not has_news.is_set():
                loop.call_soon_threadsafe(has_news.set)

        self._check_running()
        self.manager.submit([answer.request], wake)
        self._readers.add(has_news)
        try:
            while not answer.has_ended:
                await has_news.wait()
                has_news.clear()
                self._check_running()
                if events := list(joined(answer.news())):
                    yield events
        finally:
            self._readers.remove(has_news)
            if not answer.request.is_finished:
                self.manager.cancel_request(answer.request.name)

    def _check_running(self) -> None:
        if self.is_stopped or self.manager.fatal_error:
            raise AnswerError(f"The server has stopped. {self.manager.fatal_error or ''}".strip())
