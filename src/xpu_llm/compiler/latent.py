"""MLA as ops. The latent is never expanded: its linear moves to the queries and the outputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backends import ops
from ..backends.ops import Buffer, Norm, Op, Segment
from ..families.spec import LatentAttentionSpec, NotFusable
from ..quant.formats import FORMATS, PLAIN_FORMATS
from . import adapters, segments
from .attention import lower_gate
from .linears import Context, Lowered, ending_in, lower_linears, rows_of


def _float_stack(data: Tensor) -> Segment:
    return Segment(data, PLAIN_FORMATS[data.dtype], *data.shape[1:])


def _copied_stack(values: Tensor, context: Context) -> Segment:
    """In 8 bits, whose error is no more than that of rounding the inputs."""
    if not context.rounds_inputs:
        return _float_stack(values.contiguous())
    format = FORMATS["sym_int8"]
    data = torch.stack([format.encode(each.contiguous()) for each in values])
    return Segment(data, format, *values.shape[1:])


def _by_head(module: Any, heads: int, key_dim: int, context: Context) -> tuple[Segment, Segment]:
    """Stacks of each head's rows for its key, transposed, and of those for its value."""
    whole = segments.linear(module)
    if whole.bias is not None:
        raise NotFusable("the linear that expands its latent has a bias")
    if whole.format.group_rows == 1:
        rows = whole.data.unflatten(0, (heads, -1))
        return _float_stack(rows[:, :key_dim].mT), _float_stack(rows[:, key_dim:])
    # Tiles cannot be read across, so the keys' half is a copy.
    matrix = module.weight.matrix
    matrix.is_copied = True
    rows = matrix.decode(torch.float32).unflatten(0, (heads, -1))
    keys, values = _copied_stack(rows[:, :key_dim].mT, context), rows[:, key_dim:]
    group = whole.format.group_rows
    if key_dim % group or values.shape[1] % group or whole.permutation is not None:
        return keys, _copied_stack(values, context)
    tiles = whole.data.unflatten(0, (heads, -1))[:, key_dim // group :]
    scales = None if whole.column_scale is None else whole.column_scale.expand(heads, -1)
    return keys, replace(whole, data=tiles, rows=values.shape[1], column_scale=scales)


def _each_head(stacks: list[Segment], source: Buffer, target: Buffer) -> list[Op]:
    """Through one stack, or through the two of an adapter."""
    if len(stacks) == 1:
        return [ops.ExpertLinear(stacks[0], source, None, target)]
    low = Buffer("heads' low rank", len(stacks[0].data) * stacks[0].rows)
    return [*_each_head(stacks[:1], source, low), *_each_head(stacks[1:], low, target)]


def _absorbed(
    spec: LatentAttentionSpec, key_dim: int, buffers: tuple[Buffer, ...], context: Context
) -> list[list[Op]]:
    """The ops from the first buffer to the second, and those from the third to the fourth."""
    heads, pairs = spec.heads.queries, (buffers[:2], buffers[2:])
    stacks = _by_head(spec.expansion, heads, key_dim, context)
    sides = [_each_head([stack], *pair) for stack, pair in zip(stacks, pairs, strict=True)]
    for down, up, scale in adapters.low_rank_terms(spec.expansion):
        shared = segments.linear(down).data.expand(heads, -1, -1)
        keys, values = _by_head(up, heads, key_dim, context)
        chains = [keys, _float_stack(shared.mT)], [_float_stack(shared), values]
        for side, chain, (source, target) in zip(sides, chains, pairs, strict=True):
            term = Buffer("adapter's term", target.width)
            side += _each_head(chain, source, term)
            side.append(ops.Scale(term, scale=scale))
            side.append(ops.Gather(term, target, context.indices([0]), combine="add"))
    return sides


def lower_latent(spec: LatentAttentionSpec, norm: Norm | None, context: Context) -> Lowered:
    heads, hidden = spec.heads, context.hidden
    queries = Buffer("queries", rows_of(spec.queries))
    latent = Buffer("latent", heads.latent_dim + heads.rope_dim)
    dim = queries.width // heads.queries
    key_dim = dim - heads.rope_dim
    plain = Buffer("queries without rope", heads.queries * key_dim)
    absorbed, mixed = (
        Buffer(name, heads.queries * heads.latent_dim) for name in ("absorbed", "mixed")
    )
    attended = Buffer("attended", rows_of(spec.expansion) - plain.width)

    first: list[Op] = []
    if spec.query_compression is None:
        first += lower_linears([spec.queries], hidden, queries, norm)
    else:
        narrow = Buffer("compressed queries", rows_of(spec.query_compression))
        first += lower_linears([spec.query_compression], hidden, narrow, norm)
        first += lower_linears([spec.queries], narrow, queries, spec.query_norm)
    first += lower_linears([spec.compression], hidden, latent, norm)
    first.append(ops.Normalize(spec.latent_norm, latent, latent, columns=range(heads.latent_dim)))
    if spec.rope is not None:
        style = spec.rope.interleaved, spec.separates_pairs
        first += [
            ops.Rotate(queries, context.angles, heads.queries, dim, key_dim, *style),
            ops.Rotate(latent, context.angles, 1, latent.width, heads.latent_dim, *style),
        ]
    absorb, expand = _absorbed(spec, key_dim, (plain, absorbed, mixed, attended), context)
    first += [
        ops.LatentAppend(latent, heads, context.keys),
        ops.Gather(queries, plain, context.indices(range(0, queries.width, dim))),
        *absorb,
        ops.LatentAttention(
            absorbed, queries, mixed, heads, context.keys, spec.scale, context.query_scales
        ),
        *expand,
        *lower_gate(spec.gate, norm, attended, context),
    ]
    return ending_in(first, spec.output, attended, hidden)
