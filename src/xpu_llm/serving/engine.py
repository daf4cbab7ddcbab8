"""Runs jobs on the model's scheduler, and brings their tokens to the event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count
from time import perf_counter
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from ..patches.batching.adapters import load_adapters
from ..patches.batching.images import Images
from ..patches.batching.manager import Manager
from ..patches.batching.options import Serving
from ..prompts import ending_ids
from ..runtime.constraints import Constraint, Grammars
from ..runtime.request import Request
from ..runtime.scores import TokenScore
from .engine_encoder import Encoder, unit_vectors
from .engine_generation import Generation
from .engine_types import Delta, EngineError, EngineOptions, Job, Stats, Usage
from .generation_config import check_generation_config, processors_of, sampling_of, stops_of

__all__ = [
    "Constraint",
    "Delta",
    "Engine",
    "EngineError",
    "EngineOptions",
    "Generation",
    "Job",
    "Stats",
    "TokenScore",
    "Usage",
]

# Requests share a prefix by whole pages, and a page this small costs the kernels nothing.
_PAGE_TOKENS = 64
# Where nobody waits for each token, the event loop is woken once for this many.
_QUIET_TOKENS = 64


class Engine:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        options: EngineOptions,
        processor: Any = None,
        pooling: str = "mean",
    ) -> None:
        """It loads the adapters. A `processor` reads images, and `pooling` is an encoder's."""
        if options.adapters:
            load_adapters(model, options.adapters)
        self.model, self.tokenizer, self.adapters = model, tokenizer, list(options.adapters)
        self.generates: bool = model.can_generate()
        """False for an encoder, which only embeds."""
        # A tower runs in one rank's thread, where a split embedding would wait for the others.
        sees = processor is not None and not hasattr(model, "ranks")
        self._images = Images(model, processor) if sees else None
        self.image_token = self._images and self._images.token
        """What the chat template writes for `{"type": "image"}`, if the model takes images."""
        self.endings = ending_ids(model, tokenizer) if self.generates else []
        ignores = options.ignores_generation_config or not self.generates
        self._defaults = GenerationConfig() if ignores else model.generation_config
        check_generation_config(self._defaults)
        self.stops = stops_of([], self._defaults)
        """The model's own stop strings. Whoever decodes the tokens looks for them."""
        text = model.config.get_text_config()
        self._vocabulary_size, self._numbers = text.vocab_size, count()
        self._grammars = Grammars(tokenizer, text.vocab_size, self.endings)
        bounds: dict[str, Any] = {
            "--max-model-len": options.request_tokens,
            "the model": getattr(text, "max_position_embeddings", None),
        }
        self.manager: Any = None
        if self.generates:
            self._start_manager(options, min(filter(None, bounds.values()), default=0))
            bounds["--cache-tokens"] = self._scheduler.pager.count * _PAGE_TOKENS
        else:
            self._encoder = Encoder(model, tokenizer, pooling)
            # RoBERTa's first positions are not for tokens.
            bounds["its tokenizer"] = tokenizer.model_max_length
        self._limited_by = min(filter(bounds.get, bounds), key=bounds.__getitem__)
        self.longest: int = bounds[self._limited_by]
        """In tokens, for a prompt and its answer together."""
        self._readers: set[asyncio.Event] = set()
        self.is_stopped = False

    def _start_manager(self, options: EngineOptions, context: int) -> None:
        config = ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=options.cache_tokens and -(-options.cache_tokens // _PAGE_TOKENS),
            max_batch_tokens=options.step_tokens,
            max_requests_per_batch=None if options.batches else 1,
        )
        serving = Serving(context, options.speculation != "off", self.adapters)
        # Each request brings its own settings.
        self.manager = Manager(self.model.eval(), GenerationConfig(), config, serving)
        self._scheduler = self.manager.scheduler
        self._scheduler.grammars = self._grammars
        if self._images:
            self._images.has_plan = self._scheduler.executor.packs

    def __enter__(self) -> "Engine":
        if self.manager:
            self.manager.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self.manager:
            self.manager.stop(hard_stop=True)

    @property
    def fatal_error(self) -> Exception | None:
        return self.manager and self.manager.fatal_error

    def stop(self) -> None:
        """Answers under way fail at once. The scheduler's thread ends after its step."""
        self.is_stopped = True
        if self.manager:
            self.manager.stop(block=False, hard_stop=True)
        for reader in self._readers:
            reader.set()

    def summary(self) -> dict[str, str]:
        """What was chosen, for people to read."""
        lines = {"context": f"{self.longest} tokens"}
        if self.manager:
            pager = self._scheduler.pager
            snapshots = f", and {pager.snapshots.count} snapshots" if pager.snapshots else ""
            lines["cache"] = f"{pager.count * pager.page_size} tokens{snapshots}"
            lines["drafts"] = self._scheduler.executor.drafter
        return lines | ({"adapters": ", ".join(self.adapters)} if self.adapters else {})

    def stats(self) -> Stats:
        """Cheap, and for any thread."""
        if not self.manager:
            return Stats(0, 0, 0, 0, 0, _PAGE_TOKENS)
        scheduler, pager = self._scheduler, self._scheduler.pager
        queues = len(scheduler.waiting) + self.manager.queued, len(scheduler.running)
        pages = pager.count, pager.used, pager.cached, pager.page_size
        return Stats(*queues, *pages, **dict(scheduler.totals))

    def prepare(self, jobs: list[Job]) -> Generation:
        """Raises `ValueError` for a job that cannot run. It is slow: keep it off the event loop."""
        if not self.generates:
            raise ValueError("This model only embeds texts. Use /v1/embeddings.")
        return Generation(jobs, list(map(self._request, jobs)), self.manager.cancel)

    def _check(self, job: Job, tokens: list[int]) -> None:
        if job.adapter is not None and job.adapter not in self.adapters:
            raise ValueError(f"There is no adapter {job.adapter!r:.80}.")
        if not job.prompt:
            raise ValueError("The prompt has no tokens.")
        for token in min(tokens, default=0), max(tokens, default=0):
            if not 0 <= token < self._vocabulary_size:
                raise ValueError(
                    f"The prompt or `logit_bias` has token {token}, and the model has only "
                    f"{self._vocabulary_size} tokens."
                )

    def _room(self, prompt: int, asked: int | None) -> int:
        """The most tokens in the answer."""
        if (least := 1 if asked is None else asked) > self.longest - prompt:
            raise ValueError(
                f"This request is too long: {prompt} tokens of prompt and {least} of "
                f"answer, where {self._limited_by} allows {self.longest} in all. Shorten the "
                "prompt, or ask for fewer tokens."
            )
        return self.longest - prompt if asked is None else asked

    def _request(self, job: Job) -> Request:
        ids, media = job.prompt, None
        self._check(job, [*ids, *job.logit_bias])
        if job.images:
            if self._images is None:
                raise ValueError("This model takes no images here. Send only text.")
            if job.adapter:
                raise ValueError("An adapter cannot be used with images. Merge it into the model.")
            self._room(len(ids), job.max_tokens)
            ids, media = self._images(ids, job.images, self.longest)
        room = self._room(len(ids), job.max_tokens)
        matcher = self._grammars.matcher(job.constraint) if job.constraint else None
        scores: list[TokenScore] | None = [] if job.scores_prompt else None
        request, *request.forks = (
            Request(
                str(next(self._numbers)),
                ids[:],
                room,
                self.endings,
                sampling_of(job.sampling, self._defaults, index),
                processors_of(job.logit_bias, self._defaults),
                streams=True,
                top_scores=job.logprobs,
                prompt_scores=scores,
                constraint=job.constraint,
                matcher=matcher and matcher.copy(),
                adapter=job.adapter,
                media=media,
                # Drafts follow the clock, and round a little differently.
                may_draft="seed" not in job.sampling,
            )
            for index in range(job.n)
        )
        return request

    async def run(self, generation: Generation, streams: bool) -> AsyncGenerator[list[Delta], None]:
        """Gives all that is ready in one go, or raises `EngineError`. Closing it cancels the rest.

        Unless it `streams`, tokens may wait for later ones.
        """
        loop, has_news = asyncio.get_running_loop(), asyncio.Event()
        stride, reports = 1 if streams else _QUIET_TOKENS, count(1)

        def wake(request: Request) -> None:
            is_due = request.is_finished or next(reports) % stride == 0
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
        jobs = [Job(each, 0, adapter=adapter) for each in texts]
        for job in jobs:
            self._check(job, job.prompt)
            if len(job.prompt) > self.longest:
                raise ValueError(
                    f"A text is too long: it has {len(job.prompt)} tokens, where "
                    f"{self._limited_by} allows {self.longest}. Split it."
                )
        try:
            return await (self._last_states(jobs) if self.generates else self._encode(texts))
        except FloatingPointError as error:
            raise EngineError(str(error)) from error

    async def _encode(self, texts: list[list[int]]) -> list[list[float]]:
        has_left = threading.Event()
        try:
            vectors = await asyncio.to_thread(
                self._encoder, texts, lambda: has_left.is_set() or self.is_stopped
            )
        finally:
            has_left.set()
        self._check_running()
        return vectors

    async def _last_states(self, jobs: list[Job]) -> list[list[float]]:
        """A decoder's last token has seen all of its text."""
        requests: list[Any] = [
            Request(str(next(self._numbers)), job.prompt[:], 0, adapter=job.adapter, embeds=True)
            for job in jobs
        ]
        async with aclosing(
            self.run(Generation(jobs, requests, self.manager.cancel), False)
        ) as run:
            async for _ in run:
                pass
        return [unit_vectors(each.state[None])[0] for each in requests]

    def _check_running(self) -> None:
        if self.is_stopped or self.fatal_error:
            raise EngineError(f"The server has stopped. {self.fatal_error or ''}".strip())
