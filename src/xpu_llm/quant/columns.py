"""Scales for a weight's input columns, which even out their sizes before they share a block.

AWQ and SmoothQuant call these per-channel scales. The powers here gave the lowest KL divergence
over SmolLM2 135M and 360M and GPT-2, on encyclopedia and chat text.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

# A column counts as at least, and at most, this many times the typical one.
_BOUNDS = 1 / 64, 64
# No 8-bit column ends up larger than this many typical ones, since its neighbours pay for that.
_MOST_LIFT = 16


def _relative(sizes: Tensor) -> Tensor:
    """Over the median of those that are not zero."""
    middle = (len(sizes) + (sizes == 0).sum()) // 2
    typical = sizes.sort().values.gather(0, middle.clamp_max(len(sizes) - 1)[None])
    return (sizes / typical).nan_to_num(1.0).clamp(*_BOUNDS)


@dataclass(frozen=True)
class Measures:
    scale: Tensor
    """What to divide each column by."""
    importance: Tensor | None = None
    """How much a squared error in it then matters."""

    def of(self, columns: range) -> "Measures":
        kept = slice(columns.start, columns.stop)
        importance = None if self.importance is None else self.importance[kept]
        return Measures(self.scale[kept], importance)


def sums_of(slabs: Iterable[Tensor]) -> Tensor:
    """All that `for_few_bits` needs of the weights. Those of two sets of rows add up."""
    sums = sum(torch.stack([slab.abs().sum(0), slab.square().square_().sum(0)]) for slab in slabs)
    assert isinstance(sums, Tensor)
    return sums


def for_few_bits(sums: Tensor, input_squares: Tensor | None, is_rotated: bool) -> Measures:
    """`input_squares` is the mean square of each column's input, where that is known."""
    # Not the root mean square, which one huge weight would raise for its whole column.
    size = _relative(sums[0])
    # Large inputs tend to meet columns that are small, or that hold a few huge weights.
    tail = _relative(sums[1] ** 0.25) / size
    if input_squares is not None:
        inputs = _relative(input_squares.sqrt())
        if is_rotated:
            return Measures(size**0.9 / inputs**0.2 / tail**0.2)
        scale = size**0.65 / inputs**0.25
        return Measures(scale, (scale * inputs).square())
    if is_rotated:
        return Measures(size**0.8 / tail**0.35)
    return Measures(size**0.85 / tail**0.1, tail.square() / size.sqrt())


def for_8_bits(slabs: Iterable[Tensor], input_squares: Tensor | None) -> Measures:
    """Here rounding the inputs costs as much as rounding the weights, so these tame huge inputs.

    Training leaves the column of a huge input nearly the same in all rows, as in GPT-2's head.
    """
    sums = sum(torch.stack([slab.abs(), (slab - slab.mean(0)).abs_()]).sum(1) for slab in slabs)
    assert isinstance(sums, Tensor)
    scale = _relative(sums[1]).sqrt()
    if input_squares is not None:
        scale = scale / _relative(input_squares.sqrt()) ** 0.125
    return Measures(torch.maximum(scale, _relative(sums[0]) / _MOST_LIFT))
