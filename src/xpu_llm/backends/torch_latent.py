"""The ops of MLA, in plain PyTorch."""

import torch
from torch import Tensor

from . import pages
from .ops import Attention, Heads, LatentAppend, LatentAttention
from .step import Step
from .torch_attention import Group, groups, key_range, visibility

# Scores exist for this many queries and keys at a time, in every head.
_QUERY_CHUNK = 64
_KEY_CHUNK = 2048


def keys_to_append(op: LatentAppend, step: Step) -> Tensor:
    """What the op is about to append as the cache's keys, as [token, 1, dim]."""
    return step.buffers[op.input][:, None, : op.heads.latent_dim]


def append(op: LatentAppend, step: Step) -> None:
    kv, latents = step.kv.layers[op.layer], keys_to_append(op, step)
    rotary = step.buffers[op.input][:, None, op.heads.latent_dim :]
    for group in groups(step.batch):
        where = group.where(kv, group.length - group.queries, group.length)
        pages.write(kv.keys, kv.key_scales, where, group.heads_first(latents), kv.key_profile)
        pages.write(kv.values, kv.value_scales, where, group.heads_first(rotary))


def _attend_chunk(
    op: LatentAttention, step: Step, group: Group, queries: range, q: Tensor, dtype: torch.dtype
) -> Tensor:
    kv, width = step.kv.layers[op.layer], op.heads.latent_dim
    causal = Attention(op.queries, op.output, Heads(op.heads.queries, 1, width), op.layer, 1)
    output = torch.zeros_like(q[..., :width])
    total = torch.zeros_like(q[..., :1])
    largest = torch.full_like(total, torch.finfo(q.dtype).min)
    all_keys = key_range(causal, kv, group, queries)
    for first in range(0, len(all_keys), _KEY_CHUNK):
        keys = all_keys[first : first + _KEY_CHUNK]
        seen, where = (
            visibility(causal, step, group, queries, keys),
            group.where(kv, keys.start, keys.stop),
        )
        latents = pages.read(kv.keys, kv.key_scales, where, dtype, kv.key_profile)
        k = torch.cat([latents, pages.read(kv.values, kv.value_scales, where, dtype)], -1)
        # Those that no query sees may hold anything.
        k = k.masked_fill(~seen.any(2)[..., None], 0)[:, 0]
        scores = (q.to(dtype).flatten(1, 2) @ k.mT).float().unflatten(1, q.shape[1:3])
        scores = scores.masked_fill(~seen, -torch.inf)
        before, largest = largest, torch.maximum(largest, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - largest).exp(), (before - largest).exp()
        sums = weights.sum(-1, keepdim=True)
        # As a mean, which cannot overflow float16.
        means = (weights / sums.clamp_min(1e-30)).to(dtype).flatten(1, 2) @ k[..., :width]
        total, output = total * shrink + sums, output * shrink + means.view_as(output) * sums
    return output / total.masked_fill(total == 0, 1)


def attend(op: LatentAttention, step: Step, dtype: torch.dtype = torch.float32) -> None:
    """It multiplies in `dtype`."""
    absorbed, queries, result = (
        step.buffers[each].unflatten(1, (op.heads.queries, -1))
        for each in (op.absorbed, op.queries, op.output)
    )
    whole = torch.cat([absorbed, queries[..., -op.heads.rope_dim :]], -1) * op.scale
    if op.query_scales is not None:
        whole = whole * step.buffers[op.query_scales][:, None]
    for group in groups(step.batch):
        q, output = group.heads_first(whole), group.heads_first(result)
        for first in range(0, group.queries, _QUERY_CHUNK):
            own = range(first, min(first + _QUERY_CHUNK, group.queries))
            rows = slice(own.start, own.stop)
            output[:, :, rows] = _attend_chunk(op, step, group, own, q[:, :, rows], dtype)
