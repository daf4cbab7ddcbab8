"""The ops with recurrent state, in plain PyTorch."""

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
        x = step.buffers[op.input][rows].narrow(1, op.first_column, op.output.width)
        x = x.unflatten(0, (-1, count))
        x = torch.cat([inputs[slots].float(), (x if shown is None else x.where(shown, 0)).mT], 2)
        inputs[slots] = x[..., -inputs.shape[2] :].to(inputs.dtype)
        windows = x[..., inputs.shape[2] - op.taps + 1 :].unfold(2, op.taps, 1)
        y = (windows * op.weight[:, None]).sum(3)
        y = y if op.bias is None else y + op.bias[:, None]
        step.buffers[op.output][rows] = activation(y).mT.flatten(0, 1)


def _between(log_decay: Tensor) -> Tensor:
    """The decay from each token to each later one, given [..., token, 1]."""
    # Summed afresh for each pair, since differences of one long sum would cancel.
    return (
        log_decay.expand(*log_decay.shape[:-1], log_decay.shape[-2])
        .tril(-1)
        .cumsum(-2)
        .exp()
        .tril()
    )


def _scan(
    layer: Any,
    slots: Any,
    size: int,
    advance: Callable[..., tuple[Tensor, Tensor]],
    *inputs: Tensor,
) -> Tensor:
    """`advance` takes the state and up to `size` tokens of each input, as [..., token, channel].

    It gives their outputs, and the state after them. `inputs` are [sequence, token, head, channel].
    """
    count, kept = inputs[0].shape[1], 0 if layer.history is None else len(layer.history)
    state, outputs = layer.matrices[slots], []
    recorded = range(max(count - kept, 0), count)
    for first, end in pairwise([*range(0, recorded.start, size), *recorded, count]):
        if first in recorded:
            layer.history[kept - count + first][slots] = state
        output, state = advance(state, *(x[:, first:end].transpose(1, 2) for x in inputs))
        outputs.append(output.transpose(1, 2))
    layer.matrices[slots] = state
    return torch.cat(outputs, 1)


def _delta_chunk(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, beta, log_decay = inputs
    if log_decay.shape[-1] > 1:
        # One token, whose rows each have a decay.
        state, log_decay = state * log_decay.mT.exp(), torch.zeros_like(beta)
    between, from_start = _between(log_decay), log_decay.cumsum(-2).exp()
    earlier = (beta * between * (k @ k.mT)).tril(-1)
    wanted = beta * (v - from_start * (k @ state))
    deltas = wanted
    if q.shape[-2] > 1:
        deltas = torch.linalg.solve_triangular(earlier, wanted, upper=False, unitriangular=True)
    output = from_start * (q @ state) + (between * (q @ k.mT)) @ deltas
    return output, from_start[..., -1:, :] * state + (k.mT * between[..., -1:, :]) @ deltas


def delta_rule(op: ops.DeltaRule, step: Step) -> None:
    layer, heads = step.kv.layers[op.layer], op.heads
    key_width, rate = heads.keys * heads.key_dim, op.a_log.float().exp()[:, None]
    for rows, slots, count, shown in _groups(step):
        qkv, gates = (step.buffers[x][rows].unflatten(0, (-1, count)) for x in (op.qkv, op.gates))
        q, k, v = qkv.split([key_width, key_width, heads.value_width], 2)
        q, k = (x.unflatten(2, (heads.keys, -1)) for x in (q, k))
        q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(heads.values // heads.keys, 2) for x in (q, k))
        b, a = (gates if shown is None else gates.where(shown, 0)).tensor_split([heads.values], 2)
        a = (a + op.dt_bias).unflatten(2, (heads.values, -1))
        log_decay = (
            op.lowest_decay * (rate * a).sigmoid() if op.lowest_decay else -rate * F.softplus(a)
        )
        q, v = q / heads.key_dim**0.5, v.unflatten(2, (heads.values, -1))
        beta, size = op.beta_scale * b.sigmoid()[..., None], 1 if op.decays_rows else _CHUNK_TOKENS
        output = _scan(layer, slots, size, _delta_chunk, q, k, v, beta, log_decay)
        step.buffers[op.output][rows] = output.flatten(2).flatten(0, 1)


def _mamba_chunk(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    x, b, c, log_decay = inputs
    between, from_start = _between(log_decay), log_decay.cumsum(-2).exp()
    output = from_start * (c @ state.mT) + (between * (c @ b.mT)) @ x
    return output, from_start[..., -1:, :] * state + (x.mT * between[..., -1:, :]) @ b


def selective_scan(op: ops.SelectiveScan, step: Step) -> None:
    layer, heads = step.kv.layers[op.layer], op.heads
    for rows, slots, count, shown in _groups(step):
        given = step.buffers[op.xbc][rows], step.buffers[op.steps][rows, -heads.count :]
        xbc, dt = (each.unflatten(0, (-1, count)) for each in given)
        xbc, dt = (each if shown is None else each.where(shown, 0) for each in (xbc, dt))
        x = xbc[..., : heads.width].unflatten(2, (heads.count, -1))
        shared = xbc[..., heads.width :].unflatten(2, (2, heads.groups, -1))
        b, c = shared.repeat_interleave(heads.count // heads.groups, 3).unbind(2)
        dt = F.softplus(dt + op.dt_bias)[..., None]
        log_decay = -op.a_log.float().exp()[:, None] * dt
        output = _scan(layer, slots, _CHUNK_TOKENS, _mamba_chunk, dt * x, b, c, log_decay)
        step.buffers[op.output][rows] = (output + op.skip[:, None] * x).flatten(2).flatten(0, 1)
