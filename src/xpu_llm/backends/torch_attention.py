"""The ops that touch the cache, in plain PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import pages
from .ops import Attention, RopeAppend
from .step import Batch, KvPages, Step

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

    def heads_first(self, rows: Tensor, dim: int) -> Tensor:
        """A view of the group's rows of a buffer as [sequence, head, query, dim]."""
        return (
            rows[self.tokens]
            .unflatten(0, (-1, self.queries))
            .unflatten(2, (-1, dim))
            .swapaxes(1, 2)
        )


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


def _rotate_(heads: Tensor, op: RopeAppend, step: Step) -> Tensor:
    """`heads` is [token, head, dim]."""
    if op.angles is not None:
        cos, sin = step.buffers[op.angles][:, None].chunk(2, -1)
        rotating = heads[..., : op.angles.width]
        a, b = rotating.chunk(2, -1)
        rotating.copy_(torch.cat([a * cos - b * sin, a * sin + b * cos], -1))
    return heads


def keys_to_append(op: RopeAppend, step: Step) -> Tensor:
    """What the op is about to append, as [token, head, dim]."""
    heads = step.buffers[op.qkv].unflatten(1, (-1, op.heads.dim))
    return _rotate_(heads[:, op.heads.queries : -op.heads.keys].clone(), op, step)


def rope_append(op: RopeAppend, step: Step) -> None:
    heads, kv, qkv = op.heads, step.kv.layers[op.layer], step.buffers[op.qkv]
    _rotate_(qkv.unflatten(1, (-1, heads.dim))[:, : -heads.keys], op, step)
    for group in groups(step.batch):
        keys, values = group.heads_first(qkv[:, heads.query_width :], heads.dim).chunk(2, 1)
        where = group.where(kv, group.length - group.queries, group.length)
        pages.write(kv.keys, kv.key_scales, where, keys, kv.key_profile)
        pages.write(kv.values, kv.value_scales, where, values)


def key_range(op: Attention, kv: KvPages, group: Group, queries: range) -> range:
    """The keys that any of a group's `queries` may see."""
    past = group.length - group.queries
    begin = 0 if op.window is None else past + queries.start + 1 - op.window
    return range(max(begin, kv.first), past + queries.stop if op.causal else group.length)


def visibility(op: Attention, step: Step, group: Group, queries: range, keys: range) -> Tensor:
    """Which keys each query sees, as [sequence or 1, 1, query, key]."""
    device, past = step.buffers[op.output].device, group.length - group.queries
    place = torch.arange(past + queries.start, past + queries.stop, device=device)
    distance = place[:, None] - torch.arange(keys.start, keys.stop, device=device)
    seen = distance >= 0 if op.causal else torch.ones_like(distance, dtype=torch.bool)
    if op.window is not None:
        seen = seen & (distance < op.window)
    if step.mask is None:
        return seen[None, None]
    rows = slice(None) if step.mask.shape[1] == 1 else slice(queries.start, queries.stop)
    return (seen & step.mask[group.sequences, rows, keys.start : keys.stop])[:, None]


def visible_states(
    kv: KvPages, group: Group, keys: range, seen: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Keys and values as floats. Those that no query sees may hold anything, so are zeroed.

    The keys are as stored, without their profile.
    """
    where, unused = group.where(kv, keys.start, keys.stop), ~seen.any(2)[..., None]
    return (
        pages.read(kv.keys, kv.key_scales, where, dtype).masked_fill(unused, 0),
        pages.read(kv.values, kv.value_scales, where, dtype).masked_fill(unused, 0),
    )


def _running_softmax(op: Attention, step: Step, group: Group, queries: range, q: Tensor) -> Tensor:
    kv = step.kv.layers[op.layer]
    # A KV head's queries become rows of one matrix, so the head is never repeated.
    grouped = (op.heads.queries // op.heads.keys, len(queries))
    q = (q * op.scale).unflatten(1, (op.heads.keys, -1)).flatten(2, 3)
    output, total = torch.zeros_like(q), torch.zeros_like(q[..., :1])
    largest = torch.full_like(total, torch.finfo(q.dtype).min)
    all_keys = key_range(op, kv, group, queries)
    for first in range(0, len(all_keys), _KEY_CHUNK):
        keys = all_keys[first : first + _KEY_CHUNK]
        seen = visibility(op, step, group, queries, keys)
        k, v = visible_states(kv, group, keys, seen, q.dtype)
        scores = (q @ k.mT).unflatten(2, grouped).masked_fill(~seen[:, :, None], -torch.inf)
        scores = scores.flatten(2, 3)
        before, largest = largest, torch.maximum(largest, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - largest).exp(), (before - largest).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        output = output * shrink + weights @ v
    return (output / total.masked_fill(total == 0, 1)).unflatten(2, grouped).flatten(1, 2)


def attend(op: Attention, step: Step, attend_chunk: Any = _running_softmax) -> None:
    for group in groups(step.batch):
        q = group.heads_first(step.buffers[op.queries][:, : op.heads.query_width], op.heads.dim)
        if (profile := step.kv.layers[op.layer].key_profile) is not None:
            # The center adds the same to all of a query's scores, which the softmax ignores.
            q = (q.unflatten(1, (op.heads.keys, -1)) * profile[1, :, None, None]).flatten(1, 2)
        output = group.heads_first(step.buffers[op.output], op.heads.dim)
        for first in range(0, group.queries, _QUERY_CHUNK):
            queries = range(first, min(first + _QUERY_CHUNK, group.queries))
            rows = slice(queries.start, queries.stop)
            output[:, :, rows] = attend_chunk(op, step, group, queries, q[:, :, rows])
