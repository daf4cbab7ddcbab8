"""Linears and attention over many tokens, through PyTorch, whose oneDNN uses the XMX units."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops, torch_attention, torch_backend, torch_latent
from ..step import Step
from ..torch_norm import normalize
from .kernels import KernelSet

# Dequantizing moves about as many bytes as eight passes of the GEMV, which serve this many tokens.
MOST_GEMV_TOKENS = 64
# The attention kernel reads the cache once for each query.
MOST_KERNEL_QUERIES = 16
# For each expert, on average. The GEMV passes over an expert once for each token that chose it.
MOST_GEMV_CHOICES = 16
# 32 MB in 16 bits.
_SLAB_ELEMENTS = 1 << 24


def is_better_for(op: ops.Op, step: Step) -> bool:
    if isinstance(op, ops.Linear):
        return step.batch.tokens > MOST_GEMV_TOKENS
    if isinstance(op, ops.ExpertLinear):
        choices = step.batch.tokens * op.chosen
        is_crowded = choices > MOST_GEMV_CHOICES * len(op.experts.data)
        return is_crowded and step.batch.tokens > MOST_GEMV_TOKENS
    attends = isinstance(op, ops.Attention | ops.LatentAttention)
    return attends and max(step.batch.query_counts) > MOST_KERNEL_QUERIES


def run(op: ops.Op, step: Step, kernels: KernelSet) -> None:
    with torch.no_grad(), torch.autocast(kernels.device.type, enabled=False):
        dtype = step.dtype if step.dtype in (torch.float16, torch.bfloat16) else torch.float32
        multiply = partial(_multiply, kernels, dtype)
        if isinstance(op, ops.Linear):
            x = normalize(op.norm, step.buffers[op.input])
            torch_backend.linear(op, x, step.buffers[op.output], multiply)
        elif isinstance(op, ops.ExpertLinear):
            torch_backend.expert_linear(op, step.buffers, multiply)
        elif isinstance(op, ops.LatentAttention):
            torch_latent.attend(op, step, dtype)
        else:
            assert isinstance(op, ops.Attention)
            is_plain = op.softcap is op.sinks is op.slopes is None
            chunk = _attend_chunk if is_plain else torch_attention.online_softmax
            torch_attention.attend(op, step, chunk)


def _multiply(kernels: KernelSet, dtype: torch.dtype, x: Tensor, segment: ops.Segment) -> Tensor:
    x = x.to(dtype)
    if segment.data.dtype == dtype and segment.column_scale is None:
        return (x @ segment.data.T).float()

    # The column scales go into the weights: in the input, they could overflow float16.
    def decoded(slab: ops.Segment) -> Tensor:
        return kernels.decode(replace(slab, data=slab.data.contiguous()), dtype)

    slabs = torch_backend.slabs(segment, _SLAB_ELEMENTS)
    return torch.cat([x @ decoded(slab).T for slab in slabs], -1).float()


def _attend_chunk(
    op: ops.Attention, step: Step, group: torch_attention.Group, queries: range, q: Tensor
) -> Tensor:
    kv = step.kv.layers[op.layer]
    keys = torch_attention.key_range(op, kv, group, queries)
    seen = torch_attention.visibility(op, step, group, queries, keys)
    k, v = torch_attention.visible_states(kv, group, keys, seen, step.dtype)
    if op.blocks is not None:
        k, v, seen = _without_unseen(k, v, seen.expand(len(q), -1, -1, -1))
    q = torch_attention.for_stored_keys(q, kv).to(step.dtype)
    # What SDPA gives for a query that sees nothing depends on its backend.
    blind = ~seen.any(-1, keepdim=True)
    out = F.scaled_dot_product_attention(q, k, v, seen | blind, scale=op.scale, enable_gqa=True)
    return out.masked_fill(blind, 0)


def _without_unseen(k: Tensor, v: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each query head, the keys that it sees. A prompt can afford the wait to count them."""
    used = seen.any(2)
    kept = used.byte().argsort(dim=2, descending=True, stable=True)[
        ..., : int(used.sum(2).max()) or 1
    ]
    sequences, heads = (torch.arange(size, device=k.device) for size in used.shape[:2])
    where = sequences[:, None, None], heads[:, None] // (len(heads) // k.shape[1]), kept
    return k[where], v[where], seen.take_along_dim(kept[:, :, None], 3)
