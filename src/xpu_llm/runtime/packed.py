"""Runs a decoder's plan on the tokens of many requests, one after another and unpadded."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.ops import POSITION_AXES
from ..backends.step import Batch, KvPages, KvTable, RecurrentState, Step
from ..kv import CACHES
from ..kv.key_profile import ENOUGH_TOKENS
from ..kv.paged import PagePool
from ..kv.recurrent import Rewind
from ..kv.specs import RecurrentSpec
from .lone_step import LoneStep
from .media import places_of
from .pacing import MOST_DRAFTS
from .request import Request
from .runner import Inputs, Runner, as_rows

# A lone request's step is bound again after this many tokens.
_BOUND_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Piece:
    """One request's share of a step."""

    request: Request
    ids: list[int]
    positions: range
    pages: list[int]
    prompt_length: int
    rows: int
    """How many of its last tokens want logits."""
    slot: int
    """Of its recurrent state."""
    drafts: int = 0
    """How many of its last tokens may be taken back."""


class Output(NamedTuple):
    logits: Tensor
    """Float32, for the rows that the pieces want."""
    last_states: Any = None
    """The hidden states of those rows."""
    states: Any = None
    """Those of all tokens, unless the model is split."""


def runner_of(model: Any) -> Runner | None:
    """None unless one plan goes all the way from ids to logits."""
    ids = torch.empty(1, 1, dtype=torch.int64, device=model.device)
    return model.direct_runner({"input_ids": ids})


def sample_pages(
    runner: Runner, kv_cache: str, vocabulary: int, longest: int | None
) -> list[KvPages | RecurrentState]:
    """Each layer's cache after some random tokens, which gives 8-bit keys their profile.

    All pages share it, so it must not come from whichever request is first.
    """
    count = 1 if kv_cache == "normal" else min(2 * ENOUGH_TOKENS, longest or 2 * ENOUGH_TOKENS)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (1, count), generator=generator, device="cpu")
    cache: Any = CACHES[kv_cache]()
    cache.fits(runner.layout)
    runner(Inputs(ids, cache))
    return [layer.pages for layer in cache.parts]


def _inputs(pieces: Sequence[Piece], device: torch.device) -> Inputs:
    ids = [each for piece in pieces for each in piece.ids]
    positions = [position for piece in pieces for position in piece.positions]
    prompts = [piece.prompt_length for piece in pieces for _ in piece.positions]
    tokens, places = torch.tensor([[ids], [positions]], device=device)
    no_cache: Any = None
    inputs, first = Inputs(tokens, no_cache, None, places, prompts), 0
    for piece in pieces:
        media, own, count = piece.request.media, piece.positions, len(piece.ids)
        if media and media.places is not None:
            inputs.positions = places = places.expand(POSITION_AXES, 1, -1).contiguous()
            places[..., first : first + count] = places_of(media.places, own)[-POSITION_AXES:]
        if media and (span := media.span_at(own.start)):
            given, start = (span.states, span.layer_inputs), own.start - span.positions.start
            parts: Any = (each if each is None else each.narrow(1, start, count) for each in given)
            inputs.tokens, inputs.layer_inputs = parts
        first += count
    return inputs


class PackedRunner:
    """A runner, on the pages of a pool. A piece with an image, or with drafts, must come alone."""

    def __init__(self, runner: Runner, pool: PagePool) -> None:
        self.runner, self._pool = runner, pool
        self._has_slots = any(isinstance(each, RecurrentSpec) for each in runner.states)
        self._is_static = runner.has_static_step
        self.forget()

    def forget(self) -> None:
        """Let go of the pool's tensors."""
        self._table: KvTable | None = None
        self._rewinding: dict[tuple[int, int], tuple[KvTable, list[Rewind]]] = {}
        self._histories: dict[int, Tensor | None] = {}
        self._rewinds: list[Rewind] = []
        self._lone: dict[int, tuple[int, LoneStep]] = {}
        """With its slot, for each number of drafts."""

    def _table_for(self, piece: Piece) -> KvTable:
        """With drafts, the recurrent layers have only the piece's slot, and record the way back."""
        if not (self._has_slots and piece.drafts):
            # Each plan keeps its work in the memo of a table.
            self._table = self._table or KvTable(self._pool.table.layers)
            return self._table
        if (key := (piece.slot, piece.drafts)) not in self._rewinding:
            layers, rewinds = self._pool.table.layers[:], []
            for index, state in enumerate(layers):
                if isinstance(state, RecurrentState):
                    views: Any = (p if p is None else p[piece.slot, None] for p in state.parts)
                    own = RecurrentState(*views)
                    if index not in self._histories:
                        self._histories[index] = Rewind(own, MOST_DRAFTS, None).memory
                    rewinds.append(Rewind(own, piece.drafts, self._histories[index]))
                    layers[index] = rewinds[-1].state
            kept = {k: each for k, each in self._rewinding.items() if k[0] == piece.slot}
            self._rewinding = kept | {key: (KvTable(layers), rewinds)}
        table, self._rewinds = self._rewinding[key]
        for rewind in self._rewinds:
            rewind.begin()
        return table

    def take_back(self, count: int) -> None:
        """This follows each step with drafts, with the number that were wrong."""
        for rewind in self._rewinds:
            rewind.take_back(count)

    def _step(
        self, pieces: Sequence[Piece], table: KvTable, stop: int | None, spare: int = 0
    ) -> Step:
        """Its block table has room for `spare` more pages."""
        runner, device = self.runner, self.runner.like.device
        prepared = runner.prepare(inputs := _inputs(pieces, device))
        width = max(len(piece.pages) for piece in pieces) + spare
        batch = Batch.packed(
            [len(piece.ids) for piece in pieces],
            [piece.positions.stop for piece in pieces],
            [piece.pages + [0] * (width - len(piece.pages)) for piece in pieces],
            device,
            [0 if piece.drafts else piece.slot for piece in pieces] if self._has_slots else None,
        )
        if inputs.positions is not None and inputs.positions.ndim == 2:
            # They are the indices in the cache.
            prepared.positions = None
        return runner.step_over(prepared, batch, table, 0, stop)

    def _run_alone(self, piece: Piece, table: KvTable) -> Step:
        runner, pool, length = self.runner, self._pool, piece.positions.stop
        slot, lone = self._lone.get(piece.drafts, (0, None))
        if (
            not lone
            or slot != piece.slot
            or lone.step.kv is not table
            or length not in lone.lengths
        ):
            step = self._step([piece], table, None, -(-_BOUND_TOKENS // pool.page_size))
            lone = LoneStep(runner.plan, step, pool.page_size, pool.count)
            self._lone[piece.drafts] = piece.slot, lone
        elif runner.needs_python:
            for buffer, values in runner.prepare(
                _inputs([piece], runner.like.device)
            ).given.items():
                lone.step.buffers[buffer].copy_(as_rows(values, 1))
        lone(piece.ids, piece.pages, length)
        return lone.step

    def __call__(self, pieces: Sequence[Piece]) -> Output:
        """Append their ids to their pages. The next call may overwrite the result."""
        runner, plan, program, first = self.runner, self.runner.plan, self.runner.program, pieces[0]
        assert program.logits is not None
        table, media = self._table_for(first), first.request.media
        is_answer = first.rows == len(first.ids) and first.positions.start >= first.prompt_length
        if self._is_static and len(pieces) == 1 and is_answer and not media:
            step = self._run_alone(first, table)
            states = step.buffers[program.output]
        else:
            ends = zip(accumulate(len(piece.ids) for piece in pieces), pieces, strict=True)
            rows = [row for end, piece in ends for row in range(end - piece.rows, end)]
            stop = None if all(p.rows == len(p.ids) for p in pieces) else program.head_start
            step = self._step(pieces, table, stop)
            plan.run(step, int(program.embeds and step.ids is None), stop)
            states = step.buffers[program.output]
            if stop is not None:
                buffers = plan.allocate(len(rows), {program.output: states[rows]}, stop)
                step = Step(Batch.dense(1, len(rows), len(rows)), buffers, dtype=step.dtype)
                if rows:
                    plan.run(step, stop)
        logits = step.buffers[program.logits]
        if runner.family.finish_logits:
            logits = runner.finish(logits[None])[0]
        if step.dtype != torch.float32:
            # Rounded as a forward's are, so that a tie goes the same way.
            logits = logits.to(step.dtype).float()
        return Output(logits, step.buffers[program.output], states)
