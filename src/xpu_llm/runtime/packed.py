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
from .media import places_of
from .pacing import MOST_DRAFTS
from .request import Request
from .runner import Inputs, Runner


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
            inputs.tokens, inputs.layer_inputs = (
                None if each is None else each.narrow(1, own.start - span.positions.start, count)
                for each in (span.states, span.layer_inputs)
            )  # type: ignore[assignment]
        first += count
    return inputs


class PackedRunner:
    """A runner, on the pages of a pool. A piece with an image, or with drafts, must come alone."""

    def __init__(self, runner: Runner, pool: PagePool) -> None:
        self.runner, self._pool = runner, pool
        self._has_slots = any(isinstance(each, RecurrentSpec) for each in runner.states)
        self.forget()

    def forget(self) -> None:
        """Let go of the pool's tensors."""
        self._table: KvTable | None = None
        self._rewinding: dict[tuple[int, int], tuple[KvTable, list[Rewind]]] = {}
        self._histories: dict[int, Tensor | None] = {}
        self._rewinds: list[Rewind] = []

    def _table_for_drafts(self, piece: Piece) -> KvTable:
        """Its recurrent layers have only the piece's slot, and record the way back."""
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

    def _step(self, pieces: Sequence[Piece], has_head: bool) -> tuple[Step, int, int | None]:
        runner, device = self.runner, self.runner.like.device
        # Each plan keeps its work in the memo of a table.
        table = self._table = self._table or KvTable(self._pool.table.layers)
        slots = [piece.slot for piece in pieces] if self._has_slots else None
        if slots and pieces[0].drafts:
            table, slots = self._table_for_drafts(pieces[0]), [0]
        prepared = runner.prepare(inputs := _inputs(pieces, device))
        width = max(len(piece.pages) for piece in pieces)
        batch = Batch.packed(
            [len(piece.ids) for piece in pieces],
            [piece.positions.stop for piece in pieces],
            [piece.pages + [0] * (width - len(piece.pages)) for piece in pieces],
            device,
            slots,
        )
        if inputs.positions is not None and inputs.positions.ndim == 2:
            # They are the indices in the cache.
            prepared.positions = None
        start = int(runner.program.embeds and prepared.ids is None)
        stop = None if has_head else runner.program.head_start
        return runner.step_over(prepared, batch, table, start, stop), start, stop

    def __call__(self, pieces: Sequence[Piece]) -> Output:
        """Append their ids to their pages."""
        runner, plan, program = self.runner, self.runner.plan, self.runner.program
        assert program.logits is not None
        ends = zip(accumulate(len(piece.ids) for piece in pieces), pieces, strict=True)
        rows = [row for end, piece in ends for row in range(end - piece.rows, end)]
        step, start, stop = self._step(pieces, all(p.rows == len(p.ids) for p in pieces))
        plan.run(step, start, stop)
        states = step.buffers[program.output]
        if stop is not None:
            buffers = plan.allocate(len(rows), {program.output: states[rows]}, stop)
            step = Step(Batch.dense(1, len(rows), len(rows)), buffers, dtype=step.dtype)
            if rows:
                plan.run(step, stop)
        # Rounded as a forward's are, so that a tie goes the same way.
        logits = runner.finish(step.buffers[program.logits][None])[0].to(step.dtype).float()
        return Output(logits, step.buffers[program.output], states)
