"""Every op in plain PyTorch: the definition of each, and the backend for any other device."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from . import ops
from .base import Backend, Plan, check_ids
from .step import Step
from .torch_attention import attend, places, rope_append

# Weights are decoded this many at a time, so that no float copy of a large one exists.
_SLAB_ELEMENTS = 1 << 22

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
_COMBINES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "store": Tensor.copy_,
    "add": Tensor.add_,
    "multiply": Tensor.mul_,
}


def normalize(norm: ops.Norm | None, x: Tensor) -> Tensor:
    if norm is None:
        return x
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    if norm.weight is not None:
        x = x * norm.weight
    return x if norm.bias is None else x + norm.bias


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
    op: ops.Linear,
    x: Tensor,
    output: Tensor,
    multiply: Callable[[Tensor, ops.Segment], Tensor] = _multiply_decoded,
) -> None:
    """Everything in a linear op that follows its norm. `multiply` applies the column scales."""

    def project(segment: ops.Segment) -> Tensor:
        columns = x if segment.permutation is None else x[:, segment.permutation]
        y = multiply(columns, segment)
        return y if segment.bias is None else y + segment.bias

    results = [project(segment) for segment in op.segments]
    activation = ACTIVATIONS[op.activation]
    y = activation(results[0]) * results[1] if op.gated else activation(torch.cat(results, -1))
    _COMBINES[op.combine](output, y)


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
        case ops.RopeTable(frequencies, scale, output):
            positions = step.positions
            if positions is None:
                positions = places(step.batch, frequencies.device)
            angles = positions[:, None].float() * frequencies.float()
            buffers[output].copy_(torch.cat([angles.cos(), angles.sin()], -1) * scale)
        case ops.Normalize(norm, source, output):
            buffers[output].copy_(normalize(norm, buffers[source]))
        case ops.Linear():
            linear(op, normalize(op.norm, buffers[op.input]), buffers[op.output])
        case ops.RopeAppend():
            rope_append(op, step)
        case ops.Attention():
            attend(op, step)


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
