"""The ops that touch the cache, in plain PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import pages
from .ops import Attention, Heads, Norm, RopeAppend, Rotate
from .step import Batch, KvPages, Step
from .torch_norm import normalize

# Scores exist for this many queries and keys at a time.
_QUERY_CHUNK = 256
_KEY_CHUNK = 1024


@dataclass(frozen=True)
class Group:
    """Sequences of one size, which can be worked on as one tensor."""

    sequences: slice
    tokens: slice
    queries: int
    length: int
    page_list: Tensor | None

    def where(self, kv: KvPages, begin: int, end: int) -> Any:
        """An index for keys `begin` to `end` that gives [sequence, head, key]."""
        if self.page_list is None:
            return self.sequences, slice(None), slice(begin - kv.first, end - kv.first)
        _, heads, page_size, _ = kv.keys.shape
        stored = torch.arange(begin - kv.first, end - kv.first, device=kv.keys.device)
        head = torch.arange(heads, device=kv.keys.device)
        return self.page_list[stored // page_size][None, None], head[:, None], stored % page_size

    def heads_first(self, heads: Tensor) -> Tensor:
        """A view of the group's part of [token, head, dim] as [sequence, head, query, dim]."""
        return heads[self.tokens].unflatten(0, (-1, self.queries)).swapaxes(1, 2)


def groups(batch: Batch) -> Iterator[Group]:
    if batch.starts is None:
        everything = slice(batch.sequences), slice(batch.tokens)
        yield Group(*everything, batch.query_counts[0], batch.key_counts[0], None)
        return
    first = 0
    for i, (queries, length) in enumerate(zip(batch.query_counts, batch.key_counts, strict=True)):
        page_list = None if batch.block_table is None else batch.block_table[i].long()
        if queries:
            yield Group(slice(i, i + 1), slice(first, first + queries), queries, length, page_list)
        first += queries


def places(batch: Batch, device: torch.device) -> Tensor:
    """Each token's index in its sequence."""
    counts = zip(batch.query_counts, batch.key_counts, strict=True)
    return torch.cat(
        [torch.arange(keys - queries, keys, device=device) for queries, keys in counts]
    )


def _queries_in(rows: Tensor, heads: Heads) -> Tensor:
    """A view, as [token, KV head, its query, dim]."""
    if heads.grouped:
        return rows[:, : heads.qkv_width].unflatten(1, (heads.keys, -1, heads.dim))[:, :, :-2]
    return rows[:, : heads.query_width].unflatten(1, (heads.keys, -1, heads.dim))


def _states_in(rows: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Views of the keys and of the values, as [token, head, dim]."""
    if heads.grouped:
        return rows.unflatten(1, (heads.keys, -1, heads.dim))[:, :, -2:].unbind(2)
    return rows[:, heads.query_width :].unflatten(1, (2, -1, heads.dim)).unbind(1)


def _rotated(heads: Tensor, norm: Norm | None, op: RopeAppend | Rotate, step: Step) -> Tensor:
    """`heads` is [token, head, dim]."""
    heads = normalize(norm, heads)
    if op.angles is None:
        return heads
    cos, sin = step.buffers[op.angles][:, None].chunk(2, -1)
    shape, axis = ((-1, 2), -1) if op.interleaved else ((2, -1), -2)
    a, b = heads[..., : op.angles.width].unflatten(-1, shape).unbind(axis)
    axis = -2 if isinstance(op, Rotate) and op.separates else axis
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned, heads[..., op.angles.width :]], -1)


def rotate(op: Rotate, step: Step) -> None:
    heads = step.buffers[op.output][:, : op.count * op.dim].unflatten(1, (-1, op.dim))
    heads[..., op.skipped :] = _rotated(heads[..., op.skipped :], op.norm, op, step)


def keys_to_append(op: RopeAppend, step: Step) -> Tensor:
    """What the op is about to append, as [token, head, dim]."""
    return _rotated(_states_in(step.buffers[op.qkv], op.heads)[0], op.key_norm, op, step)


def rope_append(op: RopeAppend, step: Step) -> None:
    kv, qkv = step.kv.layers[op.layer], step.buffers[op.qkv]
    queries = _queries_in(qkv, op.heads)
    rotated = _rotated(queries.flatten(1, 2), op.query_norm, op, step)
    if op.query_scales is not None:
        rotated = rotated * step.buffers[op.query_scales][:, None]
    queries.copy_(rotated.reshape(queries.shape))
    keys, values = keys_to_append(op, step), _states_in(qkv, op.heads)[1]
    for group in groups(step.batch):
        where = group.where(kv, group.length - group.queries, group.length)
        pages.write(kv.keys, kv.key_scales, where, group.heads_first(keys), kv.key_profile)
        pages.write(kv.values, kv.value_scales, where, group.heads_first(values))


def key_range(op: Attention, kv: KvPages, group: Group, queries: range) -> range:
    """The keys that any of a group's `queries` may see."""
    past = group.length - group.queries
    begin = 0 if op.window is None else past + queries.start + 1 - op.window
    return range(max(begin, kv.first), past + queries.stop if op.causal else group.length)


def _positions(step: Step, group: Group, queries: range, keys: range, device: Any) -> list[Tensor]:
    """Those of the queries as [sequence or 1, 1, query, 1], and of the keys as [.., 1, 1, key]."""
    past, given = group.length - group.queries, step.key_positions
    every = (
        torch.arange(group.length, device=device)[None] if given is None else given[group.sequences]
    )
    return [
        every[:, None, past + queries.start : past + queries.stop, None],
        every[:, None, None, keys.start : keys.stop],
    ]


def visibility(op: Attention, step: Step, group: Group, queries: range, keys: range) -> Tensor:
    """Which keys each query sees, as [sequence or 1, head or 1, query, key]."""
    device, past = step.buffers[op.output].device, group.length - group.queries
    place = torch.arange(past + queries.start, past + queries.stop, device=device)
    distance = place[:, None] - torch.arange(keys.start, keys.stop, device=device)
    seen = distance >= 0 if op.causal else torch.ones_like(distance, dtype=torch.bool)
    if op.window is not None:
        seen = seen & (distance < op.window)
    seen = seen[None, None]
    if step.mask is not None:
        rows = slice(None) if step.mask.shape[1] == 1 else slice(queries.start, queries.stop)
        seen = seen & step.mask[group.sequences, None, rows, keys.start : keys.stop]
    if (pattern := op.blocks) is not None:
        own, other = (
            each // pattern.size for each in _positions(step, group, queries, keys, device)
        )
        head = torch.arange(op.heads.queries, device=device)[:, None, None]
        phase = (pattern.first_head + head) * pattern.head_step + 1
        is_vertical = (other + phase) % pattern.stride == 0
        seen = seen & ((own - other < pattern.local) | is_vertical)
    return seen


def visible_states(
    kv: KvPages, group: Group, keys: range, seen: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Keys and values as floats. Those that no query sees may hold anything, so are zeroed.

    The keys are as stored, without their profile.
    """
    used = seen.any(2)
    if used.shape[1] > 1:
        used = used.unflatten(1, (kv.keys.shape[1], -1)).any(2)
    where, unused = group.where(kv, keys.start, keys.stop), ~used[..., None]
    return (
        pages.read(kv.keys, kv.key_scales, where, dtype).masked_fill(unused, 0),
        pages.read(kv.values, kv.value_scales, where, dtype).masked_fill(unused, 0),
    )


def for_stored_keys(q: Tensor, kv: KvPages) -> Tensor:
    """Queries whose scores lack only what the keys' center adds, the same to all of a query's."""
    if kv.key_profile is None:
        return q
    spreads = kv.key_profile[1]
    return (q.unflatten(1, (len(spreads), -1)) * spreads[:, None, None]).flatten(1, 2)


def online_softmax(op: Attention, step: Step, group: Group, queries: range, q: Tensor) -> Tensor:
    kv = step.kv.layers[op.layer]

    def times(rows: Tensor, matrix: Tensor) -> Tensor:
        # A KV head's queries become rows of one matrix, so the head is never repeated.
        grouped = rows.reshape(len(rows), op.heads.keys, -1, rows.shape[-1])
        return (grouped @ matrix).view(*rows.shape[:-1], -1)

    q, shift = q * op.scale, torch.zeros_like(q[..., :1])
    if kv.key_profile is not None and (op.softcap or op.sinks is not None):
        shift = times(q, kv.key_profile[0, ..., None])
    q = for_stored_keys(q, kv)
    output, total = torch.zeros_like(q), torch.zeros_like(shift)
    largest = torch.full_like(total, torch.finfo(q.dtype).min)
    if op.sinks is not None:
        largest, total = torch.maximum(largest, op.sinks[:, None, None]), total + 1
    all_keys = key_range(op, kv, group, queries)
    for first in range(0, len(all_keys), _KEY_CHUNK):
        keys = all_keys[first : first + _KEY_CHUNK]
        seen = visibility(op, step, group, queries, keys)
        k, v = visible_states(kv, group, keys, seen, q.dtype)
        scores = times(q, k.mT) + shift
        if op.softcap:
            scores = (scores / op.softcap).tanh() * op.softcap
        if op.slopes is not None:
            own, other = _positions(step, group, queries, keys, q.device)
            scores = scores - op.slopes.float()[:, None, None] * (own - other)
        scores = scores.masked_fill(~seen, -torch.inf)
        before, largest = largest, torch.maximum(largest, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - largest).exp(), (before - largest).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        output = output * shrink + times(weights, v)
    return output / total.masked_fill(total == 0, 1)


def attend(op: Attention, step: Step, attend_chunk: Any = online_softmax) -> None:
    all_queries = _queries_in(step.buffers[op.queries], op.heads).flatten(1, 2)
    for group in groups(step.batch):
        q = group.heads_first(all_queries)
        output = group.heads_first(step.buffers[op.output].unflatten(1, (-1, op.heads.dim)))
        for first in range(0, group.queries, _QUERY_CHUNK):
            queries = range(first, min(first + _QUERY_CHUNK, group.queries))
            rows = slice(queries.start, queries.stop)
            output[:, :, rows] = attend_chunk(op, step, group, queries, q[:, :, rows])
