"""Continuous batching: chooses each step's tokens, runs them, and samples. For one thread."""

import logging
import operator
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Protocol

from torch import Tensor

from ..backends.base import bad_id_error
from ..kv.pager import BlockTable, Pager
from .packed import Piece
from .request import Request
from .runner import CHUNK_TOKENS
from .sampler import Sampler

logger = logging.getLogger(__name__)


class Executor(Protocol):
    pool: Any
    """A `PagePool`, or what stands in for one."""
    layout: Any
    """What the pool was made for."""
    backend: str
    vocabulary: int
    positions: int | None
    """The longest sequence that the model takes."""
    shareable_length: int
    """Past it, the keys of a prefix depend on the length of what follows."""
    restart_length: int | None
    """A sequence that grows past it has all its keys computed again."""
    packs: bool
    """Whether it takes several pieces in a call."""

    def refresh(self) -> bool:
        """Follow the model. True if that has changed, and raises if it can no longer run."""

    def __call__(self, ids: list[int], pieces: list[Piece]) -> Tensor:
        """Float32 logits, with a row for each piece that wants them."""


@dataclass(frozen=True)
class Policy:
    max_batch_tokens: int = CHUNK_TOKENS
    max_requests: int = CHUNK_TOKENS
    shares_prefixes: bool = True
    prefills_first: bool = False
    safety_margin: float = 0
    """While a smaller share of the pages is free, no request joins the others."""
    survives_errors: bool = True
    """False on ranks, where the others would not know that a step is being repeated."""


class Scheduler:
    def __init__(
        self, executor: Executor, policy: Policy, report: Callable[[Request], None]
    ) -> None:
        """`report` gets each request that ends, and after every token one that streams."""
        self.executor, self._policy, self._report = executor, policy, report
        self._pool = pool = executor.pool
        self._shares = policy.shares_prefixes and not pool.has_recurrent_state
        slots = pool.slots if pool.has_recurrent_state else policy.max_requests
        self.pager = Pager(pool.count, pool.page_size, min(slots, policy.max_requests))
        self._capacity = pool.count * pool.page_size
        self.longest = min(self._capacity, executor.positions or self._capacity)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, BlockTable] = {}
        """The oldest first."""
        self._sampling: tuple[list[Request], Sampler] | None = None
        """Kept while the same requests draw, since counting their tokens again takes long."""

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, request: Request) -> None:
        error = request.error or self._fault_in_prompt(request) or self._fault_in_length(request)
        if error or request.is_complete:
            self._finish(request, error)
        else:
            self.waiting.append(request)

    def cancel(self, names: Collection[str]) -> None:
        """Nothing is reported of them."""
        for request in [*self.running, *self.waiting]:
            request.forks = [fork for fork in request.forks if fork.name not in names]
            if request.name in names:
                self._remove(request)
                self.waiting.extend(request.forks)

    def fail_all(self, error: str) -> None:
        for request in [*self.running, *self.waiting]:
            self._finish(request, error)

    def step(self) -> None:
        try:
            if self.executor.refresh():
                self.pager.forget_prefixes()
        except Exception as error:
            if not self._policy.survives_errors:
                raise
            return self.fail_all(str(error))
        batch = self._schedule()
        alone = [each for each in batch if each.runs_alone or not self.executor.packs]
        groups = [{request: batch.pop(request)} for request in alone]
        for group in filter(None, [batch, *groups]):
            self._run(group)

    def _fault_in_prompt(self, request: Request) -> str | None:
        """It would fail the whole step that it ran in."""
        try:
            request.tokens = ids = list(map(operator.index, request.tokens))
        except TypeError:
            return "A prompt must be a flat list of token ids."
        if not ids:
            return "The prompt is empty. Give it at least one token."
        for fork in request.forks:
            fork.tokens = ids[:]
        bad = [each for each in (min(ids), max(ids)) if not 0 <= each < self.executor.vocabulary]
        return str(bad_id_error(bad[0])) if bad else None

    def _fault_in_length(self, request: Request) -> str | None:
        if len(request.tokens) <= self.longest:
            return None
        remedy = "Shorten the request, or raise num_blocks in ContinuousBatchingConfig."
        if self.longest < self._capacity:
            remedy = "The model has no more positions than that. Shorten the request."
        return (
            f"The request has {len(request.tokens)} tokens, and may have {self.longest}. {remedy}"
        )

    def _pending(self, request: Request) -> int:
        # Each fork computes the prompt's last token itself, for logits of its own.
        return len(request.tokens) - bool(request.forks) - self.running[request].length

    def _can_share(self, request: Request) -> bool:
        return self._shares and len(request.tokens) <= self.executor.shareable_length

    def _schedule(self) -> dict[Request, Piece]:
        running, policy = self.running, self._policy
        for request, table in list(running.items()):
            while request in running and not self.pager.extend(table, len(request.tokens)):
                self._preempt(next(reversed(running)))
        for request in [each for each in running if each.forks and not self._pending(each)]:
            self._fork(request)
        turns = deque(
            sorted(running, key=lambda each: (self._pending(each) > 1) != policy.prefills_first)
        )
        batch, budget = {}, policy.max_batch_tokens
        while budget and (chosen := turns.popleft() if turns else self._admit()):
            if count := min(self._pending(chosen), budget):
                batch[chosen] = self._piece(chosen, count)
                budget -= count
        return batch

    def _piece(self, request: Request, count: int) -> Piece:
        table, length = self.running[request], len(request.tokens)
        # What is computed again past the restart length counts as one prompt.
        prompt = length if self.executor.restart_length else request.prompt_length
        positions = range(table.length, table.length + count)
        return Piece(positions, table.pages, prompt, positions.stop == length, table.slot)

    def _admit(self) -> Request | None:
        """Strictly in turn, so that short requests cannot keep a long one waiting for ever."""
        is_tight = self.pager.used > (1 - self._policy.safety_margin) * self.pager.count
        if not self.waiting or (is_tight and self.running):
            return None
        request = self.waiting[0]
        if (table := self.pager.open(request.tokens, self._can_share(request))) is None:
            return None
        self.running[self.waiting.popleft()] = table
        self._pool.clear_slot(table.slot)
        if request.started < 0:
            request.started = perf_counter()
        return request

    def _fork(self, request: Request) -> None:
        source = self.running[request]
        last, filled = divmod(source.length, self.pager.page_size)
        for fork in request.forks:
            if (table := self.pager.fork(source, len(fork.tokens))) is None:
                self.waiting.appendleft(fork)
                continue
            self.running[fork], fork.started = table, request.started
            self._pool.copy_slot(source.slot, table.slot)
            if filled:
                self._pool.copy([source.pages[last]], [table.pages[last]])
        request.forks = []

    def _run(self, batch: dict[Request, Piece]) -> None:
        ids = [each.tokens[at] for each, piece in batch.items() for at in piece.positions]
        try:
            logits = self.executor(ids, list(batch.values()))
        except Exception as error:
            if not self._policy.survives_errors:
                raise
            return self._isolate(list(batch), error)
        for request, piece in batch.items():
            table = self.running[request]
            table.length = piece.positions.stop
            if self._can_share(request):
                self.pager.share(table, request.tokens)
        if requests := [each for each, piece in batch.items() if piece.wants_logits]:
            self._sample(requests, logits)

    def _isolate(self, requests: list[Request], error: Exception) -> None:
        logger.error("A step of %d requests failed.", len(requests), exc_info=error)
        if len(requests) == 1:
            return self._finish(requests[0], str(error) or repr(error))
        # From the start, since the step may have advanced some layers' recurrent state.
        for request in reversed(requests):
            request.runs_alone = True
            self._preempt(request)

    def _sample(self, requests: list[Request], logits: Tensor) -> None:
        scores = {}
        for request, row in zip(requests, logits, strict=True):
            try:
                scores[request] = request.prepare(row)
            except Exception as error:
                self._finish(request, str(error) or repr(error))
        if self._sampling is None or self._sampling[0] != requests:
            settings = [each.sampling for each in requests]
            histories = [(each.tokens, each.prompt_length) for each in requests]
            self._sampling = requests, Sampler(self.executor.backend, logits, settings, histories)
        _, sampler = self._sampling
        sampler.draw(logits)
        for request, token in zip(requests, sampler.read(), strict=True):
            if request in scores:
                self._advance(request, token, scores[request])

    def _advance(self, request: Request, token: int, scores: Tensor | None) -> None:
        if token < 0:
            return self._finish(request, "The logits have NaN, or the options allow no token.")
        request.append(token, scores)
        request.runs_alone = False
        if request.is_complete:
            return self._finish(request)
        if error := self._fault_in_length(request):
            return self._finish(request, error)
        if len(request.tokens) - 1 == self.executor.restart_length:
            self._preempt(request)
        if request.streams:
            self._report(request)

    def _remove(self, request: Request) -> None:
        self._sampling = None
        if (table := self.running.pop(request, None)) is not None:
            self.pager.close(table)
            # A slot may hold a cache of its own, whose memory this frees.
            self._pool.clear_slot(table.slot)
        elif request in self.waiting:
            self.waiting.remove(request)

    def _preempt(self, request: Request) -> None:
        self._remove(request)
        self.waiting.appendleft(request)

    def _finish(self, request: Request, error: str | None = None) -> None:
        self._remove(request)
        for each in *request.forks, request:
            each.error, each.is_finished, each.ended = error, True, perf_counter()
            self._report(each)
