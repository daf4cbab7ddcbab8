"""Cuts a rank's share out of a whole tensor, with the values that one process would have."""

from collections import Counter
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..quant import PackedWeight, encoding
from ..quant.columns import for_few_bits
from ..quant.convert import Target
from ..quant.cutting import column_unit, cut
from ..quant.formats import Format
from .cuts import Columns, Rows

Cut = Rows | Columns


def _indices(runs: list[range]) -> Tensor:
    parts = (torch.arange(run.start, run.stop, device="cpu") for run in runs)
    return torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *parts])


def held_columns(own: range, columns: int, format: Format | None) -> range:
    """The whole blocks that `own` touches."""
    unit = column_unit(format)
    return range(own.start // unit * unit, min(-(-own.stop // unit) * unit, columns))


def _picked(matrix: Tensor, share: Cut, format: Format | None = None) -> Tensor:
    if isinstance(share, Rows):
        return matrix[_indices(share.own)]
    held = held_columns(share.own, matrix.shape[1], format)
    return matrix[:, held.start : held.stop]


def cut_bias(bias: Tensor, share: Cut, is_first: bool) -> Tensor:
    """Of the terms of a sum over ranks, only the first has the bias."""
    if isinstance(share, Rows):
        return _picked(bias, share)
    return bias.clone() if is_first else torch.zeros_like(bias)


def cut_weight(module: nn.Module, weight: Tensor, share: Cut) -> Tensor:
    """Floats stay floats, and a packed weight keeps its codes."""
    if not isinstance(weight, PackedWeight):
        is_turned = isinstance(module, Conv1D)
        part = _picked(weight.T if is_turned else weight, share)
        return (part.T if is_turned else part).clone(memory_format=torch.contiguous_format)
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
    input_squares: Tensor | None,
    summed: Callable[[Tensor], Tensor],
) -> nn.Parameter:
    """`like` has the share's dtype and device. `summed` adds over the ranks with other shares."""
    is_turned, format = isinstance(target.module, Conv1D), target.format
    whole = weight.detach().T if is_turned else weight.detach()
    rows, columns = whole.shape
    own = share.own if isinstance(share, Columns) else range(columns)
    held = held_columns(own, columns, format)
    part = _picked(whole, share, format).to(like.device)

    def widened(values: Tensor) -> Tensor:
        return summed(F.pad(values, (own.start, columns - own.stop)))

    measures = None
    if encoding.extras_for(rows, target.scales_columns):
        if input_squares is not None:
            input_squares = input_squares.to(like.device)
            input_squares = widened(input_squares) if isinstance(share, Columns) else input_squares
        if format.bits < 8:
            counted = _counted(part, share)[:, own.start - held.start : own.stop - held.start]
            sums = widened(encoding.column_sums(counted, like.dtype))
            measures = for_few_bits(sums, input_squares)
        else:
            measures = encoding.measure(whole, format, input_squares, like.dtype, like.device)
        measures = measures.of(held)
    matrix = encoding.encode(
        target.name, part, format, backend, dtype=like.dtype, measures=measures
    )
    return PackedWeight(matrix, like.dtype, is_turned).as_parameter()


def _counted(part: Tensor, share: Cut) -> Tensor:
    """Without the rows that another rank counts."""
    if isinstance(share, Columns) or not share.copies:
        return part
    copies, kept = Counter(share.copies), []
    for run, piece in zip(share.own, part.split(list(map(len, share.own))), strict=True):
        copies[run] -= 1
        kept.append(piece[:0] if copies[run] >= 0 else piece)
    return torch.cat(kept)
