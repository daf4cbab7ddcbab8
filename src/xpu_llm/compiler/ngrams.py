"""Per-layer embeddings of n-grams. Python hashes the ids, and gates and convolves the values."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import ops
from ..backends.ops import Buffer, Norm, Op
from ..backends.step import Step
from ..backends.torch_attention import Group, groups
from ..backends.torch_norm import normalize
from ..families.spec import NGramSpec, NotFusable
from ..kv.specs import RecurrentSpec
from . import segments
from .linears import Context, Lowered, lower_linears, rows_of
from .pauses import Pause, RunOp

IDS = Buffer("n-grams' ids", 1)
_LEAST_SCORE = 1e-6


def states_of(spec: NGramSpec) -> tuple[RecurrentSpec, RecurrentSpec]:
    channels, taps = spec.conv_weight.shape
    return (
        RecurrentSpec(1, spec.context, None, torch.int64),
        RecurrentSpec(channels, (taps - 1) * spec.dilation, None),
    )


def _groups(step: Step, device: torch.device) -> Iterator[tuple[Group, Any, Tensor | None]]:
    """Sequences of one size, their slots, and which of their new tokens the mask shows."""
    slots, mask = step.batch.slots, step.mask
    for group in groups(step.batch):
        own, new = group.sequences, slice(group.length - group.queries, group.length)
        shown = None if mask is None else mask[own, -1, new, None].to(device)
        yield group, own if slots is None else slots[own].to(device), shown


def _shifted_in(state: Tensor, slots: Any, new: Tensor, needed: int) -> Tensor:
    """Add [sequence, token, channel] to the state. Gives them after the `needed` earlier tokens."""
    held = state[slots].mT
    whole = torch.cat([held.to(new), new], 1)
    state[slots] = whole[:, new.shape[1] :].mT.to(state)
    return whole[:, held.shape[1] - needed :]


def _look_up(spec: NGramSpec, layer: int, output: Buffer, step: Step, run: RunOp) -> None:
    state, rows = step.kv.layers[layer].inputs, step.buffers[output]
    every, texts = step.buffers[IDS].to(state), []
    for group, slots, shown in _groups(step, state.device):
        ids = every[group.tokens].unflatten(0, (-1, group.queries))
        if (unfilled := state.shape[2] - (group.length - group.queries)) > 0:
            state[slots, :, :unfilled] = spec.padding_id
        ids = ids if shown is None else ids.where(shown, spec.padding_id)
        texts.append(_shifted_in(state, slots, ids, spec.context)[..., 0])
    # Each text starts with its own context, so they can all be one row.
    found = spec.embedding(torch.cat([text.flatten() for text in texts])[None], None)[0]
    parts = zip(found.split([text.numel() for text in texts]), texts, strict=True)
    own = [part.unflatten(0, text.shape)[:, spec.context :].flatten(0, 1) for part, text in parts]
    rows.copy_(torch.cat(own))
    run(step)


def _gate_and_convolve(
    spec: NGramSpec, layer: int, buffers: tuple[Buffer, ...], step: Step, run: RunOp
) -> None:
    """The result replaces the products of keys and queries."""
    run(step)
    products, value = (step.buffers[each] for each in buffers)
    width, state = value.shape[1], step.kv.layers[layer].inputs
    scores = products.unflatten(1, (-1, width)).sum(2, keepdim=True) / width**0.5
    gates = (scores.sign() * scores.abs().clamp(min=_LEAST_SCORE).sqrt()).sigmoid()
    torch.mul(gates, value[:, None], out=products.unflatten(1, (-1, width)))
    taps = spec.conv_weight.T.float().contiguous()
    for group, slots, shown in _groups(step, state.device):
        gated = products[group.tokens].unflatten(0, (-1, group.queries))
        if shown is not None:
            gated.masked_fill_(~shown, 0)
        normed = normalize(spec.conv_norm, gated, gates.shape[1])
        inputs = _shifted_in(state, slots, normed, (len(taps) - 1) * spec.dilation)
        total = inputs[:, : group.queries] * taps[0]
        for index, tap in enumerate(taps[1:], 1):
            total.addcmul_(inputs.narrow(1, index * spec.dilation, group.queries), tap)
        gated += F.silu(total, inplace=True)


def lower_ngrams(spec: NGramSpec, norm: Norm | None, context: Context) -> Lowered:
    """Its states come just before that of the layer's recurrent block."""
    streams, layer = context.hidden, context.recurrent
    found = Buffer("n-grams", segments.linear(spec.keys).columns)
    keys, queries = Buffer("n-grams' keys", streams.width), Buffer("spare streams", streams.width)
    value = Buffer("n-grams' value", rows_of(spec.value))
    count = streams.width // value.width
    if norm is not None:
        raise NotFusable("its n-gram block has a norm before it")
    first: list[Op] = [
        # First, so that a plan over several devices has brought its buffers here.
        ops.Normalize(spec.query_norm, streams, queries, groups=count),
        Pause(partial(_look_up, spec, layer - 2, found)),
        *lower_linears([spec.keys], found, keys),
        *lower_linears([spec.value], found, value),
        ops.Normalize(spec.key_norm, keys, keys, groups=count),
        Pause(partial(_gate_and_convolve, spec, layer - 1, (keys, value))),
        ops.Gather(queries, keys, context.indices([0]), combine="multiply"),
    ]
    return first, [ops.Mix(keys, None, streams)]
