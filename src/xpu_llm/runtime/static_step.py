"""Decodes token after token with one step, whose buffers and structs stay as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kv import SteppedCache
from ..kv.recurrent import RecurrentLayer
from .runner import Inputs, Runner, as_rows

# The most steps for which a mask is made at once.
_MOST_STEPS = 256


class StaticStep:
    """Each call runs the tokens in `ids`, which the sampler overwrites on the device.

    The step is made again only when a layer of the cache needs new storage.
    """

    def __init__(
        self,
        runner: Runner,
        cache: SteppedCache,
        ids: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
    ) -> None:
        """`mask` covers the cache, and `positions` are those of its last token."""
        self._runner, self._cache, self._ids = runner, cache, ids[:, None]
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
        self._step: Any = None
        self._run: Callable[[int], None] | None = None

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

    def _inputs(self, length: int) -> Inputs:
        mask = None if self._mask is None else self._mask[:, :length]
        return Inputs(self._ids, self._cache, mask, self._positions)

    def _bind(self) -> None:
        runner, length = self._runner, self._length
        # Or the old storage would outlive the growth of the cache.
        self._run = self._step = None
        self._pages.clear()
        if self._mask is not None:
            more = self._mask.new_ones(len(self._ids), _MOST_STEPS)
            self._mask = torch.cat([self._mask[:, :length], more], 1)
        self._step = step = runner.step(runner.prepare(self._inputs(length + 1)), self._cache)
        step.mask = None if self._mask is None else self._mask[:, None]
        self._end = length + min(_MOST_STEPS, *(layer.room for layer in self._layers))
        self._run = runner.plan.bind(step, self._end)
        self._pages = [layer.pages for layer in self._layers]
        self._refreshes = runner.needs_python or step.positions is not None
        assert runner.program.logits is not None
        self._logits = step.buffers[runner.program.logits]

    def _refresh(self) -> None:
        step, sequences = self._step, len(self._ids)
        prepared = self._runner.prepare(self._inputs(self._length + 1))
        for buffer, values in prepared.given.items():
            step.buffers[buffer].copy_(as_rows(values, sequences))
        if step.positions is not None and prepared.positions is not None:
            step.positions.copy_(as_rows(prepared.positions, sequences, torch.int64))

    def __call__(self) -> Tensor:
        """Float32 logits, which the next call overwrites."""
        runner, layers = self._runner, self._layers
        if self._positions is not None:
            self._positions += 1
        if self._length == self._end:
            self._bind()
        elif self._refreshes:
            self._refresh()
        assert self._run is not None
        length = self._length + 1
        try:
            self._run(length)
            for layer in layers:
                layer.length = length
        except BaseException:
            self._cache.is_out_of_step = not self.is_undoable
            for layer in layers:
                layer.length = self._length
            raise
        self._length = length
        if runner.family.finish_logits is not None:
            self._logits.copy_(runner.finish(self._logits[:, None])[:, 0])
        return self._logits

    def undo(self) -> None:
        """Take the last call back out of the cache, if it `is_undoable`. No call may follow."""
        for layer in self._layers if self.is_undoable else ():
            layer.length = self._length - 1
