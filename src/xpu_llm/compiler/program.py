"""A whole decoder as one flat list of ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..backends import ops
from ..families.reading import norm_of
from ..families.spec import AttentionSpec, BlockList, Family, Rope, mixer_of, rope_in
from ..kv.specs import KvSpec, RecurrentSpec, StateSpec
from . import rotary, segments
from .exchanges import GatheredLinear, peers_of, with_borders
from .lowering import QUERY_SCALES, lower_layer, lower_linears


@dataclass(frozen=True)
class Program:
    """The ops in order: [embed] [rope tables] layers... [final norm] [projection] [head]."""

    op_list: list[ops.Op]
    devices: list[torch.device]
    """Where each op's weights are."""
    carried: list[ops.Buffer]
    """Those whose values may be needed on the next device."""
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
    decoder: Any, family: Family, layers: list[BlockList], head: nn.Module | None
) -> Program:
    device = device_of(layers[0])
    hidden = ops.Buffer("hidden", segments.linear(mixer_of(layers[0]).output).rows)
    op_list: list[ops.Op] = []
    devices: list[torch.device] = []

    def add(more: Sequence[ops.Op], device: torch.device) -> None:
        op_list.extend(more)
        devices.extend([device] * len(more))

    table = None if family.first_states else segments.table(decoder.get_input_embeddings())
    if table is not None and table.data.device == device:
        add([ops.Embed(table, hidden)], device)
    embeds = bool(op_list)

    angles: dict[Rope | None, ops.Buffer] = {}
    called = {}
    for rope in filter(None, dict.fromkeys(map(rope_in, layers))):
        angles[rope] = ops.Buffer(f"angles {len(angles)}", rotary.width_of(rope))
        if (op := rotary.table_op(rope, angles[rope], device)) is not None:
            add([op], device)
        else:
            called[rope] = angles[rope]
    carried = [hidden, QUERY_SCALES, *angles.values()]

    bounds = [len(op_list)]
    modules = getattr(decoder, family.layers)
    for index, (module, layer) in enumerate(zip(modules, layers, strict=True)):
        own = angles.get(rope_in(layer))
        lowered = lower_layer(layer, hidden, own, index, family.query_scales is not None)
        add(with_borders(module, lowered, hidden), device_of(layer))
        bounds.append(len(op_list))

    def project(linear: nn.Module, source: ops.Buffer, name: str) -> ops.Buffer:
        segment = segments.linear(linear)
        result = ops.Buffer(name, segment.rows)
        add(lower_linears([linear], source, result), segment.data.device)
        carried.append(source)
        return result

    output = hidden
    if norm := norm_of(getattr(decoder, family.final_norm), family.norm_weight_offset):
        output = ops.Buffer("output", hidden.width)
        place = devices[-1] if norm.weight is None else norm.weight.device
        add([ops.Normalize(norm, hidden, output)], place)
    if family.output_projection and (linear := getattr(decoder, family.output_projection)):
        output = project(linear, output, "projected")
    head_start = len(op_list)
    if head is not None and (peers := peers_of(decoder)):
        add([ops.Call(peers.take_last_stages, output, output)], devices[-1])
    logits = None if head is None else project(head, output, "logits")
    if logits is not None and isinstance(head, GatheredLinear):
        own, logits = logits, ops.Buffer("all logits", head.whole_rows)
        add([ops.Call(head.gathered, own, logits)], devices[-1])
    return Program(
        op_list, devices, carried, hidden, output, logits, embeds, called, bounds, head_start
    )


def device_of(layer: BlockList) -> torch.device:
    return segments.linear(mixer_of(layer).output).data.device


def state_of(layer: BlockList) -> StateSpec:
    mixer = mixer_of(layer)
    if isinstance(mixer, AttentionSpec):
        return KvSpec(mixer.heads, mixer.window)
    return RecurrentSpec(mixer.heads, mixer.conv_weight.shape[1])
