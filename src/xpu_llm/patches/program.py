"""A whole decoder as one flat list of ops."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..backends import ops
from . import rotary, segments
from .families.reading import norm_of
from .lowering import lower_layer, lower_linears
from .spec import Family, LayerSpec, Rope


@dataclass(frozen=True)
class Program:
    """The ops in order: [embed] [rope tables] layers... [final norm] [projection] [head]."""

    op_list: list[ops.Op]
    hidden: ops.Buffer
    output: ops.Buffer
    logits: ops.Buffer | None
    embeds: bool
    called_ropes: dict[Rope, ops.Buffer]
    """Those whose angles come from Python."""
    bounds: list[int]
    """Where each layer starts, and where the last one ends."""
    head_start: int
    """The head is all the ops from here on."""


def program_of(
    decoder: Any,
    family: Family,
    layers: list[LayerSpec],
    head: nn.Module | None,
    device: torch.device,
) -> Program:
    hidden = ops.Buffer("hidden", segments.linear(layers[0].attention.output).rows)
    op_list: list[ops.Op] = []
    table = None if family.first_states else segments.table(decoder.get_input_embeddings())
    if table is not None and table.data.device == device:
        op_list.append(ops.Embed(table, hidden))
    embeds = bool(op_list)

    angles: dict[Rope | None, ops.Buffer] = {}
    called = {}
    for rope in filter(None, dict.fromkeys(layer.attention.rope for layer in layers)):
        angles[rope] = ops.Buffer(f"angles {len(angles)}", rotary.width_of(rope))
        if (op := rotary.table_op(rope, angles[rope], device)) is not None:
            op_list.append(op)
        else:
            called[rope] = angles[rope]

    bounds = [len(op_list)]
    for index, layer in enumerate(layers):
        own = angles.get(layer.attention.rope)
        op_list += lower_layer(layer, hidden, own, index, family.query_scales is not None)
        bounds.append(len(op_list))

    def project(linear: nn.Module, source: ops.Buffer, name: str) -> ops.Buffer:
        result = ops.Buffer(name, segments.linear(linear).rows)
        op_list.extend(lower_linears([linear], source, result))
        return result

    output = hidden
    if norm := norm_of(getattr(decoder, family.final_norm), family.norm_weight_offset):
        op_list.append(ops.Normalize(norm, hidden, output := ops.Buffer("output", hidden.width)))
    if family.output_projection and (linear := getattr(decoder, family.output_projection)):
        output = project(linear, output, "projected")
    head_start = len(op_list)
    logits = None if head is None else project(head, output, "logits")
    return Program(op_list, hidden, output, logits, embeds, called, bounds, head_start)
