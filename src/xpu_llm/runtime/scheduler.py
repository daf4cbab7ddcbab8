"""Continuous batching: chooses each step's tokens, runs them, and samples. For one thread."""

import logging
import operator
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Protocol

from torch import Tensor

from ..backends.base import bad_id_error
from ..kv.pager import BlockTable, Pager
from ..kv.snapshots import Snapshots
from .chunking import Chunks
from .constraints import Grammars
from .drafts import Drafts
from .drawing import Drawing
from .pacing import MOST_DRAFTS
from .packed import Output, Piece
from .request import Request
from .runner import CHUNK_TOKENS

logger = logging.getLogger(__name__)
# A step that scores prompts has at most this many logits for them: 64 MB.
_MOST_LOGITS = 1 << 24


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
    has_long_rope: bool
    """Whether all prompts past that length have the same keys among themselves."""
    restart_length: int | None
    """A sequence that grows past it has all its keys computed again."""
    packs: bool
    """Whether it takes several pieces in a call."""

    def refresh(self) -> bool:
        """Follow the model. True if that has changed, and raises if it can no longer run."""

    def move_to_host(self) -> int:
        """Returns the bytes that this frees on other devices."""

    def drafts(self, tokens: list[int]) -> Drafts | None:
        """For a request that is alone from now on."""

    def take_back(self, count: int) -> None:
        """This follows each call with drafts, with the number that were wrong."""

    def release(self, slot: int) -> None:
        """A slot may have a cache of its own, whose memory this frees."""

    def __call__(self, pieces: list[Piece]) -> Output:
        """They all have the same adapter."""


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
    paces_prompts: bool = False
    """Whether the clock, too, bounds what is read of prompts between the tokens of answers."""
    drafts: bool = False
    watches_model: bool = True
    """If not, a change to the model is noticed only when a request is about to join."""


class Scheduler:
    def __init__(
        self, executor: Executor, policy: Policy, report: Callable[[Request], None]
    ) -> None:
        """`report` gets each request that ends, and after every token one that streams."""
        self.executor, self._policy, self._report = executor, policy, report
        self._pool = pool = executor.pool
        slots, snapshots = policy.max_requests, None
        if pool.has_recurrent_state:
            slots = min(slots, pool.slots)
            snapshots = Snapshots(range(pool.slots, pool.slots + pool.snapshots))
        self._shares = policy.shares_prefixes and (snapshots is None or snapshots.count > 0)
        self.pager = Pager(pool.count, pool.page_size, slots, snapshots if self._shares else None)
        self._capacity = pool.count * pool.page_size
        self.longest = min(self._capacity, executor.positions or self._capacity)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, BlockTable] = {}
        """The oldest first."""
        self.totals: Counter[str] = Counter()
        self.grammars: Grammars | None = None
        """For requests that come from another rank, without their matchers."""
        self._drawings: dict[Any, Drawing] = {}
        self._chunks = Chunks() if policy.paces_prompts and executor.packs else None
        self._lone: Request | None = None
        self._drafts: Drafts | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, request: Request) -> None:
        error = request.error or self._fault_in_prompt(request) or self._fault_in_length(request)
        if error or (request.is_complete and request.unscored is None and not request.embeds):
            return self._finish(request, error)
        for each in request, *request.forks:
            if each.constraint and each.matcher is None and self.grammars:
                each.matcher = self.grammars.matcher(each.constraint)
        self.waiting.append(request)

    def cancel(self, names: Collection[str]) -> None:
        """Nothing is reported of them."""
        for request in [*self.running, *self.waiting]:
            request.forks = [fork for fork in request.forks if fork.name not in names]
            if request.name in names:
                self._remove(request)
                if request.forks:
                    heir, *heir.forks = request.forks
                    self.waiting.appendleft(heir)

    def fail_all(self, error: str) -> None:
        for request in [*self.running, *self.waiting]:
            self._finish(request, error)

    def step(self) -> None:
        try:
            if (self.waiting or self._policy.watches_model) and self.executor.refresh():
                self.pager.forget_prefixes()
        except Exception as error:
            if not self._policy.survives_errors:
                raise
            return self.fail_all(str(error))
        groups: dict[Any, list[Piece]] = {}
        for piece in self._schedule():
            request, media = piece.request, piece.request.media
            has_image = media and (media.arguments or media.span_at(piece.positions.start))
            is_alone = request.runs_alone or has_image or not self.executor.packs
            groups.setdefault(request if is_alone else request.adapter, []).append(piece)
        for name, pieces in groups.items():
            self._run(name, pieces)

    def took(self, seconds: float) -> None:
        """How long the last step was. Ranks must all be given the same number."""
        if self._chunks:
            self._chunks.took(seconds)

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

    def _prompt_length(self, request: Request) -> int:
        # What is computed again past the restart length counts as one prompt.
        return len(request.tokens) if self.executor.restart_length else request.prompt_length

    def _is_long(self, request: Request) -> bool:
        executor = self.executor
        return executor.has_long_rope and self._prompt_length(request) > executor.shareable_length

    def _can_share(self, request: Request) -> bool:
        has_pages = request.media is None or request.media.arguments is None
        is_steady = len(request.tokens) <= self.executor.shareable_length or self._is_long(request)
        return self._shares and has_pages and is_steady

    def _schedule(self) -> list[Piece]:
        running, policy, chunks = self.running, self._policy, self._chunks
        for request, table in list(running.items()):
            while request in running and not self.pager.extend(table, len(request.tokens)):
                self.totals["preemptions"] += 1
                self._preempt(next(reversed(running)))
        for request in [each for each in running if each.forks and not self._pending(each)]:
            self._fork(request)
        answers = [each for each in running if self._pending(each) == 1]
        prompts = [each for each in running if self._pending(each) > 1]
        turns = deque(prompts + answers if policy.prefills_first else answers + prompts)
        if chunks:
            chunks.begin(len(answers))
        # Requests that were sent together should decode together, though one came a step sooner.
        is_burst = all(len(each.tokens) <= each.prompt_length + 1 for each in answers)
        pieces, budget = [], policy.max_batch_tokens
        rows = max(_MOST_LOGITS // self.executor.vocabulary, 1)
        while budget and (chosen := turns.popleft() if turns else self._admit()):
            if not (pending := self._pending(chosen)):
                continue
            count = 1 if pending == 1 else self._chunk(chosen, min(pending, budget), rows)
            if chunks and pending > 1:
                if is_burst and pending <= budget:
                    chunks.ignore()
                else:
                    count = chunks.grant(running[chosen].length, count)
            if not count:
                break
            pieces.append(piece := self._piece(chosen, count))
            budget, rows = budget - count, max(rows - piece.rows * (count > 1), 0)
        if policy.drafts:
            self._draft(pieces)
        return pieces

    def _chunk(self, request: Request, count: int, rows: int) -> int:
        """How many of a prompt's next `count` tokens to read, with logits for at most `rows`."""
        table = self.running[request]
        ends: list[float] = [table.length + count]
        if request.unscored is not None:
            ends.append(max(request.unscored, table.length) + rows)
        if request.media and not request.media.arguments:
            ends.append(request.media.next_border(table.length))
        if self.pager.snapshots and self._can_share(request):
            ends.append(self.pager.next_stop(table))
        return int(min(ends)) - table.length

    def _piece(self, request: Request, count: int, drafts: Sequence[int] = ()) -> Piece:
        table, length = self.running[request], len(request.tokens)
        prompt = self._prompt_length(request)
        start, stop = table.length, table.length + count
        rows = int(stop == length) + len(drafts)
        if request.unscored is not None:
            rows = max(stop - max(request.unscored, start), 0)
        ids, positions = [*request.tokens[start:stop], *drafts], range(start, stop + len(drafts))
        return Piece(request, ids, positions, table.pages, prompt, rows, table.slot, len(drafts))

    def _draft(self, pieces: list[Piece]) -> None:
        request = pieces[0].request if len(pieces) == len(self.running) == 1 else None
        if request is not self._lone:
            self._lone, self._drafts = request, None
            if request and request.may_draft and not (request.media and request.media.arguments):
                self._drafts = self.executor.drafts(request.tokens)
        if not (request and self._drafts) or pieces[0].positions.start < request.prompt_length:
            return
        table, length = self.running[request], len(request.tokens)
        most = min(MOST_DRAFTS, request.room - 1, self.longest - length)
        if length <= (restart := self.executor.restart_length or 0):
            most = min(most, restart - length - 1)
        if self.pager.snapshots:
            most = min(most, self.pager.next_stop(table) - length)
        if self._pending(request) == 1:
            most = max(most, 0) * self.pager.extend(table, length + most)
            if drafts := self._drafts.propose(most):
                pieces[0] = self._piece(request, 1, drafts)

    def _admit(self) -> Request | None:
        """Strictly in turn, so that short requests cannot keep a long one waiting for ever."""
        is_tight = self.pager.used > (1 - self._policy.safety_margin) * self.pager.count
        if not self.waiting or (is_tight and self.running):
            return None
        request = self.waiting[0]
        # The last token is always left to compute, for its logits.
        reusable = len(request.tokens) - 1 if request.unscored is None else request.unscored
        prefix = request.prefix(self._is_long(request))
        if (table := self.pager.open(prefix, reusable * self._can_share(request))) is None:
            return None
        self.running[self.waiting.popleft()] = table
        if self.pager.snapshots and table.length:
            self._pool.copy_slot(self.pager.snapshots.slot_of[table.hashes[-1]], table.slot)
        else:
            self._pool.clear_slot(table.slot)
        if request.started < 0:
            self.totals.update(prompt_tokens=request.prompt_length, cached_tokens=table.length)
            for each in request, *request.forks:
                each.started, each.cached_tokens = perf_counter(), table.length
        return request

    def _fork(self, request: Request) -> None:
        source = self.running[request]
        last, filled = divmod(source.length, self.pager.page_size)
        for fork in request.forks:
            if (table := self.pager.fork(source, fork.prefix(self._is_long(fork)))) is None:
                self.waiting.appendleft(fork)
                continue
            self.running[fork] = table
            self._pool.copy_slot(source.slot, table.slot)
            if filled:
                self._pool.copy([source.pages[last]], [table.pages[last]])
        request.forks = []

    def _run(self, name: Any, pieces: list[Piece]) -> None:
        try:
            output = self.executor(pieces)
        except Exception as error:
            if not self._policy.survives_errors:
                raise
            return self._isolate([each.request for each in pieces], error)
        if pieces[0].drafts:
            return self._check_drafts(name, pieces[0], output)
        drawing, end = {}, 0
        for piece in pieces:
            request, stop, end = piece.request, piece.positions.stop, end + piece.rows
            self._computed(request, stop)
            if request.unscored is not None and piece.rows:
                request.score_prompt(output.logits[end - piece.rows : end], stop - piece.rows)
            is_read = stop == len(request.tokens)
            if request.error or (is_read and request.is_complete):
                request.state = (
                    output.last_states[end - 1].to("cpu", copy=True) if request.embeds else None
                )
                self._finish(request, request.error)
            elif is_read:
                drawing[request] = end - 1
        if drawing:
            rows = list(drawing.values())
            self._draw(name, [*drawing], output.logits if len(rows) == end else output.logits[rows])
        if self._drafts and self._lone:
            self._drafts.saw(
                self._lone.tokens[pieces[0].positions.stop :][: len(drawing)], output.states
            )
        for request in drawing:
            self._advance(request)

    def _check_drafts(self, name: Any, piece: Piece, output: Output) -> None:
        """Each token is drawn as it would be without drafts, until one differs from its own."""
        request, right = piece.request, 0
        while True:
            self._draw(name, [request], output.logits[right : right + 1])
            is_over = request.error or request.is_complete
            if is_over or request.tokens[-1:] != piece.ids[right + 1 : right + 2]:
                break
            right += 1
        self.executor.take_back(piece.drafts - right)
        self._computed(request, piece.positions.start + 1 + right)
        self.totals.update(drafted_tokens=piece.drafts, accepted_tokens=right)
        if self._drafts:
            self._drafts.saw(request.tokens[-1 - right :], output.states[: 1 + right])
        if self._chunks:
            self._chunks.gained = 1 + right
        self._advance(request)

    def _computed(self, request: Request, length: int) -> None:
        table = self.running[request]
        table.length = length
        if self._can_share(request) and (snapshot := self.pager.share(table)) is not None:
            self._pool.copy_slot(table.slot, snapshot)

    def _isolate(self, requests: list[Request], error: Exception) -> None:
        logger.error("A step of %d requests failed.", len(requests), exc_info=error)
        if len(requests) == 1:
            return self._finish(requests[0], str(error) or repr(error))
        # From the start, since the step may have advanced some layers' recurrent state.
        for request in reversed(requests):
            request.runs_alone = True
            self._preempt(request)

    def _draw(self, name: Any, requests: list[Request], logits: Tensor) -> None:
        drawing = self._drawings.get(name)
        if drawing is None or not drawing.is_for(requests):
            drawing = self._drawings[name] = Drawing(self.executor.backend, requests, logits)
        drawing(logits)
        self.totals["answer_tokens"] += len(requests)

    def _advance(self, request: Request) -> None:
        request.runs_alone = False
        if request.error or request.is_complete:
            return self._finish(request, request.error)
        if error := self._fault_in_length(request):
            return self._finish(request, error)
        if len(request.tokens) - 1 == self.executor.restart_length:
            self._preempt(request)
        if request.streams:
            self._report(request)

    def _remove(self, request: Request) -> None:
        self._drawings.clear()
        self._lone = self._drafts = None
        if (table := self.running.pop(request, None)) is not None:
            self.pager.close(table)
            self.executor.release(table.slot)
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
