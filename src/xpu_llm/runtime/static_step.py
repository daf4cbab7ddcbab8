"""Decodes token after token with steps whose buffers and structs stay as they are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.step import KvTable, RecurrentState, Step
from ..kv import SteppedCache
from ..kv.recurrent import RecurrentLayer, Rewind
from .runner import Inputs, Runner, as_rows

# The most steps for which a mask is made at once.
_MOST_STEPS = 256


@dataclass(slots=True)
class _Bound:
    """The step for one number of tokens."""

    ids: Tensor
    step: Step
    run: Callable[[int], None]
    logits: Tensor
    rewinds: list[Rewind]


class StaticStep:
    """Each call runs the tokens in `ids`, which the sampler overwrites on the device.

    The steps are made again only when a layer of the cache needs new storage.
    """

    def __init__(
        self,
        runner: Runner,
        cache: SteppedCache,
        ids: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
        output: Tensor | None = None,
    ) -> None:
        """`mask` covers the cache, and `positions` are those of its last token.

        `output` becomes the buffer of the last hidden states, in a step without drafts.
        """
        self._runner, self._cache, self._ids, self._output = runner, cache, ids[:, None], output
        self._mask = None if mask is None else mask.to(ids.device, torch.bool)
        self._positions = None if positions is None else positions.to(ids.device, copy=True)
        self._layers = cache.parts[: len(runner.states)]
        self.is_undoable = not any(isinstance(layer, RecurrentLayer) for layer in self._layers)
        for layer in self._layers:
            if layer.ancestry is not None:
                # A bound step has no block table, through which to follow reordered rows.
                layer.settle()
        self._length = self._end = self._layers[0].length
        self._pages = [layer.pages for layer in self._layers]
        self._bound: dict[int, _Bound] = {}
        self._histories: dict[int, Tensor] = {}
        self._last: Any = None
        self._table: Any = None
        self._refreshes = runner.needs_python or positions is not None

    def is_current(self) -> bool:
        """False if somebody else has changed the cache since the last call."""
        length, room = self._length, self._end - self._length
        return all(
            layer.pages is pages
            and layer.length == length
            and layer.room >= room
            and not layer.ancestry
            for layer, pages in zip(self._cache.parts, self._pages, strict=False)
        )

    def follow(self) -> None:
        """Go on after tokens that were appended in another way. There must be no mask."""
        self._length = self._layers[0].length
        if not self.is_current():
            self._end = self._length

    def _inputs(self, ids: Tensor) -> Inputs:
        tokens, positions = ids.shape[1], self._positions
        mask = None if self._mask is None else self._mask[:, : self._length + tokens]
        if positions is not None and tokens > 1:
            positions = positions + torch.arange(1 - tokens, 1, device=positions.device)
        return Inputs(ids, self._cache, mask, positions)

    def _make_room(self, tokens: int) -> None:
        runner, length = self._runner, self._length
        # Or the old storage would outlive the growth of the cache.
        self._last = self._table = None
        self._bound.clear()
        self._pages.clear()
        if self._mask is not None:
            more = self._mask.new_ones(len(self._ids), _MOST_STEPS)
            self._mask = torch.cat([self._mask[:, :length], more], 1)
        self._table = self._cache.reserve(runner.states, len(self._ids), tokens, runner.likes)
        self._end = length + min(_MOST_STEPS, *(layer.room for layer in self._layers))
        self._pages = [layer.pages for layer in self._layers]

    def _rewinds(self, drafts: int) -> dict[int, Rewind]:
        """Steps with any number of drafts share the memory for the history."""
        states = [each for each in enumerate(self._pages) if isinstance(each[1], RecurrentState)]
        rewinds = {i: Rewind(state, drafts, self._histories.get(i)) for i, state in states}
        if any(each.memory is not self._histories.get(i) for i, each in rewinds.items()):
            self._bound = {tokens: each for tokens, each in self._bound.items() if tokens == 1}
        self._histories = {i: each.memory for i, each in rewinds.items() if each.memory is not None}
        return rewinds

    def _bind(self, ids: Tensor) -> _Bound:
        runner, table, (sequences, tokens) = self._runner, self._table, ids.shape
        rewinds = self._rewinds(tokens - 1) if tokens > 1 else {}
        if rewinds:
            states = enumerate(table.layers)
            table = KvTable([rewinds[i].state if i in rewinds else each for i, each in states])
        prepared, batch = runner.prepare(self._inputs(ids)), self._cache.batch(sequences, tokens)
        step = runner.step_over(prepared, batch, table, 0, None)
        step.mask = None if self._mask is None else self._mask[:, None]
        if self._output is not None and tokens == 1:
            step.buffers[runner.program.output] = self._output
        self._refreshes |= step.positions is not None
        # An 8-bit cache may have more storage than `room`.
        run = runner.plan.bind(step, max(self._end, self._length + tokens))
        assert runner.program.logits is not None
        bound = _Bound(ids, step, run, step.buffers[runner.program.logits], [*rewinds.values()])
        self._bound[tokens] = bound
        return bound

    def _refresh(self, bound: _Bound) -> None:
        step, sequences = bound.step, len(self._ids)
        prepared = self._runner.prepare(self._inputs(bound.ids))
        for buffer, values in prepared.given.items():
            step.buffers[buffer].copy_(as_rows(values, sequences))
        if step.positions is not None and prepared.positions is not None:
            step.positions.copy_(as_rows(prepared.positions, sequences, torch.int64))

    def __call__(self, drafts: Tensor | None = None) -> Tensor:
        """Float32 logits with a row for each token, which the next call overwrites.

        One sequence may go on with `drafts`, as [1, count], which `take_back` can remove again.
        """
        runner, layers = self._runner, self._layers
        tokens = 1 if drafts is None else 1 + drafts.shape[1]
        length = self._length + tokens
        if self._positions is not None:
            self._positions += tokens
        if length > self._end:
            self._make_room(tokens)
        ids = self._ids if drafts is None else torch.cat([self._ids, drafts], 1)
        if (bound := self._bound.get(tokens)) is None:
            bound = self._bind(ids)
        else:
            if drafts is not None:
                bound.ids.copy_(ids)
            if self._refreshes:
                self._refresh(bound)
        try:
            for rewind in bound.rewinds:
                rewind.begin()
            bound.run(length)
            for rewind in bound.rewinds:
                rewind.take_back(0)
            for layer in layers:
                layer.length = length
        except BaseException:
            self._cache.is_out_of_step = not self.is_undoable
            for layer in layers:
                layer.length = self._length
            raise
        self._length, self._last = length, bound
        if runner.family.finish_logits is not None:
            bound.logits.copy_(runner.finish(bound.logits[:, None])[:, 0])
        return bound.logits

    @property
    def states(self) -> Tensor:
        """The last hidden states of the last call."""
        return self._last.step.buffers[self._runner.program.output]

    def take_back(self, count: int) -> None:
        """Remove the last drafts from the cache, or any tokens if it `is_undoable`."""
        if not count:
            return
        try:
            for rewind in self._last.rewinds:
                rewind.take_back(count)
            for layer in self._layers:
                layer.length -= count
        except BaseException:
            self._cache.is_out_of_step = True
            raise
        self._length -= count
        if self._positions is not None:
            self._positions -= count

    def undo(self) -> None:
        """Take the last call back out of the cache, if it `is_undoable`. No call may follow."""
        for layer in self._layers if self.is_undoable else ():
            layer.length = self._length - 1
