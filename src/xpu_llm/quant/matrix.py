"""A weight matrix in one of the formats, and what the kernels can do with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import Plan, get_backend, ops
from ..backends.boundary import TILE_ALIGNMENT
from ..backends.step import Batch, Step
from ..backends.torch_backend import slabs
from . import huge_pages
from .formats import Format

# Encoding this many weights at a time keeps the temporaries in the processor's cache.
_SLAB_ELEMENTS = 1 << 18
# A GPU would spend that time on launches.
_DEVICE_SLAB_ELEMENTS = 1 << 23


class PackedMatrix:
    def __init__(self, data: Tensor, format: Format, rows: int, columns: int, backend: str) -> None:
        self.data = data
        self.format = format
        self.rows = rows
        self.columns = columns
        self.backend = backend
        self._plans: dict[str, Plan] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold addresses, which a copy must not inherit.
        return PackedMatrix, (self.data, self.format, self.rows, self.columns, self.backend)

    @classmethod
    def encode(
        cls,
        name: str,
        weight: Tensor,
        format: Format,
        backend: str,
        dtype: torch.dtype | None = None,
        consumed: Callable[[Tensor], None] | None = None,
    ) -> "PackedMatrix":
        """Pack `weight`, rounded to `dtype` first. `consumed` gets each slab after its last use."""
        rows, columns = weight.shape
        with torch.inference_mode(False), torch.no_grad():
            shape = format.stored_shape(rows, columns)
            data = huge_pages.empty(shape, format.stored_dtype, weight.device)
            matrix = cls(data, format, rows, columns, backend)
            if weight.is_meta:
                return matrix
            first, largest = 0, torch.zeros((), device=weight.device)
            for slab in slabs(matrix.segment(), _slab_elements(weight)):
                source = weight[first : first + slab.rows]
                values = source.to(dtype or source.dtype).float()
                largest = torch.maximum(largest, values.abs().amax())
                slab.data.copy_(format.encode(values))
                first += slab.rows
                if consumed is not None:
                    consumed(source)
        _check_range(name, float(largest), format)
        return matrix

    def with_data(self, data: Tensor) -> "PackedMatrix":
        """The same matrix over other packed data."""
        expected = self.format.stored_shape(self.rows, self.columns)
        if data.shape != expected or data.dtype != self.format.stored_dtype:
            raise ValueError(
                f"A {self.rows}x{self.columns} {self.format.name} weight is stored as "
                f"{self.format.stored_dtype} {list(expected)}, not {data.dtype} {list(data.shape)}."
            )
        return PackedMatrix(data, self.format, self.rows, self.columns, self.backend)

    def align(self) -> None:
        """Data that is mapped from a file may start anywhere, which the kernels cannot take."""
        data = self.data
        if (type(data) is Tensor and data.data_ptr() % TILE_ALIGNMENT) or not data.is_contiguous():
            with torch.inference_mode(False):
                self.data = data.clone(memory_format=torch.contiguous_format)

    def segment(self, bias: Tensor | None = None) -> ops.Segment:
        self.align()
        return ops.Segment(self.data, self.format, self.rows, self.columns, bias)

    def decode(self, dtype: torch.dtype) -> Tensor:
        out = torch.empty(self.rows, self.columns, dtype=dtype, device=self.data.device)
        first = 0
        for slab in slabs(self.segment(), _slab_elements(self.data)):
            out[first : first + slab.rows] = slab.format.decode(slab.data, self.columns)[
                : slab.rows
            ]
            first += slab.rows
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


def _slab_elements(tensor: Tensor) -> int:
    return _SLAB_ELEMENTS if tensor.device.type == "cpu" else _DEVICE_SLAB_ELEMENTS


def _check_range(name: str, largest: float, format: Format) -> None:
    if largest != largest or largest == float("inf"):
        raise ValueError(
            f"{name} holds NaN or infinity, so it cannot be converted. The weights are damaged, "
            "or overflowed their dtype: load them again."
        )
    if largest > format.largest:
        raise ValueError(
            f"{name} holds {largest:g}, more than {format.name} can store. List its module in "
            "modules_to_not_convert."
        )
