"""The ops of a gated delta net, in plain PyTorch."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import ops
from .step import Step
from .torch_attention import groups

_CHUNK_TOKENS = 64


def _groups(step: Step) -> Iterator[tuple[slice, Any, int, Tensor | None]]:
    """Sequences of one size: their rows, slots and length, and which tokens the mask shows."""
    slots, mask = step.batch.slots, step.mask
    for group in groups(step.batch):
        own, new = group.sequences, slice(group.length - group.queries, group.length)
        shown = None if mask is None else mask[own, -1, new, None]
        yield group.tokens, own if slots is None else slots[own], group.queries, shown


def causal_conv(op: ops.CausalConv, step: Step, activation: Callable[[Tensor], Tensor]) -> None:
    inputs = step.kv.layers[op.layer].inputs
    for rows, slots, count, shown in _groups(step):
        x = step.buffers[op.input][rows, : op.output.width].unflatten(0, (-1, count))
        x = torch.cat([inputs[slots].float(), (x if shown is None else x.where(shown, 0)).mT], 2)
        inputs[slots] = x[..., -inputs.shape[2] :].to(inputs.dtype)
        windows = x[..., inputs.shape[2] - op.taps + 1 :].unfold(2, op.taps, 1)
        y = (windows * op.weight[:, None]).sum(3)
        step.buffers[op.output][rows] = activation(y).mT.flatten(0, 1)


def _chunk(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of a few tokens, and the state after them. Inputs are [..., token, channel]."""
    q, k, v, beta, log_decay = inputs
    # Summed afresh for each pair, since differences of one long sum would cancel.
    between = log_decay.expand(*q.shape[:-1], q.shape[-2]).tril(-1).cumsum(-2).exp().tril()
    from_start = log_decay.cumsum(-2).exp()
    earlier = (beta * between * (k @ k.mT)).tril(-1)
    wanted = beta * (v - from_start * (k @ state))
    deltas = wanted
    if q.shape[-2] > 1:
        deltas = torch.linalg.solve_triangular(earlier, wanted, upper=False, unitriangular=True)
    output = from_start * (q @ state) + (between * (q @ k.mT)) @ deltas
    return output, from_start[..., -1:, :] * state + (k.mT * between[..., -1:, :]) @ deltas


def delta_rule(op: ops.DeltaRule, step: Step) -> None:
    layer, heads = step.kv.layers[op.layer], op.heads
    kept, key_width = 0 if layer.history is None else len(layer.history), heads.keys * heads.key_dim
    for rows, slots, count, shown in _groups(step):
        qkv, gates = (step.buffers[x][rows].unflatten(0, (-1, count)) for x in (op.qkv, op.gates))
        q, k, v = qkv.split([key_width, key_width, heads.value_width], 2)
        q, k = (x.unflatten(2, (heads.keys, -1)) for x in (q, k))
        q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(heads.values // heads.keys, 2) for x in (q, k))
        b, a = (gates if shown is None else gates.where(shown, 0)).chunk(2, 2)
        log_decay = -op.a_log.float().exp() * F.softplus(a + op.dt_bias)
        inputs = q / heads.key_dim**0.5, k, v.unflatten(2, (heads.values, -1))
        inputs += b.sigmoid()[..., None], log_decay[..., None]  # type: ignore[assignment]

        state, outputs = layer.matrices[slots], []
        recorded = range(max(count - kept, 0), count)
        for first, end in pairwise([*range(0, recorded.start, _CHUNK_TOKENS), *recorded, count]):
            if first in recorded:
                layer.history[kept - count + first][slots] = state
            output, state = _chunk(state, *(x[:, first:end].transpose(1, 2) for x in inputs))
            outputs.append(output.transpose(1, 2))
        layer.matrices[slots] = state
        step.buffers[op.output][rows] = torch.cat(outputs, 1).flatten(2).flatten(0, 1)
