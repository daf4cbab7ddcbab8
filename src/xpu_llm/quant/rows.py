"""Work on some rows of a packed weight, which leaves the others packed.

A chunked loss slices the head this way, and a backward pass goes through a weight in runs of rows.
"""

from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..encoded_tensor import EncodedTensor
from ..half_precision import is_emulated
from .matrix import PackedMatrix

aten = torch.ops.aten
# A backward pass holds this many weights as floats at a time.
_RUN_ELEMENTS = 1 << 22


def _around(matrix: PackedMatrix, rows: range) -> tuple[PackedMatrix, slice]:
    """The whole tiles that hold `rows`, and where in them they are."""
    format, group = matrix.format, matrix.format.group_rows
    first = rows.start // group
    tiles = matrix.segment().data[first : -(-rows.stop // group)]
    facts = format, rows.stop - first * group, matrix.columns, matrix.backend
    if not matrix.extras:
        return PackedMatrix(tiles, *facts), slice(rows.start % group, None)
    part = PackedMatrix.empty(*facts, tiles.device, matrix.extras)
    for name in matrix.extras:
        part.extra(name).copy_(matrix.extra(name))
    part.segment().data.copy_(tiles)
    return part, slice(rows.start % group, None)


def _decoded(matrix: PackedMatrix, rows: range, dtype: torch.dtype) -> Tensor:
    if len(rows) == matrix.rows:
        return matrix.decode(dtype)
    part, kept = _around(matrix, rows)
    return part.decode(dtype)[kept]


def has_memory(matrix: PackedMatrix) -> bool:
    """A compiler's stand-in for a matrix has none."""
    return type(matrix.data) is Tensor and not matrix.data.is_meta


def input_gradient(gradient: Tensor, matrix: PackedMatrix) -> Tensor:
    """`gradient @ matrix`, which the kernels lack: they sum along a weight's rows."""
    dtype = torch.float32 if is_emulated(gradient.dtype, gradient.device) else gradient.dtype
    step = max(_RUN_ELEMENTS // matrix.columns, 1)
    total = torch.zeros(len(gradient), matrix.columns, dtype=torch.float32, device=gradient.device)
    for start in range(0, matrix.rows, step):
        rows = range(start, min(start + step, matrix.rows))
        total += gradient[:, start : rows.stop].to(dtype) @ _decoded(matrix, rows, dtype)
    return total.to(gradient.dtype)


class WeightRows(EncodedTensor):
    """`weight[start:stop]`, or its transpose. It is a view, so writes reach the weight."""

    weight: Any
    rows: range
    transposed: bool

    def __new__(cls, weight: Any, rows: range, transposed: bool) -> "WeightRows":
        order = -1 if transposed else 1
        columns = weight.matrix.columns
        shape, strides = (len(rows), columns)[::order], (columns, 1)[::order]
        self = internals.make_wrapper(cls, shape, strides, weight.dtype, weight.device)
        self.weight, self.rows, self.transposed = weight, rows, transposed
        return self

    def dequantize(self) -> Tensor:
        values = _decoded(self.weight.matrix, self.rows, self.dtype)
        return values.T if self.transposed else values

    def assign(self, values: Tensor) -> None:
        whole = self.weight.dequantize()
        stored = whole.T if self.weight.transposed else whole
        stored[self.rows.start : self.rows.stop] = values.T if self.transposed else values
        self.weight.assign(whole)

    def report_float_product(self) -> None:
        self.weight.report_float_product()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().clone().__reduce_ex__(protocol)


def sliced(weight: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """Of a `PackedWeight`."""
    if dim % 2 != weight.transposed or step != 1 or not has_memory(weight.matrix):
        return NotImplemented
    rows = range(weight.matrix.rows)[start:end]
    return WeightRows(weight, rows, weight.transposed) if rows else NotImplemented


class _HalfCopy(EncodedTensor):
    """Ordinary floats, whose products still come to `EncodedTensor`, and so run in float32."""

    floats: Tensor

    def __new__(cls, floats: Tensor) -> "_HalfCopy":
        facts = floats.shape, floats.stride(), floats.dtype, floats.device
        self = internals.make_wrapper(cls, *facts)
        self.floats = floats
        return self

    def dequantize(self) -> Tensor:
        return self.floats

    def assign(self, values: Tensor) -> None:
        self.floats.copy_(values)


def _cast(rows: WeightRows, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """A chunked loss casts each slice to autocast's dtype itself, and again for backward."""
    is_training = internals.is_in_autocast_block() or internals.is_in_backward()
    if is_training and device in (None, rows.device) and is_emulated(dtype, rows.device):
        return _HalfCopy(rows.dequantize().to(dtype))
    return NotImplemented


def _linear(x: Tensor, rows: Tensor, bias: Tensor | None = None) -> Any:
    if isinstance(x, EncodedTensor) or not isinstance(rows, WeightRows) or rows.transposed:
        return NotImplemented
    part, kept = _around(rows.weight.matrix, rows.rows)
    y = part.multiply(x)[..., kept]
    return (y if bias is None else y + bias).to(x.dtype).contiguous()


def _transpose(rows: WeightRows) -> WeightRows:
    return WeightRows(rows.weight, rows.rows, not rows.transposed)


def _matmul(x: Tensor, rows: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Any:
    y = _linear(x, _transpose(rows), bias) if isinstance(rows, WeightRows) else NotImplemented
    return y if out is None or y is NotImplemented else out.resize_(y.shape).copy_(y)


def _addmm(bias: Tensor, x: Tensor, rows: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    return _matmul(x, rows, bias) if beta == alpha == 1 else NotImplemented


def _alias(rows: WeightRows) -> WeightRows:
    return WeightRows(rows.weight, rows.rows, rows.transposed)


WeightRows.handlers = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.t.default: _transpose,
    aten.numpy_T.default: _transpose,
    aten.permute.default: lambda rows, dims: (_transpose if dims[0] % 2 else _alias)(rows),
    aten.transpose.int: lambda rows, a, b: (_transpose if (a - b) % 2 else _alias)(rows),
    internals.TO_COPY: _cast,
    aten.linear.default: _linear,
    aten.mm.default: _matmul,
    aten.mm.out: _matmul,
    aten.matmul.default: _matmul,
    aten.addmm.default: _addmm,
}
