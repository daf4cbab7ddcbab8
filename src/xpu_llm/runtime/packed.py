"""Runs a decoder's plan on the tokens of many requests, one after another and unpadded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..backends.step import Batch, KvPages, KvTable, RecurrentState, Step
from ..kv import CACHES
from ..kv.key_profile import ENOUGH_TOKENS
from ..kv.specs import RecurrentSpec
from .runner import Inputs, Runner


@dataclass(frozen=True, slots=True)
class Piece:
    """One request's share of a step."""

    positions: range
    pages: list[int]
    prompt_length: int
    wants_logits: bool
    slot: int
    """Of its recurrent state."""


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


def run_packed(runner: Runner, ids: list[int], pieces: Sequence[Piece], table: KvTable) -> Tensor:
    """Append `ids` to the pages. Returns the last token's logits for each piece that asks."""
    plan, program, like = runner.plan, runner.program, runner.like
    assert program.logits is not None
    counts = [len(piece.positions) for piece in pieces]
    ends = zip(accumulate(counts), pieces, strict=True)
    rows = [end - 1 for end, piece in ends if piece.wants_logits]
    stop = None if len(rows) == len(ids) else program.head_start

    positions = [position for piece in pieces for position in piece.positions]
    prompts = [piece.prompt_length for piece in pieces for _ in piece.positions]
    tokens, places = torch.tensor([[ids], [positions]], device=like.device)
    no_cache: Any = None
    prepared = runner.prepare(Inputs(tokens, no_cache, None, places, prompts))
    width = max(len(piece.pages) for piece in pieces)
    has_slots = any(isinstance(each, RecurrentSpec) for each in runner.states)
    batch = Batch.packed(
        counts,
        [piece.positions.stop for piece in pieces],
        [piece.pages + [0] * (width - len(piece.pages)) for piece in pieces],
        like.device,
        [piece.slot for piece in pieces] if has_slots else None,
    )
    step = runner.step_over(replace(prepared, positions=None), batch, table, 0, stop)
    plan.run(step, 0, stop)
    if stop is not None:
        last = {program.output: step.buffers[program.output][rows]}
        buffers = plan.allocate(len(rows), last, stop)
        step = Step(Batch.dense(1, len(rows), len(rows)), buffers, dtype=step.dtype)
        if rows:
            plan.run(step, stop)
    # Rounded as a forward's are, so that a tie goes the same way.
    return runner.finish(step.buffers[program.logits][None])[0].to(step.dtype).float()
