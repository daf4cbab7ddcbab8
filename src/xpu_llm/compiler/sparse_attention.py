"""Attention to the keys that an indexer chooses. Within its budget, that is all of them."""

from functools import partial

import torch
from torch import Tensor

from ..backends import ops
from ..backends.ops import Buffer, LatentHeads, Norm, Op
from ..backends.step import Batch, Step
from ..backends.torch_attention import Group, groups
from ..families.spec import NotFusable, SparseAttentionSpec
from ..kv.index import group_keys
from ..kv.specs import IndexSpec
from ..quant.formats import PLAIN_FORMATS
from . import rotary
from .attention import lower_attention
from .linears import Context, Lowered, lower_linears, rows_of
from .pauses import Pause, RunOp

SHOWN = Buffer("shown", 1)
"""0 for a token that the mask hides, and otherwise 1."""
# Each head's scores exist for this many queries at a time.
_QUERY_CHUNK = 64


def index_state(spec: SparseAttentionSpec) -> IndexSpec:
    rope = spec.attention.rope
    if rope is None or rope.interleaved or spec.attention.window or spec.attention.shared_from:
        raise NotFusable("its indexer needs the usual rope, and all of the layer's own keys")
    heads = LatentHeads(1, spec.dim, rotary.width_of(rope))
    return IndexSpec(heads, spec.group_size, spec.key_norm)


def _mask(spec: SparseAttentionSpec, queries: Tensor, keys: Tensor, shown: Tensor) -> Tensor:
    """[sequence, query, key], from [sequence, query, head, dim] and the keys of the groups."""
    by_head = ((keys @ each.flatten(1, 2).mT).relu_() for each in queries.split(_QUERY_CHUNK, 1))
    scores = torch.cat([each.unflatten(2, (-1, queries.shape[2])).sum(3).mT for each in by_head], 1)
    counts = shown.cumsum(1)
    finished = counts[:, -queries.shape[1] :, None] // spec.group_size
    # Causality hides all of these but the query's own.
    is_open = torch.arange(keys.shape[1], device=keys.device) >= finished
    best = scores.masked_fill_(is_open, -torch.inf).topk(spec.chosen).indices
    group_of_key = ((counts - 1).clamp_(min=0) // spec.group_size)[:, None]
    seen = is_open.scatter_(2, best, True).gather(2, group_of_key.expand(-1, best.shape[1], -1))
    return seen.logical_and_(shown[:, None])


def _alone(batch: Batch, group: Group) -> Batch:
    if batch.starts is None:
        return batch
    index = group.sequences.start
    pages = [index] if group.page_list is None else group.page_list.tolist()
    return Batch.packed([group.queries], [group.length], [pages], batch.starts.device)


def _attend(
    spec: SparseAttentionSpec, op: ops.Attention, indexed: Buffer, step: Step, run: RunOp
) -> None:
    index, state = step.kv.layers[op.layer + 1], index_state(spec)
    width, device = rows_of(spec.indexer) - spec.dim, index.keys.device
    for group in groups(step.batch):
        batch, rows = _alone(step.batch, group), group.tokens
        mask = None if step.mask is None else step.mask[group.sequences, :, : group.length]
        if group.length >= (spec.chosen + 1) * spec.group_size:
            shown = torch.ones(batch.sequences, group.length, dtype=torch.bool, device=device)
            shown = shown if mask is None else mask[:, -1].to(device)
            first = group.sequences.start or 0
            keys = group_keys(index, state, shown.cumsum(1), group.page_list, first)
            queries = step.buffers[indexed][rows, :width].unflatten(1, (-1, spec.dim))
            mask = _mask(spec, queries.unflatten(0, (-1, group.queries)), keys.float(), shown)
        buffers = {each: step.buffers[each][rows] for each in (op.queries, op.output)}
        run(Step(batch, buffers, step.kv, mask=mask, dtype=step.dtype))


def lower_sparse_attention(
    spec: SparseAttentionSpec, norm: Norm | None, context: Context
) -> Lowered:
    """The index is the state after the keys and values."""
    (first, last), heads = lower_attention(spec.attention, norm, context), index_state(spec).heads
    angles, end = context.angles, rows_of(spec.indexer)
    assert angles is not None
    indexed = Buffer("indexer's queries, key and angles", end + angles.width)
    row = Buffer("index", spec.dim + angles.width)
    eye = torch.eye(angles.width, dtype=torch.float32, device=context.device)
    same = ops.Segment(eye, PLAIN_FORMATS[eye.dtype], *eye.shape)
    index: list[Op] = [
        *lower_linears([spec.indexer], context.hidden, indexed, norm, first_column=0),
        # No other op copies into some of a row's columns.
        ops.Linear((same,), angles, indexed, first_column=end),
        ops.Rotate(indexed, angles, end // spec.dim - 1, spec.dim, norm=spec.query_norm),
        ops.Gather(indexed, row, context.indices([end - spec.dim])),
        ops.Gather(SHOWN, row, context.indices([0]), combine="multiply", broadcasts=True),
        ops.LatentAppend(row, heads, context.keys + 1),
    ]
    at, op = next((at, op) for at, op in enumerate(first) if isinstance(op, ops.Attention))
    if op.uses_positions:
        raise NotFusable("its sparse attention has ALiBi or a block pattern")
    pause = Pause(partial(_attend, spec, op, indexed), (spec.chosen + 1) * spec.group_size)
    return [*index, *first[:at], pause, *first[at:]], last
