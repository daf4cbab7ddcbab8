"""Attention with a key and a value for each KV head, as ops."""

from dataclasses import replace

from torch import nn

from ..backends import ops
from ..backends.ops import Buffer, Norm, Op
from ..families.spec import AttentionSpec, NotFusable
from .exchanges import split_norm_of
from .linears import Context, Lowered, ending_in, lower_linears, rows_of


def _head_norms(
    spec: AttentionSpec, field: str, qkv: Buffer, columns: range
) -> tuple[Norm | None, list[Op]]:
    """The norm that the rope op can apply, or else ops of its own."""
    norm, dim = getattr(spec, field), spec.heads.dim
    if split := split_norm_of(spec.output, field):
        return None, [split.op(norm, qkv, columns)]
    if isinstance(norm, tuple):
        heads = (range(first, first + dim) for first in columns[::dim])
        pairs = zip(norm, heads, strict=True)
        return None, [ops.Normalize(each, qkv, qkv, columns=head) for each, head in pairs]
    if norm is None or norm.weight is None or norm.weight.shape == (dim,):
        return norm, []
    groups = len(norm.weight) if norm.weight.ndim == 2 else 1
    flat = replace(norm, weight=norm.weight.view(-1))
    return None, [ops.Normalize(flat, qkv, qkv, columns=columns, groups=groups)]


def lower_gate(
    gate: nn.Module | None, norm: Norm | None, attended: Buffer, context: Context
) -> list[Op]:
    """The sigmoid of a linear multiplies each channel of `attended`, or each head."""
    if gate is None:
        return []
    gates = Buffer("attention's gates", rows_of(gate))
    by_head = gates.width < attended.width
    starts = context.indices(range(gates.width) if by_head else [0])
    multiply = ops.Gather(gates, attended, starts, "sigmoid", "multiply", by_head)
    return [*lower_linears([gate], context.hidden, gates, norm), multiply]


def _rotate_and_append(spec: AttentionSpec, qkv: Buffer, context: Context) -> list[Op]:
    heads, angles = spec.heads, context.angles
    interleaved = spec.rope is not None and spec.rope.interleaved
    keys = range(heads.query_width, heads.query_width + heads.keys * heads.dim)
    query_norm, query_ops = _head_norms(spec, "query_norm", qkv, range(keys.start))
    scales = context.query_scales if spec.scales_queries else None
    if spec.shared_from is not None:
        if heads.grouped or spec.norms_follow_rope or scales:
            raise NotFusable("the kernels cannot treat the queries so where keys are shared")
        rotate = ops.Rotate(qkv, angles, heads.queries, heads.dim, 0, interleaved, norm=query_norm)
        return [*query_ops, rotate]

    key_norm, key_ops = _head_norms(spec, "key_norm", qkv, keys)
    first = [*query_ops, *key_ops]
    if spec.value_norm is not None:
        values = range(keys.stop, qkv.width)
        first.append(ops.Normalize(spec.value_norm, qkv, qkv, False, 1, values, heads.keys, True))
    if spec.norms_follow_rope and angles is not None:
        first.insert(
            0, ops.Rotate(qkv, angles, heads.queries + heads.keys, heads.dim, 0, interleaved)
        )
        angles = None
    if spec.qkv_scales != (1, 1, 1):
        counts = zip(spec.qkv_scales, (heads.queries, heads.keys, heads.keys), strict=True)
        factors = [scale for scale, count in counts for _ in range(count)]
        first.insert(0, ops.Scale(qkv, context.floats(factors)))
    if heads.grouped and first:
        raise NotFusable("its heads are grouped, and do not share their norms")
    append = ops.RopeAppend(
        qkv, angles, heads, context.keys, interleaved, query_norm, key_norm, scales
    )
    return [*first, append]


def lower_attention(spec: AttentionSpec, norm: Norm | None, context: Context) -> Lowered:
    heads, hidden = spec.heads, context.hidden
    qkv = Buffer("qkv", heads.qkv_width if spec.shared_from is None else heads.query_width)
    attended = Buffer("attended", heads.query_width)
    slopes = None if spec.slopes is None else spec.slopes.to(context.device)
    modifiers = spec.softcap, spec.sinks, slopes, spec.blocks
    projected = Buffer("qkv and gates", qkv.width + attended.width) if spec.gated else qkv
    ungate: list[Op] = []
    gate = lower_gate(spec.gate, norm, attended, context)
    if spec.gated:
        dim, width = heads.dim, 2 * attended.width
        starts = [*range(0, width, 2 * dim), *range(width, projected.width, dim)]
        gates = context.indices(range(dim, width, 2 * dim))
        ungate = [ops.Gather(projected, qkv, context.indices(starts))]
        gate.append(ops.Gather(projected, attended, gates, "sigmoid", "multiply"))
    first: list[Op] = [
        *lower_linears(spec.qkv, hidden, projected, norm),
        *ungate,
        *_rotate_and_append(spec, qkv, context),
        ops.Attention(
            qkv, attended, heads, context.keys, spec.scale, spec.window, True, *modifiers
        ),
        *gate,
    ]
    return ending_in(first, spec.output, attended, hidden)
