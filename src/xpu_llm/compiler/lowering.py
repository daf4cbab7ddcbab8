"""Turns a layer's blocks into the ops that a backend runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..backends import ops
from ..backends.ops import Buffer, Norm, Op
from ..families.spec import (
    AttentionSpec,
    Block,
    BlockList,
    CallSpec,
    DeltaNetSpec,
    ExpertsSpec,
    Gating,
    MlpSpec,
    NotFusable,
)
from . import adapters, segments
from .exchanges import PartialLinear

QUERY_SCALES = Buffer("query scales", 1)
_LOW_RANK = "low rank"
_PARTIAL = "partial sum"

# A block's ops: those that read the residual stream, and then those that give its result.
_Last = ops.Linear | ops.Mix | ops.Call
_Block = tuple[list[Op], list[_Last]]


def lower_linears(
    modules: Sequence[nn.Module], source: Buffer, target: Buffer, norm: Norm | None = None
) -> list[ops.Linear]:
    """One op for them all, and then two for each of their LoRA adapters."""
    parts = tuple(map(segments.linear, modules))
    op_list, column = [ops.Linear(parts, source, target, norm)], 0
    for module, part in zip(modules, parts, strict=True):
        for down, up, scale in adapters.low_rank_terms(module):
            first, second = segments.linear(down), segments.linear(up)
            low = Buffer(_LOW_RANK, first.rows)
            op_list += [
                ops.Linear((first,), source, low, norm),
                ops.Linear((second,), low, target, combine="add", scale=scale, first_column=column),
            ]
        column += part.rows
    return op_list


def _block(first: list[Op], output: nn.Module, source: Buffer, target: Buffer) -> _Block:
    """A block that ends in the linear `output`."""
    if not isinstance(output, PartialLinear):
        return first, [*lower_linears([output], source, target)]
    if any(output.margins):
        padded = Buffer("padded", source.width + sum(output.margins))
        first, source = [*first, ops.Call(output.padded, source, padded)], padded
    partial = Buffer(_PARTIAL, target.width)
    terms = lower_linears([output], source, partial)
    return first, [*terms, ops.Call(output.sum_over_ranks, partial, target)]


def _indices(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _head_norms(
    norm: Norm | tuple[Norm, ...] | None, qkv: Buffer, columns: range, dim: int
) -> tuple[Norm | None, list[Op]]:
    """The norm that the rope op can apply, or else ops of its own."""
    if isinstance(norm, tuple):
        heads = (range(first, first + dim) for first in columns[::dim])
        pairs = zip(norm, heads, strict=True)
        return None, [ops.Normalize(each, qkv, qkv, columns=head) for each, head in pairs]
    if norm is None or norm.weight is None or norm.weight.shape == (dim,):
        return norm, []
    groups = len(norm.weight) if norm.weight.ndim == 2 else 1
    flat = replace(norm, weight=norm.weight.view(-1))
    return None, [ops.Normalize(flat, qkv, qkv, columns=columns, groups=groups)]


def _attention(
    spec: AttentionSpec,
    norm: Norm | None,
    hidden: Buffer,
    angles: Buffer | None,
    layer: int,
    scales_queries: bool,
) -> _Block:
    heads, device = spec.heads, segments.linear(spec.output).data.device
    qkv, attended = Buffer("qkv", heads.qkv_width), Buffer("attended", heads.query_width)
    keys = range(heads.query_width, heads.query_width + heads.keys * heads.dim)
    query_norm, query_ops = _head_norms(spec.query_norm, qkv, range(keys.start), heads.dim)
    key_norm, key_ops = _head_norms(spec.key_norm, qkv, keys, heads.dim)
    if heads.grouped and (query_ops or key_ops):
        raise NotFusable("its heads are grouped, and do not share their norms")
    interleaved = spec.rope is not None and spec.rope.interleaved
    scales = QUERY_SCALES if scales_queries else None
    slopes = None if spec.slopes is None else spec.slopes.to(device)
    modifiers = spec.softcap, spec.sinks, slopes, spec.blocks
    projected = Buffer("qkv and gates", qkv.width + attended.width) if spec.gated else qkv
    ungate: list[Op] = []
    gate: list[Op] = []
    if spec.gated:
        dim, width = heads.dim, 2 * attended.width
        starts = [*range(0, width, 2 * dim), *range(width, projected.width, dim)]
        gates = _indices(range(dim, width, 2 * dim), device)
        ungate = [ops.Gather(projected, qkv, _indices(starts, device))]
        gate = [ops.Gather(projected, attended, gates, "sigmoid", multiplies=True)]
    first: list[Op] = [
        *lower_linears(spec.qkv, hidden, projected, norm),
        *ungate,
        *query_ops,
        *key_ops,
        ops.RopeAppend(qkv, angles, heads, layer, interleaved, query_norm, key_norm, scales),
        ops.Attention(qkv, attended, heads, layer, spec.scale, spec.window, True, *modifiers),
        *gate,
    ]
    return _block(first, spec.output, attended, hidden)


def _starts_by_part(sizes: Sequence[int], groups: int, run: int) -> list[list[int]]:
    """Where each part has its runs, in a row that has every part of one group after another."""
    return [
        [group * sum(sizes) + first + at for group in range(groups) for at in range(0, size, run)]
        for first, size in zip(accumulate([0, *sizes]), sizes, strict=False)
    ]


def _delta_net(spec: DeltaNetSpec, norm: Norm | None, hidden: Buffer, layer: int) -> _Block:
    heads, device = spec.heads, spec.a_log.device
    if any(segments.linear(each).bias is not None for each in (*spec.qkvz, *spec.ba)):
        # Padding would then reach the state.
        raise NotFusable("the inputs of its delta net have a bias")
    qkv = qkvz = Buffer("qkvz", heads.qkv_width + heads.value_width)
    gates = ba = Buffer("ba", 2 * heads.values)
    mixed, values = Buffer("convolved", heads.qkv_width), Buffer("delta", heads.value_width)
    first: list[Op] = [
        *lower_linears(spec.qkvz, hidden, qkvz, norm),
        *lower_linears(spec.ba, hidden, ba, norm),
    ]
    z = list(range(heads.qkv_width, qkvz.width, heads.value_dim))
    if spec.grouped:
        share, run = heads.values // heads.keys, math.gcd(heads.key_dim, heads.value_dim)
        sizes = [heads.key_dim] * 2 + [share * heads.value_dim] * 2
        q, k, v, z = _starts_by_part(sizes, heads.keys, run)
        b, a = _starts_by_part([share] * 2, heads.keys, share)
        qkv, gates = Buffer("ungrouped qkv", mixed.width), Buffer("ungrouped ba", ba.width)
        first += [
            ops.Gather(qkvz, qkv, _indices(q + k + v, device)),
            ops.Gather(ba, gates, _indices(b + a, device)),
        ]
    first += [
        ops.CausalConv(qkv, mixed, spec.conv_weight, layer, spec.activation),
        ops.DeltaRule(mixed, gates, values, heads, spec.a_log, spec.dt_bias, layer),
        ops.Normalize(spec.norm, values, values, groups=heads.values, groups_share_norm=True),
        ops.Gather(qkvz, values, _indices(z, device), "silu", multiplies=True),
    ]
    return _block(first, spec.output, values, hidden)


def _call(spec: CallSpec, norm: Norm | None, hidden: Buffer) -> _Block:
    floats = (each.dtype for each in spec.module.parameters() if each.is_floating_point())
    dtype, result = next(floats, torch.float32), Buffer("called", hidden.width)

    def call(rows: Tensor) -> Tensor:
        return spec.module(rows[None].to(dtype, copy=True))[0]

    first: list[Op] = [] if norm is None else [ops.Normalize(norm, hidden, result)]
    first.append(ops.Call(call, hidden if norm is None else result, result))
    return first, [ops.Call(Tensor.detach, result, hidden)]


def _gate(gating: Gating, both: Buffer, output: Buffer, groups: int = 1) -> ops.Gate:
    return ops.Gate(both, output, groups=groups, **vars(gating))


def _mlp(spec: MlpSpec, norm: Norm | None, source: Buffer, target: Buffer) -> _Block:
    parts, down = tuple(map(segments.linear, spec.inputs)), segments.linear(spec.output)
    margins = spec.output.margins if isinstance(spec.output, PartialLinear) else ()
    inner, activation = Buffer("mlp", down.columns - sum(margins)), spec.activation
    first: list[Op]
    if isinstance(activation, Gating) or any(map(adapters.low_rank_terms, spec.inputs)):
        gating = activation if isinstance(activation, Gating) else Gating(activation)
        both = Buffer("gate and up", sum(part.rows for part in parts))
        first = [*lower_linears(spec.inputs, source, both, norm), _gate(gating, both, inner)]
    elif len({part.format for part in parts}) == 1:
        first = [ops.Linear(parts, source, inner, norm, activation, gated=len(parts) == 2)]
    else:
        first = [
            ops.Linear(parts[:1], source, inner, norm, activation),
            ops.Linear(parts[1:], source, inner, norm, combine="multiply"),
        ]
    return _block(first, spec.output, inner, target)


def _experts(spec: ExpertsSpec, norm: Norm | None, hidden: Buffer) -> _Block:
    routing, router = spec.routing, segments.weights_of(spec.router)
    up, down = (segments.experts(spec.experts, name) for name in ("gate_up_proj", "down_proj"))
    if router.rows != len(up.data):
        raise NotFusable(
            f"its router chooses among {router.rows} experts, of which it has {len(up.data)}"
        )
    source = hidden if norm is None else Buffer("normed", hidden.width)
    scores, routes = Buffer("router", router.rows), Buffer("routes", 2 * routing.chosen)
    both, inner, results = (
        Buffer(f"experts' {name}", routing.chosen * width)
        for name, width in (("gate and up", up.rows), ("mlp", down.columns), ("results", down.rows))
    )
    first: list[Op] = [
        *([] if norm is None else [ops.Normalize(norm, hidden, source)]),
        ops.Linear((router,), source, scores),
        ops.Route(scores, routes, routing),
        ops.ExpertLinear(up, source, routes, both),
        _gate(spec.gating, both, inner, routing.chosen),
        ops.ExpertLinear(down, inner, routes, results),
    ]
    last: list[_Last] = [ops.Mix(results, routes, hidden)]
    if spec.shared is None:
        return first, last
    shared, weight = Buffer("shared expert", hidden.width), Buffer("shared weight", 1)
    shared_first, shared_last = _mlp(spec.shared, None, source, shared)
    if spec.shared_gate is None:
        return first + shared_first, last + shared_last
    gate = ops.Linear(
        (segments.plain_linear(spec.shared_gate),), source, weight, activation="sigmoid"
    )
    return [*first, *shared_first, *shared_last, gate], [*last, ops.Mix(shared, weight, hidden)]


def _join(last: list[_Last], norm: Norm | None, spec: BlockList, hidden: Buffer) -> list[Op]:
    """Add a block's result to the residual stream."""

    def into(op: _Last, output: Buffer, adds: bool, scale: float = 1) -> Op:
        if not isinstance(op, ops.Linear):
            return replace(op, output=output, adds=adds, scale=scale)
        if op.output.name in (_LOW_RANK, _PARTIAL):
            return op
        return replace(
            op, output=output, combine="add" if adds else "store", scale=op.scale * scale
        )

    if norm is None or spec.norms_follow_sums:
        added = [into(op, hidden, True, spec.residual_scale) for op in last]
        return added if norm is None else [*added, ops.Normalize(norm, hidden, hidden)]
    result = Buffer("block", hidden.width)
    first = next(op for op in last if op.output.name != _PARTIAL)
    summed = [into(op, result, adds=op is not first) for op in last]
    return [*summed, ops.Normalize(norm, result, hidden, True, spec.residual_scale)]


def lower_layer(
    spec: BlockList, hidden: Buffer, angles: Buffer | None, layer: int, scales_queries: bool
) -> list[Op]:
    """Ops that update `hidden` in place."""

    def lower(block: Block) -> tuple[list[Op], list[Op]]:
        match block.body:
            case AttentionSpec() as body:
                first, last = _attention(body, block.norm, hidden, angles, layer, scales_queries)
            case DeltaNetSpec() as body:
                first, last = _delta_net(body, block.norm, hidden, layer)
            case MlpSpec() as body:
                first, last = _mlp(body, block.norm, hidden, hidden)
            case ExpertsSpec() as body:
                first, last = _experts(body, block.norm, hidden)
            case CallSpec() as body:
                first, last = _call(body, block.norm, hidden)
            case other:
                raise NotFusable(f"a block's body is a {type(other).__name__}")
        return first, _join(last, block.output_norm, spec, hidden)

    reads, adds = zip(*map(lower, spec.blocks), strict=True)
    if not spec.parallel:
        return [op for pair in zip(reads, adds, strict=True) for part in pair for op in part]
    if len({type(block.body) for block in spec.blocks}) < len(spec.blocks) or len(reads) > 2:
        raise NotFusable("its parallel blocks would share their buffers")
    return [op for part in (*reads, *adds) for op in part]
