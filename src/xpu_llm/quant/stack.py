"""The weight matrices of a layer's experts, packed into one tensor."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.boundary import TILE_ALIGNMENT
from ..backends.ops import Segment
from . import traced
from .formats import Format
from .matrix import PackedMatrix, aligned, data_shapes
from .packed_data import PackedData, Shapes, allocate
from .tiles import TileFormat


class ExpertStack(PackedData):
    """`data[e]` is expert `e`, laid out as a `PackedMatrix`, so a kernel finds it by a stride."""

    def _hold(self, data: Tensor) -> None:
        super()._hold(aligned(data))
        self.count = len(data)
        self._experts: dict[int, PackedMatrix] = {}

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.count, self.rows, self.columns

    def _shapes(self, format: Format) -> Shapes:
        return _stack_shapes(format, *self.sizes)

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
        data = allocate(format, _stack_shapes(format, count, rows, columns), extras, device)
        if extras:
            # The padding is saved and hashed too.
            data[:, -TILE_ALIGNMENT:] = 0
        return cls(data, format, rows, columns, backend)

    def expert(self, index: int) -> PackedMatrix:
        """A view, which is kept because it keeps its plans."""
        if not 0 <= index < self.count:
            raise IndexError(f"There is no expert {index} among these {self.count}.")
        if index not in self._experts:
            shape = data_shapes(self.format, self.rows, self.columns)[self.extras]
            with torch.inference_mode(False):
                data = self.data[index].view(-1)[: math.prod(shape)].view(shape)
            expert = PackedMatrix(data, *self.facts)
            expert.is_expert = True
            self._experts[index] = expert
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


def _stack_shapes(format: Format, count: int, rows: int, columns: int) -> Shapes:
    shapes = data_shapes(format, rows, columns)
    if not isinstance(format, TileFormat):
        # Flat, or a state dict's floats could pass for the data of square, transposed experts.
        return {(): (count, rows * columns)}
    # Tiles are a multiple of the alignment by themselves, and column scales are padded to one.
    (size,) = shapes["column_scale",]
    return {(): (count, *shapes[()]), ("column_scale",): (count, size + -size % TILE_ALIGNMENT)}
