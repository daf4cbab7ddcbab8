"""Error feedback: later columns make up for the rounding of earlier ones, as in GPTQ and LDLQ."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.ops import BLOCK
from .rotated import INPUT_GAIN, STORED_GAIN, RotatedFormat, hadamard


def _upper_factor(hessian: Tensor) -> Tensor:
    """`U @ U.T` is the Hessian, so that a column's loss depends only on the errors up to it."""
    return torch.linalg.cholesky(hessian.flip(-2, -1)).flip(-2, -1)


@dataclass(frozen=True)
class Span:
    """The block LDL decomposition of one span's Hessian. It holds for any column scales."""

    order: Tensor
    """Of its blocks. The largest inputs come first, while there are others to make up for them."""
    shifts: Tensor
    """[block, earlier column, column]: how far an error moves the block's targets."""
    pivots: Tensor
    """[block, column, column]: the Hessian of what is left of a block's errors."""

    @classmethod
    def of(cls, hessian: Tensor) -> "Span":
        order = hessian.diagonal().view(-1, BLOCK).sum(1).argsort(descending=True, stable=True)
        columns = torch.arange(len(hessian), device=hessian.device).view(-1, BLOCK)[order].flatten()
        factor = _upper_factor(hessian[columns][:, columns]).unflatten(1, (-1, BLOCK)).movedim(1, 0)
        own = factor.unflatten(1, (-1, BLOCK)).diagonal(dim1=0, dim2=1).movedim(2, 0)
        return cls(order, factor @ torch.linalg.inv(own), own @ own.mT)

    @property
    def own_pivots(self) -> Tensor:
        """In the order of the columns."""
        return self.pivots[self.order.argsort()]

    @property
    def variances(self) -> Tensor:
        """Of each input, given those of the blocks that come after its own."""
        return self.own_pivots.diagonal(dim1=1, dim2=2).flatten()


class Feedback:
    """Quantizes any rows of one matrix."""

    def __init__(self, format: RotatedFormat, spans: list[Span], column_scale: Tensor) -> None:
        self._format, self._spans, self._column_scale = format, spans, column_scale
        self._blocks = -(-len(column_scale) // BLOCK)
        self._order = format.order(column_scale.device)
        count = len(spans[0].order)
        self._places = [(i * count + span.order).tolist() for i, span in enumerate(spans)]
        padding = len(spans) * count * BLOCK - len(column_scale)
        scale = F.pad(column_scale, (0, padding), value=1).view(-1, BLOCK, 1)
        signs = hadamard(scale.device)[:, self._order]
        self._to_stored, self._to_weights = (
            STORED_GAIN * signs / scale,
            (INPUT_GAIN * signs * scale).mT,
        )
        pivots = torch.cat([span.own_pivots for span in spans])
        # Float32 would lose the small pivots beside a huge input.
        turned = self._to_weights.double().cpu()
        self._factors = _upper_factor(turned @ pivots.double().cpu() @ turned.mT).to(scale)

    def encode(self, scaled: Tensor) -> Tensor:
        """From weights that have been divided by their column scales."""
        weight = scaled * self._column_scale
        format, rows, blocks = self._format, len(weight), self._blocks
        weight = F.pad(weight, (0, blocks * BLOCK - weight.shape[1])).view(rows, blocks, BLOCK)
        scale = format.super_block_scales(format.rotated(scaled))
        units = scale.float().repeat_interleave(format.scaling.super_block, 1)
        codes, steps = torch.empty_like(weight, dtype=torch.uint8), weight.new_empty(rows, blocks)
        errors = weight.new_empty(rows, len(self._places[0]) * BLOCK)
        for span, places in zip(self._spans, self._places, strict=True):
            errors.zero_()
            for turn, block in enumerate(places):
                if block >= blocks:
                    continue
                done, own = turn * BLOCK, slice(block, block + 1)
                target = weight[:, block].addmm(errors[:, :done], span.shifts[turn, :done])
                x = (target @ self._to_stored[block])[:, None]
                codes[:, own], steps[:, own] = format.round(x, units[:, own], self._factors[own])
                stored = format.levels.of(codes[:, block]) * (units[:, own] * steps[:, own])
                errors[:, done : done + BLOCK] = weight[:, block] - stored @ self._to_weights[block]
        return format.pack(
            codes[..., self._order.argsort()].flatten(1), format.fields(scale, steps)
        )
