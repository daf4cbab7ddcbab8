"""A weight matrix in one of the formats, and what the kernels can do with it."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import Plan, get_backend, ops
from ..backends.boundary import TILE_ALIGNMENT
from ..backends.step import Batch, Step
from ..backends.torch_backend import slabs
from .formats import Format
from .packed_data import PackedData, Shapes, allocate
from .tiles import TileFormat

# Encoding this many weights at a time keeps the temporaries in the processor's cache.
_SLAB_ELEMENTS = 1 << 18
# A GPU would spend that time on launches.
_DEVICE_SLAB_ELEMENTS = 1 << 23

# What may follow the tiles: four bytes for each column. A permutation comes with column scales.
_EXTRAS = {"column_scale": torch.float32, "permutation": torch.int32}
_LAYOUTS = [tuple(_EXTRAS)[:count] for count in range(len(_EXTRAS) + 1)]


# By the address of their data.
_living: "weakref.WeakValueDictionary[int, PackedMatrix]" = weakref.WeakValueDictionary()


class PackedMatrix(PackedData):
    """`data` has the format's stored shape, or is flat if `extras` follow the tiles."""

    def _hold(self, data: Tensor) -> None:
        super()._hold(data)
        self._plans: dict[str, Plan] = {}
        if type(data) is Tensor:
            _living.setdefault(data.data_ptr(), self)

    @classmethod
    def holding(cls, data: Tensor, *facts: Any) -> "PackedMatrix":
        """The matrix that a compiled graph got `data` from, with its plans, or else a new one."""
        m = _living.get(data.data_ptr())
        if m is not None and m.data.is_set_to(data) and m.facts == facts:
            return m
        return cls(data, *facts)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.rows, self.columns

    def _shapes(self, format: Format) -> Shapes:
        return data_shapes(format, self.rows, self.columns)

    @classmethod
    def empty(
        cls,
        format: Format,
        rows: int,
        columns: int,
        backend: str,
        device: torch.device,
        extras: Sequence[str] = (),
    ) -> "PackedMatrix":
        """To be filled through `slabs()` and `extra()`."""
        data = allocate(format, data_shapes(format, rows, columns), extras, device)
        return cls(data, format, rows, columns, backend)

    def extra(self, name: str) -> Tensor:
        """A view of one of `extras`, which mean what `ops.Segment` says."""
        size, later = 4 * self.columns, len(self.extras) - self.extras.index(name)
        return self.data[-later * size :][:size].view(_EXTRAS[name])

    def align(self) -> None:
        self.data = aligned(self.data)

    def segment(self) -> ops.Segment:
        self.align()
        tiles, shape = self.data, self.format.stored_shape(self.rows, self.columns)
        if self.extras:
            tiles = tiles[: math.prod(shape)].view(shape)
        extras = {name: self.extra(name) for name in self.extras}
        return ops.Segment(tiles, self.format, self.rows, self.columns, **extras)

    def slabs(self, elements: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Bounded runs of rows, each with a view of the data that `format` lays them out in."""
        first, on_host = 0, self.data.device.type == "cpu"
        elements = elements or (_SLAB_ELEMENTS if on_host else _DEVICE_SLAB_ELEMENTS)
        for slab in slabs(self.segment(), elements):
            yield slice(first, first + slab.rows), slab.data
            first += slab.rows

    def decode(self, dtype: torch.dtype) -> Tensor:
        out = torch.empty(self.rows, self.columns, dtype=dtype, device=self.data.device)
        segment = self.segment()
        order = None if segment.permutation is None else segment.permutation.argsort()
        for rows, slab in self.slabs():
            values = self.format.decode(slab, self.columns)[: rows.stop - rows.start]
            if segment.column_scale is not None:
                values = values * segment.column_scale
            out[rows] = values if order is None else values[:, order]
        return out

    def _plan(self, kind: str, make_op: Callable[[], ops.Op]) -> Plan:
        if kind not in self._plans:
            self._plans[kind] = get_backend(self.backend, self.data.device).plan([make_op()])
        return self._plans[kind]

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ matrix.T`, in float32."""
        if x.ndim == 0 or x.shape[-1] != self.columns or x.device != self.data.device:
            raise RuntimeError(
                f"An input of shape {list(x.shape)} on {x.device} cannot be multiplied with a "
                f"{self.rows}x{self.columns} weight on {self.data.device}."
            )
        if x.numel() == 0:
            return x.new_empty(*x.shape[:-1], self.rows, dtype=torch.float32)
        source, result = ops.Buffer("x", self.columns), ops.Buffer("y", self.rows)
        plan = self._plan("multiply", lambda: ops.Linear((self.segment(),), source, result))
        rows = x.reshape(-1, self.columns).float().contiguous()
        buffers = plan.allocate(len(rows), {source: rows})
        plan.run(Step(Batch.dense(1, len(rows), len(rows)), buffers, dtype=x.dtype))
        return buffers[result].view(*x.shape[:-1], self.rows)

    def lookup(self, ids: Tensor) -> Tensor:
        """The rows at `ids`, in float32."""
        if ids.dtype not in (torch.int32, torch.int64):
            raise RuntimeError(f"Token ids must be int64 or int32, not {ids.dtype}.")
        result = ops.Buffer("rows", self.columns)
        plan = self._plan("lookup", lambda: ops.Embed(self.segment(), result))
        count = ids.numel()
        buffers = plan.allocate(count, {})
        plan.run(Step(Batch.dense(1, count, count), buffers, ids=ids.long().contiguous().view(-1)))
        return buffers[result].view(*ids.shape, self.columns)


def aligned(data: Tensor) -> Tensor:
    """Data that is mapped from a file may start anywhere, which the kernels cannot take."""
    if (type(data) is Tensor and data.data_ptr() % TILE_ALIGNMENT) or not data.is_contiguous():
        with torch.inference_mode(False):
            return data.clone(memory_format=torch.contiguous_format)
    return data


def data_shapes(format: Format, rows: int, columns: int) -> Shapes:
    plain = format.stored_shape(rows, columns)
    layouts = _LAYOUTS if isinstance(format, TileFormat) else _LAYOUTS[:1]
    return {
        extras: (math.prod(plain) + 4 * columns * len(extras),) if extras else plain
        for extras in layouts
    }
