"""Runs jobs on the model's scheduler, and brings their tokens to the event loop."""

import asyncio
from collections.abc import AsyncGenerator
from itertools import count
from time import perf_counter
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from ..prompts import ending_ids
from ..runtime.request import Request
from .engine_generation import Generation
from .engine_types import Delta, EngineError, EngineOptions, Job, Stats
from .generation_config import check_generation_config, processors_of, sampling_of, stops_of

__all__ = [
    *("Constraint", "Delta", "Engine", "EngineError", "EngineOptions", "Generation", "Job"),
    *("Stats", "TokenScore", "Usage"),
]

# Requests share a prefix by whole pages, and a page this small costs the kernels nothing.
_PAGE_TOKENS = 64
# Where nobody waits for each token, the event loop is woken once for this many.
_QUIET_TOKENS = 64


class Engine:
    def __init__(self, model: Any, tokenizer: Any, options: EngineOptions) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.generates = True
        """False for an encoder, which only embeds."""
        self.adapters = list(options.adapters)
        self.image_token: str | None = None
        """What the chat template writes for `{"type": "image"}`, if the model takes images."""
        self.endings = ending_ids(model, tokenizer)
        ignores = options.ignores_generation_config
        self._defaults = GenerationConfig() if ignores else model.generation_config
        check_generation_config(self._defaults)
        self.stops = stops_of([], self._defaults)
        """The model's own stop strings. Whoever decodes the tokens looks for them."""
        config = ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=options.cache_tokens and -(-options.cache_tokens // _PAGE_TOKENS),
            max_batch_tokens=options.step_tokens,
            max_requests_per_batch=None if options.batches else 1,
        )
        # Each request brings its own settings.
        self.manager = model.init_continuous_batching(GenerationConfig(), config)
        self._scheduler = self.manager.scheduler
        text, pager = model.config.get_text_config(), self._scheduler.pager
        bounds: dict[str, Any] = {
            "--max-model-len": options.request_tokens,
            "the model": getattr(text, "max_position_embeddings", None),
            "--cache-tokens": pager.count * pager.page_size,
        }
        self._limited_by = min(filter(bounds.get, bounds), key=bounds.__getitem__)
        self.longest: int = bounds[self._limited_by]
        """In tokens, for a prompt and its answer together."""
        self._vocabulary_size, self._numbers = text.vocab_size, count()
        self._readers: set[asyncio.Event] = set()
        self.is_stopped = False

    def __enter__(self) -> "Engine":
        self.manager.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.manager.stop(hard_stop=True)

    @property
    def fatal_error(self) -> Exception | None:
        return self.manager.fatal_error

    def stop(self) -> None:
        """Answers under way fail at once. The scheduler's thread ends after its step."""
        self.is_stopped = True
        self.manager.stop(block=False, hard_stop=True)
        for reader in self._readers:
            reader.set()

    def summary(self) -> dict[str, str]:
        """What was chosen, for people to read."""
        return {"context": f"{self.longest} tokens"}

    def stats(self) -> Stats:
        """Cheap, and for any thread."""
        scheduler, pager = self._scheduler, self._scheduler.pager
        sizes = len(scheduler.waiting), len(scheduler.running), pager.count, pager.used
        return Stats(*sizes, 0, pager.page_size)

    def prepare(self, jobs: list[Job]) -> Generation:
        """Raises `ValueError` for a job that cannot run. It is slow: keep it off the event loop."""
        return Generation(jobs, list(map(self._request, jobs)), self.manager.cancel_request)

    def _request(self, job: Job) -> Request:
        ids, asked, defaults = job.prompt, job.max_tokens, self._defaults
        if job.logprobs is not None or job.constraint or job.adapter or job.images or job.n > 1:
            raise ValueError("The engine does not have that yet.")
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
        processors, most = processors_of(job.logit_bias, defaults), room if asked is None else asked
        return Request(name, ids[:], most, self.endings, sampling, processors, streams=True)

    async def run(self, generation: Generation, streams: bool) -> AsyncGenerator[list[Delta], None]:
        """Gives all that is ready in one go, or raises `EngineError`. Closing it cancels the rest.

        Unless it `streams`, tokens may wait for later ones.
        """
        loop, has_news = asyncio.get_running_loop(), asyncio.Event()
        stride = 1 if streams else _QUIET_TOKENS

        def wake(request: Request) -> None:
            is_due = request.is_finished or len(request.tokens) % stride == 0
            if is_due and not has_news.is_set():
                loop.call_soon_threadsafe(has_news.set)

        self._check_running()
        generation.began = perf_counter()
        self.manager.submit(generation.requests, wake)
        self._readers.add(has_news)
        try:
            while not generation.has_ended:
                await has_news.wait()
                has_news.clear()
                self._check_running()
                if deltas := generation.news():
                    yield deltas
        finally:
            self._readers.remove(has_news)
            generation.close()

    async def embed(self, texts: list[list[int]], adapter: str | None = None) -> list[list[float]]:
        """A unit vector for each. Raises `ValueError` as `prepare` does, or `EngineError`."""
        raise ValueError("The engine does not have that yet.")

    def _check_running(self) -> None:
        if self.is_stopped or self.fatal_error:
            raise EngineError(f"The server has stopped. {self.fatal_error or ''}".strip())
