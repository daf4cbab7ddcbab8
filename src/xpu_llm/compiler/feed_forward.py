"""Blocks that treat each token by itself, as ops."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backends import ops
from ..backends.host import HOST, HostBuffer, Receive, Send
from ..backends.ops import Buffer, Norm, Op
from ..families.spec import CallSpec, ExpertsSpec, Gating, LayerInputSpec, MlpSpec, NotFusable
from ..quant.host_experts import HostExperts
from . import adapters, segments
from .exchanges import PartialLinear
from .linears import Context, Lowered, ending_in, lower_linears, rows_of


def lower_call(spec: CallSpec, norm: Norm | None, context: Context) -> Lowered:
    hidden = context.hidden
    floats = (each.dtype for each in spec.module.parameters() if each.is_floating_point())
    dtype, result = next(floats, torch.float32), Buffer("called", hidden.width)

    def call(rows: Tensor) -> Tensor:
        return spec.module(rows[None].to(dtype, copy=True))[0]

    first: list[Op] = [] if norm is None else [ops.Normalize(norm, hidden, result)]
    first.append(ops.Call(call, hidden if norm is None else result, result))
    return first, [ops.Call(Tensor.detach, result, hidden)]


def _gate(gating: Gating, both: Buffer, output: Buffer, groups: int = 1) -> ops.Gate:
    return ops.Gate(both, output, groups=groups, **vars(gating))


def _mlp(
    spec: MlpSpec, norm: Norm | None, source: Buffer, target: Buffer, context: Context
) -> Lowered:
    parts, down = tuple(map(segments.linear, spec.inputs)), segments.linear(spec.output)
    margins = spec.output.margins if isinstance(spec.output, PartialLinear) else ()
    inner, activation = Buffer("mlp", down.columns - sum(margins)), spec.activation
    first: list[Op]
    is_adapted = any(map(adapters.low_rank_terms, spec.inputs))
    if isinstance(activation, Gating) or is_adapted or spec.gate_scale != 1:
        gating = activation if isinstance(activation, Gating) else Gating(activation)
        both = Buffer("gate and up", sum(part.rows for part in parts))
        first = [*lower_linears(spec.inputs, source, both, norm), _gate(gating, both, inner)]
        if spec.gate_scale != 1:
            if len(parts) != 2:
                raise NotFusable("a gate_scale needs a linear for the gate, and one for the ups")
            first.insert(-1, ops.Scale(both, context.floats([spec.gate_scale, 1])))
    elif len({part.format for part in parts}) == 1:
        first = [ops.Linear(parts, source, inner, norm, activation, gated=len(parts) == 2)]
    else:
        first = [
            ops.Linear(parts[:1], source, inner, norm, activation),
            ops.Linear(parts[1:], source, inner, norm, combine="multiply"),
        ]
    return ending_in(first, spec.output, inner, target)


def lower_mlp(spec: MlpSpec, norm: Norm | None, context: Context) -> Lowered:
    return _mlp(spec, norm, context.hidden, context.hidden, context)


def layer_inputs_of(spec: LayerInputSpec) -> Buffer:
    return Buffer("layers' inputs", spec.runs * rows_of(spec.gate))


def lower_layer_input(spec: LayerInputSpec, norm: Norm | None, context: Context) -> Lowered:
    mlp = MlpSpec((spec.gate,), spec.activation, spec.output)
    first, last = lower_mlp(mlp, norm, context)
    inner = Buffer("mlp", rows_of(spec.gate))
    start = context.indices([spec.index * inner.width])
    return [*first, ops.Gather(layer_inputs_of(spec), inner, start, combine="multiply")], last


def _chosen(spec: ExpertsSpec, source: Buffer, routes: Buffer, context: Context) -> list[Any]:
    """From the chosen experts' input to a `Mix` of their results, in buffers like `source`."""
    chosen, kind = spec.routing.chosen, type(source)
    name = "gate_up_proj" if hasattr(spec.experts, "gate_up_proj") else "up_proj"
    up, down = segments.experts(spec.experts, name), segments.experts(spec.experts, "down_proj")
    both, inner, results = (
        kind(f"experts' {name}", chosen * width)
        for name, width in (("gate and up", up.rows), ("mlp", down.columns), ("results", down.rows))
    )
    first: list[Op] = []
    if spec.weighs_inputs:
        weighed = kind("experts' inputs", chosen * source.width)
        first += [
            ops.Gather(source, weighed, context.indices([0] * chosen)),
            ops.Gather(routes, weighed, context.indices(range(chosen)), "none", "multiply", True),
        ]
        source = weighed
    return [
        *first,
        ops.ExpertLinear(up, source, routes, both),
        _gate(spec.gating, both, inner, chosen),
        ops.ExpertLinear(down, inner, routes, results),
        ops.Mix(results, None if spec.weighs_inputs else routes, kind("experts' sum", down.rows)),
    ]


def _on_host(spec: ExpertsSpec, source: Buffer, routes: Buffer, context: Context) -> list[Any]:
    """`_chosen`, between one copy to the host and one back."""
    host, sent = replace(context, device=HOST), HostBuffer("sent", source.width + routes.width)
    there = [HostBuffer("sent input", source.width), HostBuffer("sent routes", routes.width)]
    work = _chosen(spec, there[0], there[1], host)
    return [
        Send(source, routes, sent, spec.experts.host_backend),
        ops.Gather(sent, there[0], host.indices([0])),
        ops.Gather(sent, there[1], host.indices([source.width])),
        *work,
        Receive(work[-1].output, Buffer("experts' sum", work[-1].output.width)),
    ]


def _routed(spec: ExpertsSpec, source: Buffer, routes: Buffer, context: Context) -> Lowered:
    """From the block's input to the sum of the chosen experts' results."""
    first: list[Op] = []
    if spec.latent is not None:
        latent = Buffer("experts' latent", rows_of(spec.latent[0]))
        first, source = [*lower_linears(spec.latent[:1], source, latent)], latent
    is_hosted = isinstance(spec.experts, HostExperts)
    *work, last = (_on_host if is_hosted else _chosen)(spec, source, routes, context)
    if spec.latent is not None:
        return ending_in([*first, *work, last], spec.latent[1], last.output, context.hidden)
    if is_hosted:
        return [*work, last], [ops.Mix(last.output, None, context.hidden)]
    return work, [replace(last, output=context.hidden)]


def lower_experts(spec: ExpertsSpec, norm: Norm | None, context: Context) -> Lowered:
    hidden, routing, router = context.hidden, spec.routing, segments.weights_of(spec.router)
    if router.rows != (count := len(spec.experts.down_proj)):
        raise NotFusable(f"its router chooses among {router.rows} experts, of which it has {count}")
    source = hidden if norm is None else Buffer("normed", hidden.width)
    scores, routes = Buffer("router", router.rows), Buffer("routes", 2 * routing.chosen)
    routed = source if spec.router_norm is None else hidden
    experts, last = _routed(spec, source, routes, context)
    first: list[Op] = [
        *([] if norm is None else [ops.Normalize(norm, hidden, source)]),
        ops.Linear((router,), routed, scores, spec.router_norm, scale=spec.router_scale),
        ops.Route(scores, routes, routing),
        *experts,
    ]
    if spec.shared is None:
        return first, last
    shared, weight = Buffer("shared expert", hidden.width), Buffer("shared weight", 1)
    shared_first, shared_last = _mlp(spec.shared, None, source, shared, context)
    # Queued after the copy to the host, all of the shared expert runs while the host works.
    at = next((index + 1 for index, op in enumerate(first) if isinstance(op, Send)), len(first))
    if spec.shared_gate is None and at == len(first):
        return first + shared_first, last + shared_last
    beside = [*shared_first, *shared_last]
    if spec.shared_gate is not None:
        gate = segments.plain_linear(spec.shared_gate)
        beside.append(ops.Linear((gate,), source, weight, activation="sigmoid"))
    mix = ops.Mix(shared, None if spec.shared_gate is None else weight, hidden)
    return [*first[:at], *beside, *first[at:]], [*last, mix]
