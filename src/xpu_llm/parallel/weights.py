"""Cuts a rank's share out of a whole tensor, with the values that one process would have."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..quant import PackedWeight, encoding
from ..quant.columns import Measures, for_few_bits
from ..quant.convert import Target, pack
from ..quant.cutting import cut, held_columns
from ..quant.experts import PackedExperts
from ..quant.formats import Format
from ..quant.inputs import Inputs
from ..quant.stack import ExpertStack
from .cuts import Columns, Cut, Rows
from .outline import is_turned


def _indices(runs: list[range]) -> Tensor:
    parts = (torch.arange(run.start, run.stop, device="cpu") for run in runs)
    return torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *parts])


def cut_along(tensor: Tensor, dim: int, rows: Rows) -> Tensor:
    indices = _indices(rows.own).to(tensor.device)
    part = tensor.index_select(dim, indices.clamp_min(0))
    return part.index_fill_(dim, (indices < 0).nonzero()[:, 0], 0)


def _picked(matrix: Tensor, share: Cut, format: Format | None = None) -> Tensor:
    if isinstance(share, Rows):
        return cut_along(matrix, -2, share)
    held = held_columns(share.own, matrix.shape[-1], format)
    return matrix[..., held.start : held.stop]


def cut_bias(bias: Tensor, share: Cut, is_first: bool) -> Tensor:
    """Of the terms of a sum over ranks, only the first has the bias."""
    if isinstance(share, Rows):
        return cut_along(bias, -1, share)
    return bias.clone() if is_first else torch.zeros_like(bias)


def cut_weight(weight: Tensor, turned: bool, share: Cut) -> Tensor:
    """Of a matrix or a stack. Floats stay floats, and a packed weight keeps its codes."""
    if not isinstance(weight, PackedWeight):
        part = _picked(weight.mT if turned else weight, share)
        return (part.mT if turned else part).clone(memory_format=torch.contiguous_format)
    matrix = weight.matrix
    rows, columns = [range(matrix.rows)], range(matrix.columns)
    if isinstance(share, Rows):
        rows = share.own
    elif "permutation" not in matrix.extras:
        columns = held_columns(share.own, matrix.columns, matrix.format)
    return weight.over(cut(matrix, _indices(rows), columns))


def margins_of(module: nn.Module, own: range, columns: int) -> tuple[int, int]:
    """How far the weight that `cut_weight` gave reaches beyond `own`, of all `columns`."""
    weight, held = module.weight, own
    if isinstance(weight, PackedWeight):
        is_whole = weight.matrix.columns == columns
        held = range(columns) if is_whole else held_columns(own, columns, weight.matrix.format)
    return own.start - held.start, held.stop - own.stop


def pack_share(
    target: Target,
    weight: Tensor,
    share: Cut,
    like: Tensor,
    backend: str,
    inputs: Inputs | None,
    summed: Callable[[Tensor], Tensor],
) -> nn.Parameter:
    """`like` has the share's dtype and device. `summed` adds over the ranks with other shares."""
    turned, format = is_turned(target.module, target.attribute), target.format
    if inputs is not None:
        # Error feedback crosses the cuts between columns.
        packed_whole: Any = pack(target, weight, backend, inputs, like.dtype)
        part: Any = cut_weight(packed_whole, turned, share)
        return part.with_data(part.packed.to(like.device)).as_parameter()
    whole = weight.detach().mT if turned else weight.detach()
    # One expert at a time, so that there is never a second copy of their floats.
    matrices = whole.unbind() if whole.ndim == 3 else [whole]
    measures = _measures(target, matrices, share, like, summed)
    parts = (_picked(each, share, format).to(like.device) for each in matrices)
    packed = (
        encoding.encode(target.name, part, format, backend, dtype=like.dtype, measures=own)
        for part, own in zip(parts, measures, strict=True)
    )
    first = next(packed)
    if whole.ndim == 2:
        return PackedWeight(first, like.dtype, turned).as_parameter()
    sizes = len(whole), first.rows, first.columns
    stack = ExpertStack.empty(format, *sizes, backend, like.device, first.extras)
    for index, each in enumerate(chain([first], packed)):
        stack.expert(index).data.copy_(each.data)
    return PackedExperts(stack, like.dtype, turned).as_parameter()


def _measures(
    target: Target,
    matrices: Sequence[Tensor],
    share: Cut,
    like: Tensor,
    summed: Callable[[Tensor], Tensor],
) -> Sequence[Measures | None]:
    """Those of each whole matrix, for the columns that the share holds."""
    format, (rows, columns) = target.format, matrices[0].shape
    if not encoding.extras_for(rows, target.scales_columns):
        return [None] * len(matrices)
    own = share.own if isinstance(share, Columns) else range(columns)
    held = held_columns(own, columns, format)

    def widened(values: Tensor) -> Tensor:
        return summed(F.pad(values, (own.start, columns - own.stop)))

    if format.bits >= 8:
        known = None, like.dtype, like.device
        return [encoding.measure(each, format, *known).of(held) for each in matrices]
    counted = (_counted(_picked(each, share).to(like.device), share) for each in matrices)
    sums = widened(torch.stack([encoding.column_sums(each, like.dtype) for each in counted]))
    return [for_few_bits(each, None, format.is_rotated).of(held) for each in sums]


def _counted(part: Tensor, share: Cut) -> Tensor:
    """Without the rows that another rank counts."""
    if isinstance(share, Columns) or not share.copies:
        return part
    copies, kept = Counter(share.copies), []
    for run, piece in zip(share.own, part.split(list(map(len, share.own))), strict=True):
        copies[run] -= 1
        kept.append(piece[:0] if copies[run] >= 0 else piece)
    return torch.cat(kept)
