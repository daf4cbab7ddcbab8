"""Every op in plain PyTorch: the definition of each, and the backend for any other device."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from . import ops, torch_latent
from .base import Backend, Plan, check_ids
from .step import Step
from .torch_attention import attend, places, rope_append, rotate
from .torch_norm import normalize
from .torch_recurrent import causal_conv, delta_rule, selective_scan
from .torch_sample import sample

# Weights are decoded this many at a time, so that no float copy of a large one exists.
_SLAB_ELEMENTS = 1 << 22

Multiply = Callable[[Tensor, ops.Segment], Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_COMBINES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "store": Tensor.copy_,
    "add": Tensor.add_,
    "multiply": Tensor.mul_,
}


def slabs(segment: ops.Segment, elements: int = _SLAB_ELEMENTS) -> Iterator[ops.Segment]:
    """The segment's weights, cut into bounded runs of whole row groups."""
    group_rows = segment.format.group_rows
    rows = max(1, elements // (segment.columns * group_rows)) * group_rows
    for first in range(0, segment.rows, rows):
        data = segment.data[first // group_rows : (first + rows) // group_rows]
        count = min(rows, segment.rows - first)
        yield ops.Segment(data, segment.format, count, segment.columns, None, segment.column_scale)


def _multiply_decoded(x: Tensor, segment: ops.Segment) -> Tensor:
    x = x if segment.column_scale is None else x * segment.column_scale
    products = [
        x @ slab.format.decode(slab.data, slab.columns)[: slab.rows].T for slab in slabs(segment)
    ]
    return torch.cat(products, -1)


def linear(
    op: ops.Linear, x: Tensor, output: Tensor, multiply: Multiply = _multiply_decoded
) -> None:
    """Everything in a linear op that follows its norm. `multiply` applies the column scales."""

    def project(segment: ops.Segment) -> Tensor:
        columns = x if segment.permutation is None else x[:, segment.permutation]
        y = multiply(columns, segment)
        return y if segment.bias is None else y + segment.bias

    results = [project(segment) for segment in op.segments]
    activation = ACTIVATIONS[op.activation]
    y = activation(results[0]) * results[1] if op.gated else activation(torch.cat(results, -1))
    if op.first_column is not None:
        output = output.narrow(1, op.first_column, y.shape[1])
    _COMBINES[op.combine](output, y * op.scale)


def expert_linear(
    op: ops.ExpertLinear, buffers: dict[ops.Buffer, Tensor], multiply: Multiply = _multiply_decoded
) -> None:
    """This waits for the device once, to learn which experts were chosen."""
    stack, chosen = op.experts, op.chosen
    x, out = buffers[op.input].view(-1, stack.columns), buffers[op.output].view(-1, stack.rows)
    if op.routes is None:
        experts = torch.arange(len(out), device=out.device) % chosen
    else:
        experts = (
            buffers[op.routes][:, chosen:].nan_to_num(0).clamp(0, len(stack.data) - 1).flatten()
        )
    in_order, order = experts.long().sort(stable=True)
    counts = Counter(in_order.tolist())
    for index, choices in zip(counts, order.split(list(counts.values())), strict=True):
        expert = stack.expert(index)
        y = multiply(x[choices // (len(out) // len(x))], expert)
        out[choices] = y if expert.bias is None else y + expert.bias


def _gate(op: ops.Gate, x: Tensor) -> Tensor:
    def limited(values: Tensor, both_sides: bool) -> Tensor:
        if op.limit is None:
            return values
        bounded = values.clamp(-op.limit if both_sides else None, op.limit)
        return torch.where(values.isinf(), values, bounded)

    activation = ACTIVATIONS[op.activation]
    if op.input.width == op.output.width:
        return activation(limited(x, False))
    gate, up = (
        x.unflatten(1, (op.groups, -1, 2)).unbind(3)
        if op.interleaved
        else x.unflatten(1, (op.groups, 2, -1)).unbind(2)
    )
    return (activation(limited(gate, False)) * (limited(up, True) + op.up_offset)).flatten(1)


def route(rule: ops.Routing, logits: Tensor) -> Tensor:
    scores = logits.softmax(1) if rule.scoring == "softmax" else logits.sigmoid()
    has_groups = rule.open_groups < rule.groups
    ranks = logits if rule.biases_logits or (rule.bias is None and not has_groups) else scores
    ranks = ranks if rule.bias is None else ranks + rule.bias
    if has_groups:
        grouped = ranks.unflatten(1, (rule.groups, -1))
        tops = grouped.topk(1 if rule.groups_rank_by_best else 2).values
        order = tops.sum(2).argsort(dim=1, descending=True, stable=True)
        is_closed = order.argsort(1) >= rule.open_groups
        ranks = grouped.masked_fill(is_closed[..., None], -torch.inf).flatten(1)
    best = ranks.argsort(dim=1, descending=True, stable=True)[:, : rule.chosen]
    weights = scores.gather(1, best)
    if rule.normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-30)
    if rule.expert_scales is not None:
        weights = weights * rule.expert_scales[best]
    return torch.cat([weights * rule.scale, best], 1)


def _run(op: ops.Op, step: Step) -> None:
    buffers = step.buffers
    match op:
        case ops.Embed(table, output):
            if step.ids is None:
                raise ValueError("An embedding lookup needs the step's ids.")
            if step.ids.device.type == "cpu":
                check_ids(step.ids, table.rows)
            # Indexing makes any other device check the ids itself, without a wait.
            rows = torch.arange(table.rows, device=step.ids.device).index_select(0, step.ids)
            buffers[output].copy_(table.format.decode_rows(table.data, rows, table.columns))
            if table.column_scale is not None:
                buffers[output].mul_(table.column_scale)
        case ops.RopeTable(frequencies, scale, output, axes):
            positions = step.positions
            if positions is None:
                positions = places(step.batch, frequencies.device)
            positions = positions.view(len(positions), -1)
            is_multimodal = axes is not None and positions.shape[1] > 1
            angles = positions[:, axes if is_multimodal else slice(1)].float() * frequencies.float()
            buffers[output].copy_(torch.cat([angles.cos(), angles.sin()], -1) * scale)
        case ops.Normalize(norm, source, output, adds, scale):
            span = slice(op.span.start, op.span.stop)
            x = buffers[source][:, span]
            if op.groups_share_norm:
                y = normalize(norm, x.unflatten(1, (op.groups, -1))).flatten(1) * scale
            else:
                y = normalize(norm, x, op.groups) * scale
            _COMBINES["add" if adds else "store"](buffers[output][:, span], y)
        case ops.Gate():
            buffers[op.output].copy_(_gate(op, buffers[op.input]))
        case ops.Gather(source, output, starts, activation, combine, broadcasts):
            offsets = torch.arange(op.run, device=starts.device) * (not broadcasts)
            columns = (starts[:, None] + offsets).flatten()
            _COMBINES[combine](
                buffers[output], ACTIVATIONS[activation](buffers[source][:, columns])
            )
        case ops.Scale(output, factors, scale):
            runs = buffers[output].unflatten(1, (-1, op.run))
            runs.mul_(scale if factors is None else factors.float()[:, None] * scale)
        case ops.Route():
            buffers[op.output].copy_(route(op.routing, buffers[op.logits]))
        case ops.ExpertLinear():
            expert_linear(op, buffers)
        case ops.Mix(source, weights, output, adds, scale):
            parts = buffers[source].unflatten(1, (-1, output.width))
            if weights is not None:
                parts = parts * buffers[weights][:, : parts.shape[1], None]
            y = parts.sum(1) * scale
            _COMBINES["add" if adds else "store"](buffers[output], y)
        case ops.Linear():
            linear(op, normalize(op.norm, buffers[op.input]), buffers[op.output])
        case ops.RopeAppend():
            rope_append(op, step)
        case ops.Rotate():
            rotate(op, step)
        case ops.Attention():
            attend(op, step)
        case ops.LatentAppend():
            torch_latent.append(op, step)
        case ops.LatentAttention():
            torch_latent.attend(op, step)
        case ops.CausalConv():
            causal_conv(op, step, ACTIVATIONS[op.activation])
        case ops.DeltaRule():
            delta_rule(op, step)
        case ops.SelectiveScan():
            selective_scan(op, step)
        case ops.Sample():
            sample(op, step)
        case _:
            raise NotImplementedError(f"The torch backend has no {type(op).__name__}.")


class TorchPlan(Plan):
    def run(self, step: Step, start: int = 0, stop: int | None = None) -> None:
        if step.batch.tokens == 0:
            return
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for op in self.ops[start:stop]:
                _run(op, step)


class TorchBackend(Backend):
    name = "torch"

    def plan(self, plan_ops: Sequence[ops.Op]) -> TorchPlan:
        return TorchPlan(plan_ops, self.device)
