"""Turns a `LayerSpec` into the ops that a backend runs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from ..backends import ops
from ..backends.ops import Buffer, Norm, Op
from ..families.spec import AttentionSpec, ExpertsSpec, Gating, LayerSpec, MlpSpec, NotFusable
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
    heads, device = spec.heads, spec.output.weight.device
    assert isinstance(device, torch.device)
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
    first: list[Op] = [
        *lower_linears(spec.qkv, hidden, qkv, norm),
        *query_ops,
        *key_ops,
        ops.RopeAppend(qkv, angles, heads, layer, interleaved, query_norm, key_norm, scales),
        ops.Attention(qkv, attended, heads, layer, spec.scale, spec.window, True, *modifiers),
    ]
    return _block(first, spec.output, attended, hidden)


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


def _join(last: list[_Last], norm: Norm | None, spec: LayerSpec, hidden: Buffer) -> list[Op]:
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
    spec: LayerSpec, hidden: Buffer, angles: Buffer | None, layer: int, scales_queries: bool
) -> list[Op]:
    """Ops that update `hidden` in place."""
    attend, attended = _attention(
        spec.attention, spec.attention_norm, hidden, angles, layer, scales_queries
    )
    if isinstance(spec.mlp, ExpertsSpec):
        widen, narrow = _experts(spec.mlp, spec.mlp_norm, hidden)
    else:
        widen, narrow = _mlp(spec.mlp, spec.mlp_norm, hidden, hidden)
    add_attention = _join(attended, spec.attention_output_norm, spec, hidden)
    add_mlp = _join(narrow, spec.mlp_output_norm, spec, hidden)
    middle = widen + add_attention if spec.parallel else add_attention + widen
    return attend + middle + add_mlp
