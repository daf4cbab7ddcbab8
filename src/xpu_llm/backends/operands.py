"""What ops are made of: buffers, weights, and the base of every schema."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Protocol

import torch
from torch import Tensor


class WeightFormat(Protocol):
    """How a weight matrix is stored. The first stored dimension runs over groups of rows."""

    @property
    def name(self) -> str: ...
    @property
    def stored_dtype(self) -> torch.dtype: ...
    @property
    def group_rows(self) -> int: ...
    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]: ...
    def encode(self, weight: Tensor) -> Tensor: ...
    def decode(self, data: Tensor, columns: int) -> Tensor:
        """Whole groups of rows, as float32."""

    def decode_rows(self, data: Tensor, rows: Tensor, columns: int) -> Tensor:
        """The rows at the given indices, as float32."""


@dataclass(frozen=True)
class Buffer:
    name: str
    width: int


@dataclass(frozen=True, eq=False)
class Segment:
    """Rows of a linear layer that are stored together.

    Stored column `i` multiplies `x[permutation[i]] * column_scale[i]`. Floats may be stored
    column by column, with `data` a transposed view.
    """

    data: Tensor
    format: WeightFormat
    rows: int
    columns: int
    bias: Tensor | None = None
    column_scale: Tensor | None = None
    permutation: Tensor | None = None

    def expert(self, index: int) -> "Segment":
        """One of a stack, whose tensors all have the expert as their first dimension."""
        tensors = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        picked: dict[str, Any] = {name: each[index] for name, each in tensors.items()}
        return replace(self, **picked)


Table = Annotated[Segment, "table"]
"""Whose rows are read whole."""
Stack = Annotated[Segment, "stack"]
"""Whose tensors all have the expert as their first dimension."""
Indices = Annotated[Tensor, "indices"]
"""Int32."""
Rules = Iterator[tuple[Any, str]]


class derived(property):
    """A value that the kernels get beside the fields."""


class Record:
    """A dataclass that native code sees as a struct of the same name. `None` crosses as zeros."""

    def rules(self) -> Rules:
        """Each condition that the kernels rely on, and the problem if it does not hold."""
        return iter(())


class Op(Record):
    may_work_in_place = False
    """Whether its `output` can also be one of its other buffers."""

    def sizes(self) -> dict[str, Any]:
        """What each field that holds tensors must measure, and any buffer's width that is fixed.

        That is a tensor's length or shape, the length of a record's tensors, the columns of
        segments, and for indices their number and their limit.
        """
        return {}
