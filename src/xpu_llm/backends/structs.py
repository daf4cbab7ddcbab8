"""The structs of csrc/ops.h, field for field."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_void_p
from typing import Any

import torch

MAX_SEGMENTS = 3
MAX_BUFFERS = 32

# Each in the order of its C++ enum.
DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.int8),
)
FORMATS = (
    *("fp32", "fp16", "bf16", "sym_int4", "sym_int8", "asym_int4", "zp_int4", "nf4", "fp4"),
    *("iq4_nl", "q4_k", "sym_int5", "asym_int5", "q5_k", "q6_k", "fp8_e4m3", "fp8_e5m2"),
)
NORM_KINDS = ("none", "rms", "layer")
ACTIVATIONS = ("none", "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "quick_gelu")
SCORINGS = ("softmax", "sigmoid")
COMBINES = ("store", "add", "multiply")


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
Segments = Segment * MAX_SEGMENTS
Norm = _struct("Norm", weight=Vector, bias=Vector, kind=c_int32, eps=c_float, weight_offset=c_float)
Heads = _struct("Heads", queries=c_int32, keys=c_int32, dim=c_int32, grouped=c_int32)
Buffer = _struct("Buffer", index=c_int32, width=c_int32)

EmbedOp = _struct("EmbedOp", table=Segment, output=Buffer)
RopeTableOp = _struct("RopeTableOp", frequencies=Vector, output=Buffer, scale=c_float)
NormOp = _struct(
    "NormOp",
    norm=Norm,
    input=Buffer,
    output=Buffer,
    first_column=c_int32,
    groups=c_int32,
    group_width=c_int32,
    adds=c_int32,
    scale=c_float,
)
LinearOp = _struct(
    "LinearOp",
    segments=Segments,
    norm=Norm,
    input=Buffer,
    output=Buffer,
    segment_count=c_int32,
    gated=c_int32,
    activation=c_int32,
    combine=c_int32,
    scale=c_float,
    first_column=c_int32,
)
GateOp = _struct(
    "GateOp",
    input=Buffer,
    output=Buffer,
    activation=c_int32,
    groups=c_int32,
    interleaved=c_int32,
    limit=c_float,
    up_offset=c_float,
)
RouteOp = _struct(
    "RouteOp",
    bias=Vector,
    logits=Buffer,
    output=Buffer,
    scoring=c_int32,
    groups=c_int32,
    open_groups=c_int32,
    normalizes=c_int32,
    scale=c_float,
)
ExpertLinearOp = _struct(
    "ExpertLinearOp",
    first_expert=Segment,
    data_stride=c_int64,
    column_scale_stride=c_int64,
    input=Buffer,
    routes=Buffer,
    output=Buffer,
    experts=c_int32,
    columns=c_int32,
)
MixOp = _struct("MixOp", input=Buffer, weights=Buffer, output=Buffer, adds=c_int32, scale=c_float)
RopeAppendOp = _struct(
    "RopeAppendOp",
    query_norm=Norm,
    key_norm=Norm,
    qkv=Buffer,
    angles=Buffer,
    query_scales=Buffer,
    heads=Heads,
    layer=c_int32,
    interleaved=c_int32,
)
BlockPattern = _struct(
    "BlockPattern",
    size=c_int32,
    local=c_int32,
    stride=c_int32,
    head_step=c_int32,
    first_head=c_int32,
)
AttentionOp = _struct(
    "AttentionOp",
    sinks=Vector,
    slopes=Vector,
    queries=Buffer,
    output=Buffer,
    heads=Heads,
    blocks=BlockPattern,
    layer=c_int32,
    window=c_int32,
    causal=c_int32,
    scale=c_float,
    softcap=c_float,
)

OP_KINDS = (
    *(EmbedOp, RopeTableOp, NormOp, LinearOp, RopeAppendOp, AttentionOp),
    *(GateOp, RouteOp, ExpertLinearOp, MixOp),
)
AnyOp = _struct("AnyOp", ctypes.Union, **{kind.__name__: kind for kind in OP_KINDS})
Op = _struct("Op", kind=c_int32, body=AnyOp)

Strides = _struct("Strides", page=c_int64, head=c_int64, slot=c_int64)
Pages = _struct("Pages", data=c_void_p, scales=c_void_p, strides=Strides, scale_strides=Strides)
KvLayer = _struct(
    "KvLayer",
    keys=Pages,
    values=Pages,
    key_centers=c_void_p,
    key_spreads=c_void_p,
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
    mask=c_void_p,
    key_positions=c_void_p,
    bad_id=c_void_p,
    workspace=c_void_p,
    workspace_floats=c_int64,
    mask_sequence_stride=c_int64,
    mask_query_stride=c_int64,
    table_width=c_int32,
    tokens=c_int32,
    sequences=c_int32,
    max_queries=c_int32,
    max_length=c_int32,
)

OP_SIZE = ctypes.sizeof(Op)
_REVISION = 1
LAYOUT_SIGNATURE = (
    _REVISION << 48 | OP_SIZE << 32 | ctypes.sizeof(Step) << 16 | ctypes.sizeof(KvLayer)
)
