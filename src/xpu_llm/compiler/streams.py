"""A residual of several streams, and the connections between it and a block, as ops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..backends import ops
from ..backends.ops import Buffer, Norm, Op
from ..families.spec import AltUp, Connection, HyperConnection, NotFusable, Streams, Tap
from . import segments
from .linears import Context, lower_linears, rows_of

Ends = tuple[list[Op], list[Op]]
"""The ops before a block, and those after it."""

# An epsilon that only keeps zeros from becoming NaN.
TINY = 1e-30
# A long sum is first made into this many, side by side.
_LANES = 64


@dataclass(frozen=True)
class _Streams(Buffer):
    one: Buffer


def all_of(one: Buffer, count: int) -> Buffer:
    return _Streams("streams", count * one.width, one)


def one_of(streams: Buffer) -> Buffer:
    if not isinstance(streams, _Streams):
        raise NotFusable("a block has a connection, and no streams to connect to")
    return streams.one


def _spare(streams: Buffer) -> tuple[Buffer, Buffer]:
    return Buffer("spare streams", streams.width), Buffer("more spare streams", streams.width)


def means(source: Buffer, target: Buffer, context: Context) -> list[Op]:
    """Of equal runs. In a `Linear`, a GPU would add them up in 16 bits, which can overflow."""
    width = source.width // target.width
    lanes = Buffer("sums by lane", target.width * math.gcd(width, _LANES))
    op_list: list[Op] = []
    for whole, sums in ((source, lanes), (lanes, target)):
        if target.width > 1:
            # A mix adds up whole vectors, so each needs a part of every run.
            run, part = whole.width // target.width, sums.width // target.width
            starts = [
                at + first for at in range(0, run, part) for first in range(0, whole.width, run)
            ]
            turns = Buffer("runs in turns", whole.width)
            op_list.append(ops.Gather(whole, turns, context.indices(starts)))
            whole = turns
        op_list.append(ops.Mix(whole, None, sums, scale=sums.width / whole.width))
    return op_list


def _tile(one: Buffer, every: Buffer, context: Context) -> ops.Gather:
    return ops.Gather(one, every, context.indices([0] * (every.width // one.width)))


def _weigh(weights: Buffer, every: Buffer, columns: Sequence[int], context: Context) -> ops.Gather:
    """Multiply equal runs of `every` by one of these columns each."""
    return ops.Gather(weights, every, context.indices(columns), "none", "multiply", True)


def _hyper_connection(spec: HyperConnection, one: Buffer, result: Buffer, context: Context) -> Ends:
    streams, (normed, spare) = context.hidden, _spare(context.hidden)
    count, low = streams.width // one.width, Buffer("connection's rank", rows_of(spec.down))
    linears = [spec.down] if spec.injection is None else [spec.down, spec.injection]
    both = Buffer("connection's rank and injection", sum(map(rows_of, linears)))
    read: list[Op] = [
        ops.Normalize(spec.norm, streams, normed, groups=count),
        *lower_linears(linears, normed, both),
        ops.Scale(both, scale=1 / count),
        ops.Gather(both, low, context.indices([0]), "silu"),
        *lower_linears([spec.up], low, spare),
        ops.Gather(spare, normed, context.indices([0]), "sigmoid", "multiply"),
        ops.Mix(normed, None, one, scale=1 / count),
    ]
    weigh = _weigh(both, spare, range(low.width, both.width), context)
    return read, [
        _tile(result, spare, context),
        replace(weigh, activation="sigmoid"),
        ops.Mix(spare, None, streams, adds=True, scale=2),
    ]


def _coefficients(
    spec: AltUp, linear: nn.Module, source: Buffer, target: Buffer, context: Context
) -> list[Op]:
    """The kernels have no tanh(x), which is sigmoid(2x) - sigmoid(-2x)."""
    logits = Buffer("modalities", rows_of(spec.router))
    halves = Buffer("modalities' halves", 2 * logits.width)
    return [
        *lower_linears([spec.router], source, logits, spec.norm),
        _tile(logits, halves, context),
        ops.Scale(halves, context.floats([2, -2]), spec.router_scale),
        ops.Gate(halves, halves, "sigmoid"),
        ops.Scale(halves, context.floats([1, -1])),
        ops.Mix(halves, None, logits),
        *lower_linears([linear], logits, target),
    ]


def _altup(spec: AltUp, one: Buffer, result: Buffer, context: Context) -> Ends:
    streams, (spare, _) = context.hidden, _spare(context.hidden)
    count = streams.width // one.width
    mix, gains = Buffer("prediction", count**2), Buffer("correction", count)
    terms = Buffer("prediction's terms", count * streams.width)
    pairs = [(source, target) for source in range(count) for target in range(count)]
    active = ops.Gather(streams, one, context.indices([spec.active * one.width]))
    read: list[Op] = [
        active,
        *_coefficients(spec, spec.prediction, one, mix, context),
        ops.Gather(streams, terms, context.indices([source * one.width for source, _ in pairs])),
        _weigh(mix, terms, [target * count + source for source, target in pairs], context),
        ops.Mix(terms, None, streams, adds=True),
        replace(active),
    ]
    return read, [
        *_coefficients(spec, spec.correction, result, gains, context),
        replace(active),
        ops.Mix(one, None, result, adds=True, scale=-1),
        _tile(result, spare, context),
        ops.Mix(spare, None, streams, adds=True),
        _weigh(gains, spare, range(count), context),
        ops.Mix(spare, None, streams, adds=True),
    ]


def _tap(spec: Tap, one: Buffer, result: Buffer, context: Context) -> Ends:
    streams, (spare, _) = context.hidden, _spare(context.hidden)
    read: list[Op] = [ops.Gather(streams, one, context.indices([spec.source * one.width]))]
    if spec.scales is not None:
        read.append(ops.Scale(one, spec.scales))
    shares = [index in spec.targets for index in range(streams.width // one.width)]
    return read, [
        _tile(result, spare, context),
        ops.Scale(spare, context.floats(shares)),
        ops.Mix(spare, None, streams, adds=True),
    ]


def connect(spec: Connection, one: Buffer, result: Buffer, context: Context) -> Ends:
    """From the streams to the `one` vector that a block reads, and from its `result` back."""
    if isinstance(spec, HyperConnection):
        return _hyper_connection(spec, one, result, context)
    if isinstance(spec, AltUp):
        return _altup(spec, one, result, context)
    return _tap(spec, one, result, context)


def _projected(
    spec: Streams, linears: Sequence[nn.Module], one: Buffer, target: Buffer, context: Context
) -> list[Op]:
    """Each stream but the first through its linear, and then scaled to the first's magnitude."""
    streams, (spare, _) = context.hidden, _spare(context.hidden)
    magnitudes = Buffer("magnitudes", spec.count)
    op_list: list[Op] = [ops.Mix(streams, None, spare)]
    for index, linear in enumerate(linears, 1):
        op_list.append(ops.Gather(streams, one, context.indices([index * one.width])))
        op_list += lower_linears([linear], one, spare, first_column=index * one.width)
    op_list += [
        ops.Normalize(Norm("rms", TINY), spare, target, groups=spec.count),
        # A vector's magnitude is the mean of its product with its own norm.
        ops.Gather(target, spare, context.indices([0]), combine="multiply"),
        *means(spare, magnitudes, context),
        _weigh(magnitudes, target, [0], context),
    ]
    if spec.least_magnitude:
        floors = [TINY**0.5, *[spec.least_magnitude] * len(linears)]
        op_list += [
            ops.Scale(magnitudes, 1 / context.floats(floors)),
            ops.Gate(magnitudes, magnitudes, "none", limit=1),
            _weigh(magnitudes, target, range(spec.count), context),
        ]
    return op_list


def _context(
    spec: Streams, one: Buffer, linears: Sequence[nn.Module], device: torch.device
) -> Context:
    """On the device of these weights, if there are any."""
    device = segments.linear(linears[0]).data.device if linears else device
    return Context(all_of(one, spec.count), device)


def spread(spec: Streams, one: Buffer, device: torch.device) -> tuple[list[Op], torch.device]:
    """From the embedding to the streams, and where that runs."""
    context = _context(spec, one, spec.projections, device)
    op_list: list[Op] = [_tile(one, context.hidden, context)]
    if spec.projections:
        op_list += _projected(spec, spec.projections, one, context.hidden, context)
    return op_list, context.device


def merge(spec: Streams, one: Buffer, device: torch.device) -> tuple[list[Op], torch.device]:
    """From the streams back to one vector, and where that runs."""
    if spec.mixer is not None:
        context = _context(spec, one, [spec.mixer.down], device)
        return _hyper_connection(spec.mixer, one, one, context)[0], context.device
    context = _context(spec, one, spec.final_projections, device)
    op_list, terms = [], context.hidden
    if spec.final_projections:
        _, terms = _spare(context.hidden)
        op_list = _projected(spec, spec.final_projections, one, terms, context)
    return [*op_list, ops.Mix(terms, None, one, scale=1 / spec.count)], context.device
