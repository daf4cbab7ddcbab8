"""Turns a layer's blocks into the ops that a backend runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..backends import ops
from ..backends.ops import Buffer, Op
from ..families import spec as specs
from ..families.spec import Block, BlockList, NotFusable, SumSpec
from . import feed_forward, recurrent, streams
from .attention import lower_attention
from .exchanges import block_sum_of
from .gemma3n_blocks import lower_laurel, lower_sparse_mlp
from .latent import lower_latent
from .linears import LOW_RANK, PARTIAL, Context, Last, Lowered, with_one_all_reduce
from .ngrams import lower_ngrams
from .sparse_attention import lower_sparse_attention

_BODIES: dict[type, Callable[..., Lowered]] = {
    specs.AttentionSpec: lower_attention,
    specs.SparseAttentionSpec: lower_sparse_attention,
    specs.LatentAttentionSpec: lower_latent,
    specs.DeltaNetSpec: recurrent.lower_delta_net,
    specs.MambaSpec: recurrent.lower_mamba,
    specs.ShortConvSpec: recurrent.lower_short_conv,
    specs.MlpSpec: feed_forward.lower_mlp,
    specs.SparseMlpSpec: lower_sparse_mlp,
    specs.LaurelSpec: lower_laurel,
    specs.NGramSpec: lower_ngrams,
    specs.ExpertsSpec: feed_forward.lower_experts,
    specs.LayerInputSpec: feed_forward.lower_layer_input,
    specs.CallSpec: feed_forward.lower_call,
}
_SUM = "sum of blocks"


def _into(last: list[Last], target: Buffer, adds: bool, scale: float = 1) -> list[Op]:
    """A block's last ops, which now add their result to `target`, or else replace it."""
    op_list: list[Op] = []
    for op in last:
        if not isinstance(op, ops.Linear):
            op = replace(op, output=target, adds=adds, scale=scale)
        elif op.output.name not in (LOW_RANK, PARTIAL):
            op = replace(
                op, output=target, combine="add" if adds else "store", scale=op.scale * scale
            )
        adds |= op.output == target
        op_list.append(op)
    return op_list


def _lower_sum(body: SumSpec, context: Context) -> tuple[list[Op], Buffer]:
    total = Buffer(_SUM, context.hidden.width)
    if any(isinstance(block.body, SumSpec) for block in body.blocks):
        raise NotFusable("a sum of blocks holds another")
    parts = (_lower_block(block, context, total, i > 0, 1) for i, block in enumerate(body.blocks))
    op_list = [op for first, last in parts for op in (*first, *last)]
    return with_one_all_reduce(op_list, total), total


def _lower_connected(block: Block, context: Context, scale: float) -> tuple[list[Op], list[Op]]:
    """Its body sees a residual of one vector, as in any other model."""
    assert block.connection is not None
    inner = replace(context, hidden=streams.one_of(context.hidden))
    result = Buffer("connected block", inner.hidden.width)
    read, write = streams.connect(block.connection, inner.hidden, result, context)
    if isinstance(block.body, BlockList):
        first, last = lower_layer(block.body, inner), [ops.Mix(inner.hidden, None, result)]
        return [*read, *first, *last], write
    first, rest = _lower_block(replace(block, connection=None), inner, result, False, scale)
    return [*read, *first, *rest], write


def _lower_block(
    block: Block, context: Context, target: Buffer, adds: bool, scale: float
) -> tuple[list[Op], list[Op]]:
    """The ops that read the residual stream, and those that then write `target`."""
    body: Any = block.body
    if block.connection is not None or block.sum_scale != 1:
        raise NotFusable("a block inside a sum has a connection or a sum_scale")
    scale *= block.scale
    last: list[Last]
    if isinstance(body, SumSpec) and block.norm is None:
        first, result = _lower_sum(body, context)
        last = [ops.Mix(result, None, target)]
    elif type(body) in _BODIES:
        first, last = _BODIES[type(body)](body, block.norm, context)
    else:
        raise NotFusable(f"a block's body is a {type(body).__name__}")
    if (sum_over_ranks := block_sum_of(body)) is not None:
        term = Buffer("block's term", target.width)
        first, last = [*first, *_into(last, term, False)], [ops.Call(sum_over_ranks, term, target)]
    if block.output_norm is None:
        return first, _into(last, target, adds, scale)
    result = Buffer("block", target.width)
    return first, [
        *_into(last, result, False),
        ops.Normalize(block.output_norm, result, target, adds, scale),
    ]


def lower_layer(spec: BlockList, context: Context) -> list[Op]:
    """Ops that update `context.hidden` in place."""
    hidden = context.hidden

    def lower(block: Block) -> tuple[list[Op], list[Op]]:
        if block.sum_scale != 1:
            first, last = lower(replace(block, sum_scale=1))
            return first, [*last, ops.Scale(hidden, scale=block.sum_scale)]
        if block.connection is not None:
            if spec.parallel or spec.norms_follow_sums:
                raise NotFusable("its connected blocks are parallel, or have norms after sums")
            return _lower_connected(block, context, spec.residual_scale)
        if not spec.norms_follow_sums or block.output_norm is None:
            return _lower_block(block, context, hidden, True, spec.residual_scale)
        first, last = lower(replace(block, output_norm=None))
        return first, [*last, ops.Normalize(block.output_norm, hidden, hidden)]

    reads, adds = zip(*map(lower, spec.blocks), strict=True)
    parts = [part for pair in zip(reads, adds, strict=True) for part in pair]
    if spec.parallel:
        kinds = {isinstance(block.body, specs.Mixer) for block in spec.blocks}
        if len(kinds) < len(spec.blocks):
            raise NotFusable("its parallel blocks would share their buffers")
        parts = [*reads, *adds]
    if spec.output_scale is not None:
        parts.append([ops.Scale(hidden, spec.output_scale)])
    return [op for part in parts for op in part]
