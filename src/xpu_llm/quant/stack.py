"""The weight matrices of a layer's experts, packed into one tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.boundary import TILE_ALIGNMENT
from ..backends.ops import Segment
from . import encoding, huge_pages, traced
from .formats import Format
from .matrix import PackedMatrix, aligned, data_shapes
from .packed_data import PackedData, Shapes
from .tiles import TileFormat


class ExpertStack(PackedData["ExpertStack"]):
    """`data[e]` is expert `e`, laid out as a `PackedMatrix`, so a kernel finds it by a stride."""

    def __init__(
        self, data: Tensor, format: Format, count: int, rows: int, columns: int, backend: str
    ) -> None:
        self.format = format
        self.count = count
        self.rows = rows
        self.columns = columns
        self.backend = backend
        self._hold(data)

    def _hold(self, data: Tensor) -> None:
        super()._hold(aligned(data))
        self._experts: dict[int, PackedMatrix] = {}

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.count, self.rows, self.columns

    def _shapes(self, format: Format) -> Shapes:
        return _stack_shapes(format, *self.sizes)

    def _kind(self) -> type["ExpertStack"]:
        return ExpertStack

    @classmethod
    def empty(
        cls,
        format: Format,
        count: int,
        rows: int,
        columns: int,
        backend: str,
        device: torch.device,
        extras: Sequence[str] = (),
    ) -> "ExpertStack":
        """To be filled through `expert()`."""
        shape = _stack_shapes(format, count, rows, columns).get(tuple(extras))
        if shape is None:
            raise ValueError(f"{format.name} experts cannot have the extras {list(extras)}.")
        with torch.inference_mode(False):
            data = huge_pages.empty(shape, format.stored_dtype, device)
            if extras:
                # The padding is saved and hashed too.
                data[:, -TILE_ALIGNMENT:] = 0
        return cls(data, format, count, rows, columns, backend)

    def expert(self, index: int) -> PackedMatrix:
        """A view, which is kept because it keeps its plans."""
        if not 0 <= index < self.count:
            raise IndexError(f"There is no expert {index} among these {self.count}.")
        if index not in self._experts:
            shape = data_shapes(self.format, self.rows, self.columns)[self.extras]
            with torch.inference_mode(False):
                data = self.data[index].view(-1)[: math.prod(shape)].view(shape)
            self._experts[index] = _Expert(data, self.format, self.rows, self.columns, self.backend)
        return self._experts[index]

    def segment(self) -> Segment:
        """Views of all the experts, as `ops.ExpertLinear` takes them."""

        def stacked(part: Tensor) -> Tensor:
            stride = self.data.stride(0) * self.data.itemsize // part.itemsize
            return part.as_strided((self.count, *part.shape), (stride, *part.stride()))

        first = self.expert(0).segment()
        scales = None if first.column_scale is None else stacked(first.column_scale)
        return replace(first, data=stacked(first.data), column_scale=scales)

    def decode(self, dtype: torch.dtype) -> Tensor:
        out = torch.empty(self.count, self.rows, self.columns, dtype=dtype, device=self.data.device)
        for index in range(self.count):
            out[index] = traced.decode(self.expert(index), dtype)
        return out


class _Expert(PackedMatrix):
    def take(self, other: PackedMatrix) -> None:
        # Other extras would need new memory, which the stack would not see.
        if other.extras != self.extras:
            other = encoding.encode_like(self, other.decode(torch.float32))
        self.data.copy_(other.data)


def encode_stack(
    name: str,
    weights: Tensor,
    format: Format,
    backend: str,
    *,
    scales_columns: bool = False,
    input_squares: Tensor | None = None,
    dtype: torch.dtype | None = None,
    consumed: Callable[[Tensor], None] | None = None,
) -> ExpertStack:
    """`encoding.encode` for [expert, output, input] weights. Each has its own column scales."""
    count, rows, columns = weights.shape
    extras = encoding.extras_for(rows, scales_columns)
    stack = ExpertStack.empty(format, count, rows, columns, backend, weights.device, extras)
    for index, weight in enumerate(() if weights.is_meta else weights):
        encoding.fill(
            stack.expert(index), f"Expert {index} of {name}", weight, input_squares, dtype
        )
        if consumed is not None:
            consumed(weight if weight.is_contiguous() else weight.T)
    return stack


def _stack_shapes(format: Format, count: int, rows: int, columns: int) -> Shapes:
    shapes = data_shapes(format, rows, columns)
    if not isinstance(format, TileFormat):
        # Flat, or a state dict's floats could pass for the data of square, transposed experts.
        return {(): (count, rows * columns)}
    # Tiles are a multiple of the alignment by themselves, and column scales are padded to one.
    (size,) = shapes["column_scale",]
    return {(): (count, *shapes[()]), ("column_scale",): (count, size + -size % TILE_ALIGNMENT)}
