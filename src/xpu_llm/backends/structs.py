"""The structs that native code reads: those of csrc/ops.h, and one for each op's schema."""

import ctypes
import dataclasses
import types
import typing
import zlib
from ctypes import c_float, c_int32, c_int64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import operands, ops

MAX_BUFFERS = 64

# Each in the order of its C++ enum.
DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.int8),
)
FORMATS = (
    *("fp32", "fp16", "bf16", "sym_int4", "sym_int8", "asym_int4", "zp_int4", "nf4", "fp4"),
    *("iq4_nl", "q4_k", "sym_int5", "asym_int5", "q5_k", "q6_k", "fp8_e4m3", "fp8_e5m2"),
    *("zp_int4_g64", "zp_int4_g128", "mxfp4", "nvfp4", "q2_k", "q3_k", "iq4_xs"),
    *("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
    *("rot_tcq2", "rot_tcq3", "rot_int4", "rot_int5", "rot_int6", "nf4_g64"),
)
_ENUMS = {
    kind: name for name, kind in vars(ops).items() if typing.get_origin(kind) is typing.Literal
}


def _struct(name: str, base: type = ctypes.Structure, /, **fields: Any) -> Any:
    return type(name, (base,), {"_fields_": list(fields.items())})


Vector = _struct("Vector", data=c_void_p, dtype=c_int32)
Segment = _struct(
    "Segment",
    data=c_void_p,
    column_scale=c_void_p,
    permutation=c_void_p,
    bias=Vector,
    format=c_int32,
    rows=c_int32,
    transposed=c_int32,
)
Stack = _struct(
    "Stack",
    first=Segment,
    data_stride=c_int64,
    column_scale_stride=c_int64,
    count=c_int32,
    columns=c_int32,
)
Buffer = _struct("Buffer", index=c_int32, width=c_int32)

Strides = _struct("Strides", page=c_int64, head=c_int64, slot=c_int64)
Pages = _struct("Pages", data=c_void_p, scales=c_void_p, strides=Strides, scale_strides=Strides)
Recurrent = _struct(
    "Recurrent",
    inputs=c_void_p,
    matrices=c_void_p,
    history=c_void_p,
    dtype=c_int32,
    input_count=c_int32,
    history_length=c_int32,
    slots=c_int32,
)
KvLayer = _struct(
    "KvLayer",
    keys=Pages,
    values=Pages,
    key_centers=c_void_p,
    key_spreads=c_void_p,
    recurrent=Recurrent,
    dtype=c_int32,
    page_count=c_int32,
    page_size=c_int32,
    first=c_int32,
)
Step = _struct(
    "Step",
    buffers=c_void_p * MAX_BUFFERS,
    layers=c_void_p,
    ids=c_void_p,
    positions=c_void_p,
    starts=c_void_p,
    lengths=c_void_p,
    block_table=c_void_p,
    slots=c_void_p,
    mask=c_void_p,
    key_positions=c_void_p,
    bad_id=c_void_p,
    workspace=c_void_p,
    workspace_floats=c_int64,
    mask_sequence_stride=c_int64,
    mask_query_stride=c_int64,
    table_width=c_int32,
    position_axes=c_int32,
    tokens=c_int32,
    sequences=c_int32,
    max_queries=c_int32,
    max_length=c_int32,
)

# How each annotation crosses: its ctypes type, and its declaration in C++.
_KINDS: dict[Any, tuple[Any, str]] = {
    bool: (c_int32, "int32_t {}"),
    int: (c_int32, "int32_t {}"),
    float: (c_float, "float {}"),
    Tensor: (Vector, "Vector {}"),
    operands.Indices: (c_void_p, "const int32_t* {}"),
    operands.Buffer: (Buffer, "Buffer {}"),
    operands.Segment: (Segment, "Segment {}"),
    operands.Table: (Segment, "Segment {}"),
    operands.Stack: (Stack, "Stack {}"),
    tuple[operands.Segment, ...]: (Segment * ops.MAX_SEGMENTS, "Segment {}[kMaxSegments]"),
}


class Field(NamedTuple):
    name: str
    kind: Any
    """Its annotation, without `None`."""
    ctype: Any
    declaration: str


def _field(name: str, kind: Any) -> Field:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        (kind,) = set(typing.get_args(kind)) - {type(None)}
    if kind in _ENUMS:
        return Field(name, kind, c_int32, f"{_ENUMS[kind]} {name}")
    if kind in _KINDS:
        return Field(name, kind, _KINDS[kind][0], _KINDS[kind][1].format(name))
    return Field(name, kind, struct_of(kind), f"{kind.__name__} {name}")


@cache
def fields_of(record: Any) -> list[Field]:
    kinds = {f.name: f.type for f in dataclasses.fields(record) if f.metadata.get("native", True)}
    for name, member in vars(record).items():
        if isinstance(member, operands.derived):
            kinds[name] = member.fget.__annotations__["return"]
    return [_field(name, kind) for name, kind in kinds.items()]


@cache
def struct_of(record: Any) -> Any:
    name = record.__name__ + "Op" * issubclass(record, ops.Op)
    return _struct(name, **{field.name: field.ctype for field in fields_of(record)})


def _declarations() -> typing.Iterator[str]:
    for kind, name in _ENUMS.items():
        yield f"enum class {name} : int32_t {{ {', '.join(typing.get_args(kind))} }};"
    records: list[Any] = [each for each in ops.Record.__subclasses__() if each is not ops.Op]
    settings = "".join(f"  float {name};\n" for name in ops.SAMPLING_SETTINGS)
    yield f"struct SamplingSettings {{\n{settings}}};"
    for record in [*records, *ops.NATIVE_OPS]:
        fields = "".join(f"  {field.declaration};\n" for field in fields_of(record))
        yield f"struct {struct_of(record).__name__} {{\n{fields}}};"
    rows = (f"  ROW({op.__name__}, {struct_of(op).__name__})" for op in ops.NATIVE_OPS)
    yield " \\\n".join(["#define XPU_LLM_OPS(ROW)", *rows])


DECLARATIONS = "\n\n".join(_declarations())
"""What scripts/write_op_structs.py puts in csrc/op_structs.h."""
SCHEMA_HASH = zlib.crc32(DECLARATIONS.encode()) >> 1

AnyOp = _struct("AnyOp", ctypes.Union, **{op.__name__: struct_of(op) for op in ops.NATIVE_OPS})
Op = _struct("Op", kind=c_int32, body=AnyOp)
OP_SIZE = ctypes.sizeof(Op)
LAYOUT_SIGNATURE = SCHEMA_HASH << 32 | ctypes.sizeof(Step) << 16 | ctypes.sizeof(KvLayer)


def ops_in(mask: int) -> frozenset[type]:
    """From a bit for each kind, as a native backend reports those that it has kernels for."""
    return frozenset(op for bit, op in enumerate(ops.NATIVE_OPS) if mask >> bit & 1)
