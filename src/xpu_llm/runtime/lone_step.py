"""A static step on pages. It is for one sequence, since a GPU's graph gives all the same length."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from ..backends import Plan
from ..backends.step import Step


class _PagedStep(Step):
    def at_length(self, length: int) -> Step:
        return replace(self, batch=replace(self.batch, key_counts=[length]))


class _Integers:
    """Writes to a tensor. After a step, the processor's caches hold none of PyTorch's code."""

    def __init__(self, tensor: Any) -> None:
        self._tensor: Tensor = tensor.view(-1)
        self._memory = self._tensor.numpy().data if tensor.is_cpu else None

    def start_with(self, values: list[int]) -> None:
        if self._memory is None:
            self._tensor[: len(values)].copy_(torch.tensor(values, dtype=self._tensor.dtype))
        else:
            for index, value in enumerate(values):
                self._memory[index] = value


class LoneStep:
    def __init__(self, plan: Plan, step: Step, page_size: int, page_count: int) -> None:
        """It serves until the sequence outgrows the step's block table."""
        batch: Any = step.batch
        # The boundary then checks that the cache has any page that may come.
        batch.pages_used = page_count
        self.step = _PagedStep(*(getattr(step, each.name) for each in fields(step)))
        self.lengths = range(batch.key_counts[0], batch.block_table.shape[1] * page_size + 1)
        self.width: int = batch.block_table.shape[1]
        self._run = plan.bind(self.step, self.lengths[-1])
        self._ids = None if step.ids is None else _Integers(step.ids)
        self._length, self._table = _Integers(batch.lengths), _Integers(batch.block_table)
        self._pages: list[int] = []

    def __call__(self, ids: list[int], pages: list[int], length: int) -> None:
        if self._ids is not None:
            self._ids.start_with(ids)
        if pages != self._pages:
            self._pages = pages[:]
            self._table.start_with(pages[: self.width])
        self._length.start_with([length])
        self.step.batch.key_counts = [length]
        self._run(length)
