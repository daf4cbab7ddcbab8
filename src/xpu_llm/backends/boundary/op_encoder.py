"""Encodes the ops of a plan, once, by their schemas."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch

from .. import ops, structs
from . import checks
from .checks import FLOAT_DTYPES, INT32_MAX, TILE_ALIGNMENT, Addresses, Checker, require


def _check_rules(record: ops.Record) -> None:
    for holds, problem in record.rules():
        require(holds, problem)


class OpEncoder(Checker):
    def __init__(self, plan_ops: Sequence[ops.Op], device: torch.device) -> None:
        super().__init__(device)
        self._buffers: dict[ops.Buffer, int] = {}
        self.addresses = Addresses(plan_ops)
        self.ops = (structs.Op * len(plan_ops))(*map(self._op, plan_ops))
        require(len(self._buffers) <= structs.MAX_BUFFERS, "the plan has too many buffers")

    def op_address(self, index: int) -> int:
        return ctypes.addressof(self.ops) + index * structs.OP_SIZE

    def _buffer(self, buffer: ops.Buffer, width: int | None) -> Any:
        require(0 < buffer.width <= INT32_MAX, f"buffer {buffer.name} has no usable width")
        require(width in (None, buffer.width), f"{buffer} should be {width} wide")
        return structs.Buffer(self._buffers.setdefault(buffer, len(self._buffers)), buffer.width)

    def _segment(self, segment: ops.Segment, columns: int) -> Any:
        format, rows = segment.format, segment.rows
        require(format.name in structs.FORMATS, f"there is no kernel for {format.name}")
        require(segment.columns == columns, f"a weight's {segment.columns} columns meet {columns}")
        require(0 < rows <= INT32_MAX, "a weight has no usable number of rows")
        shape = format.stored_shape(rows, columns)
        stored = segment.data
        transposed = format.group_rows == 1 and stored.ndim == 2 and not stored.is_contiguous()
        if transposed:
            stored, shape = stored.T, shape[::-1]
        data = self._dense("a weight", stored, [format.stored_dtype], *shape)
        if format.group_rows > 1:
            require((data or 0) % TILE_ALIGNMENT == 0, "a packed weight is misaligned")
        return structs.Segment(
            data,
            self._dense("a column scale", segment.column_scale, [torch.float32], columns),
            self._indices("a permutation", segment.permutation, columns, columns),
            self._vector("a bias", segment.bias, rows),
            structs.FORMATS.index(format.name),
            rows,
            transposed,
        )

    def table(self, segment: ops.Segment, columns: int) -> Any:
        require(segment.data.is_contiguous(), "a table is not contiguous")
        return self._segment(segment, columns)

    def _stack(self, stack: ops.Segment, columns: int) -> Any:
        data, scales, count = stack.data, stack.column_scale, len(stack.data)
        require(0 < count * stack.rows <= INT32_MAX, "a stack has no usable number of experts")
        require(stack.permutation is None, "experts have a permutation")
        require(scales is None or len(scales) == count, "experts and their scales differ in number")
        stride = data.stride(0) * data.itemsize
        is_aligned = stack.format.group_rows == 1 or stride % TILE_ALIGNMENT == 0
        require(is_aligned, "experts are misaligned")
        first = self._segment(stack.expert(0), columns)
        first.data = checks.address_of(data)
        first.column_scale = None if scales is None else checks.address_of(scales)
        first.bias.data = self._dense("biases", stack.bias, FLOAT_DTYPES, count, stack.rows)
        return structs.Stack(
            first, stride, 0 if scales is None else scales.stride(0), count, columns
        )

    def _value(self, field: structs.Field, value: Any, size: Any) -> Any:
        kind = field.kind
        if kind in (bool, float):
            return value
        if kind is int:
            require(value >= 0, f"{field.name} is negative")
            return min(value, INT32_MAX)
        if isinstance(value, str):
            return get_args(kind).index(value)
        if kind is ops.Buffer:
            return self._buffer(value, size)
        if isinstance(value, ops.Record):
            _check_rules(value)
            return self._record(value, lambda name: size)
        require(size is not None, f"the schema gives no size for {field.name}")
        if kind is torch.Tensor:
            return self._vector(field.name, value, *size if isinstance(size, tuple) else (size,))
        if kind == ops.Indices:
            return self._indices(field.name, value, *size)
        if isinstance(value, tuple):
            return field.ctype(*(self._segment(each, size) for each in value))
        encode = {ops.Table: self.table, ops.Stack: self._stack}.get(kind, self._segment)
        return encode(value, size)

    def _record(self, record: ops.Record, size_of: Callable[[str], Any]) -> Any:
        schema: Any = type(record)
        encoded = structs.struct_of(schema)()
        for field in structs.fields_of(schema):
            if (value := getattr(record, field.name)) is not None:
                setattr(encoded, field.name, self._value(field, value, size_of(field.name)))
        return encoded

    def _op(self, op: ops.Op) -> Any:
        name, buffers = type(op).__name__, ops.buffers_of(op)
        is_in_place = hasattr(op, "output") and buffers.count(op.output) > 1
        require(op.may_work_in_place or not is_in_place, f"{name} overwrites its input")
        _check_rules(op)
        body = structs.AnyOp(**{name: self._record(op, op.sizes().get)})
        return structs.Op(ops.NATIVE_OPS.index(type(op)), body)
