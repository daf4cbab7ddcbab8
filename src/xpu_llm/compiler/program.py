"""A whole decoder as one flat list of ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from ..backends import ops
from ..families.reading import norm_of
from ..families.spec import (
    AttentionSpec,
    BlockList,
    DeltaNetSpec,
    Family,
    LatentAttentionSpec,
    LayerInputSpec,
    MambaSpec,
    Mixer,
    NGramSpec,
    NotFusable,
    Recurrent,
    Rope,
    SparseAttentionSpec,
    Streams,
    attention_in,
    bodies_of,
    rope_in,
)
from ..kv.specs import KvSpec, LayerState, RecurrentSpec
from ..quant.host_experts import device_parameters
from . import ngrams, rotary, segments, streams
from .exchanges import GatheredLinear, peers_of, with_borders
from .feed_forward import layer_inputs_of
from .linears import QUERY_SCALES, Context, lower_linears
from .lowering import lower_layer
from .pauses import Pause
from .sparse_attention import SHOWN, index_state


@dataclass(frozen=True)
class Program:
    """The ops in order: [embed] [spread] [rope tables] layers... [merge] [final norm] [projection]
    [head]."""

    op_list: list[ops.Op]
    devices: list[torch.device]
    """Where each op's weights are."""
    carried: list[ops.Buffer]
    """Those whose values may be needed on the next device."""
    hidden: ops.Buffer
    """The residual, with all its streams."""
    output: ops.Buffer
    logits: ops.Buffer | None
    embeds: bool
    called_ropes: dict[Rope, ops.Buffer]
    """Those whose angles come from Python."""
    bounds: list[int]
    """Where each layer starts, and where the last one ends."""
    head_start: int
    """The head is all the ops from here on."""
    layer_inputs: ops.Buffer | None
    """What the family's `layer_inputs` fill."""
    embedded: ops.Buffer
    """It is `hidden`, unless that has several streams."""
    streams: Streams | None
    pauses: dict[int, Pause]
    """By the index of the op that each takes over."""


def program_of(
    decoder: Any,
    family: Family,
    layers: list[BlockList],
    head: nn.Module | None,
    rounds_inputs: Callable[[torch.device], bool],
) -> Program:
    modules = getattr(decoder, family.layers)
    device, embedded = device_of(modules[0]), hidden_of(layers)
    wide = family.streams(decoder) if family.streams else None
    hidden = embedded if wide is None else streams.all_of(embedded, wide.count)
    pauses: dict[int, Pause] = {}
    op_list: list[ops.Op] = []
    devices: list[torch.device] = []

    def add(more: Sequence[ops.Op], device: torch.device) -> None:
        for op in more:
            if isinstance(op, Pause):
                pauses[len(op_list)] = op
            else:
                op_list.append(op)
                devices.append(device)

    inputs = [
        layer_inputs_of(each) for layer in layers for each in bodies_of(layer, LayerInputSpec)
    ]
    inputs += [ngrams.IDS for layer in layers if bodies_of(layer, NGramSpec)]
    is_plain = not (
        family.first_states or family.scale_embeddings or family.owner_embeddings or inputs
    )
    table = segments.table(decoder.get_input_embeddings()) if is_plain else None
    if table is not None and table.data.device == device:
        add([ops.Embed(table, embedded)], device)
    embeds = bool(op_list)
    if wide is not None:
        add(*streams.spread(wide, embedded, device))

    angles: dict[Rope | None, ops.Buffer] = {}
    called = {}
    for rope in filter(None, dict.fromkeys(map(rope_in, layers))):
        angles[rope] = ops.Buffer(f"angles {len(angles)}", rotary.width_of(rope))
        if (op := rotary.table_op(rope, angles[rope], device)) is not None:
            add([op], device)
        else:
            called[rope] = angles[rope]
    carried = [hidden, embedded, QUERY_SCALES, SHOWN, *angles.values(), *inputs[:1]]

    bounds = [len(op_list)]
    starts = [*accumulate([0, *(len(state_of(layer)) for layer in layers)])]
    for index, (module, layer) in enumerate(zip(modules, layers, strict=True)):
        place, source = device_of(module), getattr(attention_in(layer), "shared_from", None)
        if source is not None and device_of(modules[source]) != place:
            raise NotFusable("layers that share keys and values are on different devices")
        context = Context(
            hidden,
            place,
            angles.get(rope_in(layer)),
            QUERY_SCALES if family.query_scales else None,
            keys=starts[index if source is None else source],
            recurrent=starts[index + 1] - 1,
            rounds_inputs=rounds_inputs(place),
        )
        add(with_borders(module, lower_layer(layer, context), hidden), place)
        bounds.append(len(op_list))

    def project(linear: nn.Module, source: ops.Buffer, name: str) -> ops.Buffer:
        segment = segments.linear(linear)
        result = ops.Buffer(name, segment.rows)
        add(lower_linears([linear], source, result), segment.data.device)
        carried.append(source)
        return result

    output = embedded
    if wide is not None:
        add(*streams.merge(wide, embedded, devices[-1]))
    final_norm = getattr(decoder, family.final_norm) if family.final_norm else None
    if norm := norm_of(final_norm, family.norm_weight_offset):
        output = ops.Buffer("output", embedded.width)
        place = devices[-1] if norm.weight is None else norm.weight.device
        add([ops.Normalize(norm, embedded, output)], place)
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
        op_list,
        devices,
        carried,
        hidden,
        output,
        logits,
        embeds,
        called,
        bounds,
        head_start,
        next(iter(inputs), None),
        embedded,
        wide,
        pauses,
    )


def device_of(layer: nn.Module) -> torch.device:
    devices = {parameter.device for parameter in device_parameters(layer)}
    if len(devices) != 1:
        raise NotFusable(f"a layer's weights are on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop()


def hidden_of(layers: list[BlockList]) -> ops.Buffer:
    mixers = [mixer for layer in layers for mixer in bodies_of(layer, Mixer)]
    if not mixers:
        raise NotFusable("none of its blocks has state")
    return ops.Buffer("hidden", segments.linear(mixers[0].output).rows)


def _recurrent_state(spec: Recurrent) -> RecurrentSpec:
    matrices = spec.heads.state_shape if isinstance(spec, DeltaNetSpec | MambaSpec) else None
    channels, taps = spec.conv_weight.shape
    return RecurrentSpec(channels, taps, matrices)


def state_of(layer: BlockList) -> LayerState:
    attentions = bodies_of(layer, AttentionSpec | LatentAttentionSpec)
    recurrent = bodies_of(layer, Recurrent)
    if len(attentions) > 1 or len(recurrent) > 1:
        raise NotFusable("a layer has 2 blocks with state of one kind, and the cache has one")
    owners = (each for each in attentions if getattr(each, "shared_from", None) is None)
    keyed = (KvSpec(each.heads, getattr(each, "window", None)) for each in owners)
    indexes = map(index_state, bodies_of(layer, SparseAttentionSpec))
    lookups = [state for each in bodies_of(layer, NGramSpec) for state in ngrams.states_of(each)]
    if lookups and (attentions or len(lookups) > 2 or not recurrent):
        raise NotFusable("the cache has n-gram state only beside one recurrent block")
    return *keyed, *indexes, *lookups, *map(_recurrent_state, recurrent)
