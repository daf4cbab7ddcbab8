"""A parameter as it is made of a GGUF file's tensors. Its shape is known before any is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .blocks import Array
from .header import Stored, damaged
from .tensors import read_floats

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Scattered(Stored):
    """A stack of experts that the file holds one by one."""

    experts: tuple[Stored, ...] = ()


def entry_of(stored: Stored, index: int) -> Stored:
    """`stored[index]`."""
    if isinstance(stored, Scattered):
        return stored.experts[index]
    size = stored.rows // stored.shape[0] * stored.row_bytes
    return replace(stored, shape=stored.shape[1:], offset=stored.offset + index * size)


class View:
    parts: tuple[Stored, ...]
    shape: Shape

    def floats(self) -> Tensor:
        raise NotImplementedError

    def map(self, function: Callable[..., Tensor], *others: "View") -> "Computed":
        """For what is no choice of rows or columns. It goes through floats."""
        return Computed(function, self, *others)

    @property
    def label(self) -> str:
        return " with ".join(each.name for each in self.parts)

    def misfit(self) -> Exception:
        shapes = " with ".join(str(list(each.shape)) for each in self.parts)
        return damaged(self.parts[0].path, f"{self.label} is {shapes}, unlike its metadata")


@dataclass(eq=False)
class Rows(View):
    """Rows of the `parts`, counted through all of them. Of a stack, those of each expert.

    A block of codes never crosses rows, so these can be taken as they are.
    """

    parts: tuple[Stored, ...]
    is_stack: bool = False
    order: Array | None = None
    columns: Array | None = None
    factors: Array | None = None
    """[part, expert]: what multiplies each, as in a file of NVFP4 weights."""

    def __post_init__(self) -> None:
        axis = int(self.is_stack)
        others = {(each.shape[:axis], each.shape[axis + 1 :]) for each in self.parts}
        if len(others) > 1 or any(len(each.shape) <= axis for each in self.parts):
            raise self.misfit()
        before, after = others.pop()
        held = sum(each.shape[axis] for each in self.parts)
        rows = held if self.order is None else len(self.order)
        self.shape = *before, rows, *(after if self.columns is None else [len(self.columns)])

    def _chosen(self, choose: Callable[[Array], Array], among: Array) -> Array:
        try:
            return choose(among)
        except ValueError:
            raise self.misfit() from None

    def reordered(self, choose: Callable[[Array], Array]) -> "Rows":
        """`choose` gets the numbers of the rows, and returns those to take."""
        rows = np.arange(self.shape[self.is_stack]) if self.order is None else self.order
        return replace(self, order=self._chosen(choose, rows))

    def with_columns(self, choose: Callable[[Array], Array]) -> "Rows":
        if len(self.shape) != 2 or self.is_stack:
            raise self.misfit()
        return replace(self, columns=self._chosen(choose, np.arange(self.shape[1])))

    def entry(self, index: int) -> "Rows":
        """An expert of a stack, or a matrix of any tensor with three axes."""
        if len(self.shape) < 2 or index >= self.shape[0]:
            raise self.misfit()
        parts, factors = tuple(entry_of(each, index) for each in self.parts), self.factors
        if factors is not None and self.is_stack:
            factors = factors[:, index : index + 1]
        return Rows(parts, False, self.order, None, factors)

    def floats(self) -> Tensor:
        if self.is_stack:
            stack = torch.empty(self.shape, dtype=torch.float32, device="cpu")
            for index in range(len(stack)):
                stack[index] = self.entry(index).floats()
            return stack
        parts = [read_floats(each) for each in self.parts]
        if self.factors is not None:
            parts = [each.mul_(float(self.factors[i, 0])) for i, each in enumerate(parts)]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        values = values if self.order is None else values[torch.from_numpy(self.order)]
        return values if self.columns is None else values[:, torch.from_numpy(self.columns)]


class Computed(View):
    def __init__(self, function: Callable[..., Tensor], *inputs: View) -> None:
        self._function, self._inputs = function, inputs
        self.parts = tuple(part for each in inputs for part in each.parts)
        try:
            empty = (torch.empty(each.shape, device="meta") for each in inputs)
            self.shape = tuple(function(*empty).shape)
        except (IndexError, RuntimeError, ValueError):
            raise self.misfit() from None

    def floats(self) -> Tensor:
        values = self._function(*(each.floats() for each in self._inputs))
        if not values.isfinite().all():
            raise damaged(self.parts[0].path, f"{self.label} holds impossible values")
        return values


class Given(View):
    """Values that the file has as a key, or implies."""

    parts = ()

    def __init__(self, values: Any, shape: Shape) -> None:
        self._values = torch.tensor(values, device="cpu")
        self.shape = tuple(self._values.shape) or shape

    def reordered(self, choose: Callable[[Array], Array]) -> "Given":
        """Only for the zeros of a missing bias."""
        return self

    def floats(self) -> Tensor:
        return self._values.expand(self.shape).clone()
