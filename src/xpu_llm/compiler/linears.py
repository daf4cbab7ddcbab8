"""Linears as ops, with their LoRA adapters, and the way in which a block's ops end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..backends import ops
from ..backends.ops import Buffer, Norm, Op
from . import adapters, segments
from .exchanges import PartialLinear

QUERY_SCALES = Buffer("query scales", 1)
LOW_RANK = "low rank"
PARTIAL = "partial sum"

Last = ops.Linear | ops.Mix | ops.Call
Lowered = tuple[list[Op], list[Last]]
"""A block's ops: those that read the residual stream, and then those that give its result."""
Projection = nn.Module | tuple[nn.Module, nn.Module]


@dataclass(frozen=True)
class Context:
    """What a layer's ops refer to outside the layer."""

    hidden: Buffer
    device: torch.device
    angles: Buffer | None = None
    query_scales: Buffer | None = None
    keys: int = 0
    """The index in the cache of the keys and values that its attention reads."""
    recurrent: int = 0
    """That of its recurrent state."""
    rounds_inputs: bool = True
    """Whether the backend rounds the inputs of quantized weights, as the native ones do."""

    def indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def floats(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)


def lower_linears(
    modules: Sequence[nn.Module],
    source: Buffer,
    target: Buffer,
    norm: Norm | None = None,
    first_column: int | None = None,
) -> list[ops.Linear]:
    """One op for them all, and then two for each of their LoRA adapters."""
    parts = tuple(map(segments.linear, modules))
    op_list = [ops.Linear(parts, source, target, norm, first_column=first_column)]
    column = first_column or 0
    for module, part in zip(modules, parts, strict=True):
        for down, up, scale in adapters.low_rank_terms(module):
            first, second = segments.linear(down), segments.linear(up)
            low = Buffer(LOW_RANK, first.rows)
            op_list += [
                ops.Linear((first,), source, low, norm),
                ops.Linear((second,), low, target, combine="add", scale=scale, first_column=column),
            ]
        column += part.rows
    return op_list


def rows_of(projection: Projection) -> int:
    return segments.linear(projection[1] if isinstance(projection, tuple) else projection).rows


def lower_projections(
    projections: Sequence[Projection], source: Buffer, target: Buffer, norm: Norm | None
) -> list[ops.Linear]:
    """Any number, side by side. A pair is two linears, one after the other."""
    runs: list[list[nn.Module]] = []
    starts: list[int] = []
    op_list = []
    for each, start in zip(projections, accumulate([0, *map(rows_of, projections)]), strict=False):
        if isinstance(each, tuple):
            narrow = Buffer("bottleneck", rows_of(each[0]))
            op_list += lower_linears(each[:1], source, narrow, norm)
            op_list += lower_linears(each[1:], narrow, target, first_column=start)
        elif (
            runs
            and len(runs[-1]) < ops.MAX_SEGMENTS
            and starts[-1] + sum(map(rows_of, runs[-1])) == start
        ):
            runs[-1].append(each)
        else:
            runs.append([each])
            starts.append(start)
    for run, start in zip(runs, starts, strict=True):
        is_whole = len(run) == len(projections)
        op_list += lower_linears(run, source, target, norm, None if is_whole else start)
    return op_list


def ending_in(first: list[Op], output: nn.Module, source: Buffer, target: Buffer) -> Lowered:
    """A block whose last step is the linear `output`."""
    if not isinstance(output, PartialLinear):
        return first, [*lower_linears([output], source, target)]
    if any(output.margins):
        padded = Buffer("padded", source.width + sum(output.margins))
        first, source = [*first, ops.Call(output.padded, source, padded)], padded
    if output.sum_over_ranks is None:
        return first, [*lower_linears([output], source, target)]
    partial = Buffer(PARTIAL, target.width)
    terms = lower_linears([output], source, partial)
    return first, [*terms, ops.Call(output.sum_over_ranks, partial, target)]


def with_one_all_reduce(op_list: list[Op], total: Buffer) -> list[Op]:
    """For ops that add up blocks in `total`, each of which may end in an all-reduce."""
    adding = [op for op in op_list if getattr(op, "output", None) == total]
    sums = [op for op in adding if isinstance(op, ops.Call) and op.input.name == PARTIAL]
    if not sums or sums != adding:
        return op_list
    local: dict[Op, Op] = {op: ops.Mix(op.input, None, total, op.adds, op.scale) for op in sums}
    return [*(local.get(op, op) for op in op_list), ops.Call(sums[0].function, total, total)]
