"""Turns a `DecoderSpec` into the flat list of ops that a backend runs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..backends import ops
from ..quant import LowBitEmbedding, LowBitLinear, PackedWeight
from ..quant.formats import PLAIN_FORMATS
from .spec import DecoderSpec, LayerSpec, NotFusable

# These compute their frequencies once. The others do so from the positions of each call.
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Lowered:
    """The ops in order: [embed] [rope table] layers... final norm [head]."""

    op_list: list[ops.Op]
    hidden: ops.Buffer
    angles: ops.Buffer
    output: ops.Buffer
    logits: ops.Buffer | None
    embeds: bool
    makes_angles: bool
    layer_starts: list[int]
    final_norm: int


def _segment(module: Any, kinds: tuple[type, ...] = (nn.Linear, LowBitLinear)) -> ops.Segment:
    if type(module) not in kinds:
        raise NotFusable(f"a {type(module).__name__} stands in for a plain {kinds[0].__name__}")
    weight, bias = module.weight, getattr(module, "bias", None)
    bias = None if bias is None else bias.detach()
    if isinstance(weight, PackedWeight) and not weight.transposed:
        return weight.matrix.segment(bias)
    if type(weight) is not nn.Parameter or weight.dtype not in PLAIN_FORMATS:
        raise NotFusable(f"the kernels cannot read a {weight.dtype} {type(weight).__name__}")
    rows, columns = weight.shape
    return ops.Segment(weight.detach(), PLAIN_FORMATS[weight.dtype], rows, columns, bias)


def _mlp_input(spec: LayerSpec, hidden: ops.Buffer) -> list[ops.Linear]:
    parts = tuple(map(_segment, spec.mlp_input))
    inner = ops.Buffer("mlp", parts[0].rows)
    if len({part.format for part in parts}) == 1:
        return [ops.Linear(parts, hidden, inner, spec.mlp_norm, spec.activation, len(parts) == 2)]
    return [
        ops.Linear(parts[:1], hidden, inner, spec.mlp_norm, spec.activation),
        ops.Linear(parts[1:], hidden, inner, spec.mlp_norm, combine="multiply"),
    ]


def _layer(spec: LayerSpec, index: int, hidden: ops.Buffer, angles: ops.Buffer) -> list[ops.Op]:
    qkv = ops.Buffer("qkv", spec.heads.qkv_width)
    attended = ops.Buffer("attended", spec.heads.query_width)
    mlp_input = _mlp_input(spec, hidden)
    return [
        ops.Linear(tuple(map(_segment, spec.qkv)), hidden, qkv, spec.attention_norm),
        ops.RopeAppend(qkv, angles, spec.heads, index),
        ops.Attention(qkv, attended, spec.heads, index, spec.scale, spec.window),
        ops.Linear((_segment(spec.attention_output),), attended, hidden, combine="add"),
        *mlp_input,
        ops.Linear((_segment(spec.mlp_output),), mlp_input[0].output, hidden, combine="add"),
    ]


def lower(spec: DecoderSpec, head: nn.Module | None, device: torch.device) -> Lowered:
    table = _segment(spec.embedding, (nn.Embedding, LowBitEmbedding))
    rotary: Any = spec.rotary
    hidden, output = ops.Buffer("hidden", table.columns), ops.Buffer("output", table.columns)
    angles = ops.Buffer("angles", 2 * len(rotary.inv_freq))
    op_list: list[ops.Op] = []

    embeds = table.data.device == device and spec.embedding.max_norm is None
    if embeds:
        op_list.append(ops.Embed(table, hidden))
    makes_angles = rotary.rope_type in _FIXED_ROPE_TYPES
    if makes_angles:
        op_list.append(ops.RopeTable(rotary.inv_freq.to(device), rotary.attention_scaling, angles))
    layer_starts = []
    for index, layer in enumerate(spec.layers.values()):
        layer_starts.append(len(op_list))
        op_list += _layer(layer, index, hidden, angles)
    final_norm = len(op_list)
    op_list.append(ops.Normalize(spec.final_norm[1], hidden, output))

    logits = None
    if head is not None:
        segment = _segment(head)
        logits = ops.Buffer("logits", segment.rows)
        op_list.append(ops.Linear((segment,), output, logits))
    return Lowered(
        op_list, hidden, angles, output, logits, embeds, makes_angles, layer_starts, final_norm
    )
