"""Blocks with recurrent state, as ops."""

import math
from collections.abc import Sequence
from itertools import accumulate

from ..backends import ops
from ..backends.ops import Buffer, Norm, Op
from ..families.spec import DeltaNetSpec, MambaSpec, NotFusable, ShortConvSpec
from . import segments
from .exchanges import split_norm_of
from .linears import (
    Context,
    Lowered,
    Projection,
    ending_in,
    lower_linears,
    lower_projections,
    rows_of,
)


def _refuse_biases(*projections: Projection) -> None:
    """Padding would then reach the state."""
    linears = (one for each in projections for one in (each if isinstance(each, tuple) else [each]))
    if any(segments.linear(each).bias is not None for each in linears):
        raise NotFusable("the inputs of its recurrent block have a bias")


def _starts_by_part(sizes: Sequence[int], groups: int, run: int) -> list[list[int]]:
    """Where each part has its runs, in a row that has every part of one group after another."""
    return [
        [group * sum(sizes) + first + at for group in range(groups) for at in range(0, size, run)]
        for first, size in zip(accumulate([0, *sizes]), sizes, strict=False)
    ]


def lower_delta_net(spec: DeltaNetSpec, norm: Norm | None, context: Context) -> Lowered:
    heads, hidden, layer = spec.heads, context.hidden, context.recurrent
    _refuse_biases(*spec.qkvz, *spec.ba)
    qkv = qkvz = Buffer("qkvz", heads.qkv_width + heads.value_width)
    gates = ba = Buffer("ba", heads.values + len(spec.dt_bias))
    mixed, values = Buffer("convolved", heads.qkv_width), Buffer("delta", heads.value_width)
    first: list[Op] = [
        *lower_projections(spec.qkvz, hidden, qkvz, norm),
        *lower_projections(spec.ba, hidden, ba, norm),
    ]
    z = list(range(heads.qkv_width, qkvz.width, heads.value_dim))
    if spec.grouped:
        share, run = heads.values // heads.keys, math.gcd(heads.key_dim, heads.value_dim)
        sizes = [heads.key_dim] * 2 + [share * heads.value_dim] * 2
        q, k, v, z = _starts_by_part(sizes, heads.keys, run)
        b, a = _starts_by_part([share] * 2, heads.keys, share)
        qkv, gates = Buffer("ungrouped qkv", mixed.width), Buffer("ungrouped ba", ba.width)
        first += [
            ops.Gather(qkvz, qkv, context.indices(q + k + v)),
            ops.Gather(ba, gates, context.indices(b + a)),
        ]
    rule = spec.beta_scale, spec.lowest_decay
    first += [
        ops.CausalConv(qkv, mixed, spec.conv_weight, layer, spec.activation),
        ops.DeltaRule(mixed, gates, values, heads, spec.a_log, spec.dt_bias, layer, *rule),
        ops.Normalize(spec.norm, values, values, groups=heads.values, groups_share_norm=True),
        ops.Gather(qkvz, values, context.indices(z), spec.gate_activation, "multiply"),
    ]
    return ending_in(first, spec.output, values, hidden)


def lower_mamba(spec: MambaSpec, norm: Norm | None, context: Context) -> Lowered:
    heads, layer = spec.heads, context.recurrent
    _refuse_biases(spec.input)
    projected = Buffer("zxbc and dt", heads.width + heads.xbc_width + heads.count)
    xbc, values = Buffer("convolved", heads.xbc_width), Buffer("scanned", heads.width)
    first: list[Op] = [*lower_linears([spec.input], context.hidden, projected, norm)]
    if spec.input_scale != 1 or spec.input_scales is not None:
        first.append(ops.Scale(projected, spec.input_scales, spec.input_scale))
    last: list[Op] = [ops.Gather(projected, values, context.indices([0]), "silu", "multiply")]
    if spec.norm is not None:
        normalize: Op = ops.Normalize(spec.norm, values, values, groups=spec.norm_groups)
        if split := split_norm_of(spec.output, "norm"):
            normalize = split.op(spec.norm, values, range(values.width))
        last.insert(0 if spec.norm_precedes_gate else 1, normalize)
    first += [
        ops.CausalConv(
            projected, xbc, spec.conv_weight, layer, spec.activation, spec.conv_bias, heads.width
        ),
        ops.SelectiveScan(
            xbc, projected, values, heads, spec.a_log, spec.dt_bias, spec.skip, layer
        ),
        *last,
    ]
    return ending_in(first, spec.output, values, context.hidden)


def lower_short_conv(spec: ShortConvSpec, norm: Norm | None, context: Context) -> Lowered:
    _refuse_biases(spec.input)
    bcx, width = Buffer("bcx", rows_of(spec.input)), len(spec.conv_weight)
    gated, mixed = Buffer("gated", width), Buffer("convolved", width)
    b, c, x = (context.indices([part * width]) for part in range(3))
    first: list[Op] = [
        *lower_linears([spec.input], context.hidden, bcx, norm),
        ops.Gather(bcx, gated, b),
        ops.Gather(bcx, gated, x, combine="multiply"),
        ops.CausalConv(gated, mixed, spec.conv_weight, context.recurrent),
        ops.Gather(bcx, mixed, c, combine="multiply"),
    ]
    return ending_in(first, spec.output, mixed, context.hidden)
