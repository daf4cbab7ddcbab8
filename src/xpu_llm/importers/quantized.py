"""A stored matrix in a form that is the same for every method, and matrices made of several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..quant.formats import FORMATS
from .stored import Layer

S = TypeVar("S")
INTEGERS = "integers"


def indices(*bounds: int) -> Tensor:
    return torch.arange(*bounds, device="cpu")


@dataclass
class Quantized:
    """`scale * level`, where a code stands for its level."""

    kind: str
    """`INTEGERS`, whose level is `code - zero`, or our format that has these levels and scales."""
    bits: int
    codes: Callable[[slice], Tensor]
    """Reads some rows, as uint8 [row, column]."""
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    scales: Tensor
    """One for each block."""
    zeros: Tensor | None = None
    """uint8, one for each block. None if all are in the middle of the codes' range."""
    order: Tensor | None = None
    """The columns, in the order in which they form blocks."""
    column_scale: Tensor | None = None
    """A further float32 factor: one for each column, or for them all."""

    def __post_init__(self) -> None:
        if self.zeros is not None and (self.zeros == self.middle).all():
            self.zeros = None

    @property
    def middle(self) -> int:
        return int(2 ** (self.bits - 1))

    def levels(self, codes: Tensor) -> Tensor:
        if self.kind == INTEGERS:
            return codes.float()
        format: Any = FORMATS[self.kind]
        # The levels of these two count halves.
        return format.levels.of(codes) / (2 if self.kind in ("mxfp4", "nvfp4") else 1)

    def ordered_codes(self, rows: slice) -> Tensor:
        codes = self.codes(rows)
        return codes if self.order is None else codes.gather(1, self.order.expand_as(codes))

    def spread(self, field: Tensor, rows: slice, columns: int, group: int = 1) -> Tensor:
        """From a value for each block, to one for every `group` columns of these rows."""
        height, width = self.block
        field = field[rows] if height == 1 else field[indices(rows.start, rows.stop) // height]
        return field if width == group else field[:, indices(0, columns, group) // width]

    def values(self, rows: slice) -> Tensor:
        values = self.levels(self.ordered_codes(rows))
        columns = values.shape[1]
        if self.kind == INTEGERS:
            values -= self.middle if self.zeros is None else self.spread(self.zeros, rows, columns)
        values *= self.spread(self.scales, rows, columns).float()
        if self.order is not None:
            values = values[:, self.order.argsort()]
        return values if self.column_scale is None else values * self.column_scale


Reader = Callable[[], Quantized]


@dataclass
class Coded:
    """A layer whose types and shapes have been checked, and whose values are not read yet."""

    layer: Layer
    reader: Reader

    def read(self) -> Quantized:
        found = self.reader()
        format: Any = FORMATS.get(found.kind)
        largest: float = 2 * (found.middle if format is None else format.levels.high)
        for factor in (found.scales, found.column_scale):
            largest *= 1 if factor is None else float(factor.float().abs().max())
            if not largest < torch.finfo(torch.float32).max:
                problem = "has a scale that is not finite, or overflows"
                raise self.layer.damaged(self.layer.marker, problem)
        return found


@dataclass
class Joined(Generic[S]):
    """A matrix whose rows are those of its sources: gate and up, say, or a part of qkv."""

    sources: list[S]
    height: int
    """The rows of each source."""
    rows: Tensor | None = None
    """Which of the sources' rows it has, counted through them all. None for all in order."""

    def gather(self, some: slice, read: Callable[[int, slice], Sequence[Tensor]]) -> list[Tensor]:
        """`read` gives tensors for some rows of the source at an index."""
        wanted = indices(some.start, some.stop) if self.rows is None else self.rows[some]
        owners, parts, places = wanted // self.height, [], []
        for index in owners.unique().tolist():
            places.append((owners == index).nonzero()[:, 0])
            rows = wanted[places[-1]] % self.height
            first = int(rows.min())
            found = read(index, slice(first, int(rows.max()) + 1))
            parts.append(found if self.rows is None else [each[rows - first] for each in found])
        if len(parts) == 1:
            return list(parts[0])
        order = torch.cat(places).argsort()
        return [torch.cat(each)[order] for each in zip(*parts, strict=True)]


def values_of(matrix: Joined[Quantized | Tensor], some: slice) -> Tensor:
    def read(index: int, rows: slice) -> list[Tensor]:
        source = matrix.sources[index]
        return [source[rows].float() if isinstance(source, Tensor) else source.values(rows)]

    return matrix.gather(some, read)[0]
