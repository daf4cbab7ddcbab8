"""Linears and attention over many tokens, through PyTorch, whose oneDNN uses the XMX units."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops, torch_attention, torch_backend
from ..step import Step
from .kernels import KernelSet

# Dequantizing moves about as many bytes as eight passes of the GEMV, which serve this many tokens.
MOST_GEMV_TOKENS = 64
# The attention kernel reads the cache once for each query.
MOST_KERNEL_QUERIES = 16
# 32 MB in 16 bits.
_SLAB_ELEMENTS = 1 << 24


def is_better_for(op: ops.Op, step: Step) -> bool:
    if isinstance(op, ops.Linear):
        return step.batch.tokens > MOST_GEMV_TOKENS
    return isinstance(op, ops.Attention) and max(step.batch.query_counts) > MOST_KERNEL_QUERIES


def run(op: ops.Op, step: Step, kernels: KernelSet) -> None:
    with torch.no_grad(), torch.autocast(kernels.device.type, enabled=False):
        if isinstance(op, ops.Linear):
            _linear(op, step, kernels)
        else:
            assert isinstance(op, ops.Attention)
            torch_attention.attend(op, step, _attend_chunk)


def _linear(op: ops.Linear, step: Step, kernels: KernelSet) -> None:
    dtype = step.dtype if step.dtype in (torch.float16, torch.bfloat16) else torch.float32

    def multiply(x: Tensor, segment: ops.Segment) -> Tensor:
        x = x.to(dtype)
        if segment.data.dtype == dtype and segment.column_scale is None:
            return (x @ segment.data.T).float()
        # The column scales go into the weights: in the input, they could overflow float16.
        slabs = torch_backend.slabs(segment, _SLAB_ELEMENTS)
        return torch.cat([x @ kernels.decode(slab, dtype).T for slab in slabs], -1).float()

    x = torch_backend.normalize(op.norm, step.buffers[op.input])
    torch_backend.linear(op, x, step.buffers[op.output], multiply)


def _attend_chunk(
    op: ops.Attention, step: Step, group: torch_attention.Group, queries: range, q: Tensor
) -> Tensor:
    kv = step.kv.layers[op.layer]
    keys = torch_attention.key_range(op, kv, group, queries)
    seen = torch_attention.visibility(op, step, group, queries, keys)
    k, v = torch_attention.visible_states(kv, group, keys, seen, step.dtype)
    # What SDPA gives for a query that sees nothing depends on its backend.
    blind = ~seen.any(-1, keepdim=True)
    out = F.scaled_dot_product_attention(
        q.to(step.dtype), k, v, seen | blind, scale=op.scale, enable_gqa=True
    )
    return out.masked_fill(blind, 0)
