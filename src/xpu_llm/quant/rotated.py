"""Formats that store each block of weights after a Hadamard rotation, as QuIP# and QuaRot do.

That spreads a block's outliers, and those of its inputs, over all of it. The kernels rotate the
inputs instead of turning the weights back. csrc/rotation.h has the same rotation.
"""

from dataclasses import dataclass, field
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.ops import BLOCK
from ..backends.rounding import Codebook, round_blocks
from ..backends.search import divided, peak_of
from .levels import Integers, Table
from .scalings import Fields, Layout, Scaling, Slot, nibble_words, nibbles_of
from .tiles import TileFormat

# Columns that change sign first, so that a constant block is spread too.
_FLIPPED = 0x4EB1877D
# Stored values are about ten times the weights, which keeps float16 scales out of the subnormals.
STORED_GAIN = 2
INPUT_GAIN = 1 / (STORED_GAIN * BLOCK)
_HALF_MAX = torch.finfo(torch.float16).max
# A super-block's scale is chosen before error feedback has moved its weights.
_HEADROOM = 1.25


@cache
def hadamard(device: torch.device) -> Tensor:
    """[column, coefficient] signs."""
    signs = [
        [(-1) ** ((i & j).bit_count() + (_FLIPPED >> i & 1)) for j in range(BLOCK)]
        for i in range(BLOCK)
    ]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=torch.float32, device=device)


def _product(blocks: Tensor, matrix: Tensor) -> Tensor:
    with torch.autocast(blocks.device.type, enabled=False):
        return blocks @ matrix


@dataclass(frozen=True)
class RotatedFormat(TileFormat):
    """Integers, whose scaling is a float16 `scale` for a super-block, and `steps` for a block."""

    levels: Integers | Table = field(compare=False, repr=False)
    is_rotated = True
    most_steps = 127

    @property
    def largest(self) -> float:
        return _HALF_MAX

    @property
    def codebook(self) -> Codebook:
        return Codebook(self.levels.ascending, False)

    def order(self, device: torch.device) -> Tensor:
        """That in which a block's coefficients are rounded."""
        return torch.arange(BLOCK, device=device)

    def rotated(self, weight: Tensor) -> Tensor:
        """[row, block, coefficient], as they are stored."""
        blocks = F.pad(weight.float(), (0, -weight.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        return _product(blocks, STORED_GAIN * hadamard(weight.device))

    def quantize(self, weight: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Fields]:
        """The codes fill whole blocks, in which all coefficients matter alike."""
        return super().quantize(self.rotated(weight).flatten(1))

    def _values(self, codes: Tensor, fields: Fields, columns: int) -> Tensor:
        # Sums of levels are exact, so every backend rounds once, and alike.
        levels = self.levels.of(codes).unflatten(1, (-1, BLOCK))
        values = _product(levels, INPUT_GAIN * hadamard(codes.device).T)
        return values.mul_(self.scaling.terms(fields)[0][..., None]).flatten(1)[:, :columns]

    def _likely_scales(self, x: Tensor) -> Tensor:
        return peak_of(x) / self.levels.low

    def _steps_near(self, likely: Tensor) -> Tensor:
        reach = 8 / -self.levels.low
        shares = [1 + reach * each for each in (0, -0.04, 0.04, -0.08, 0.08, -0.13)]
        turned = [self.levels.low / self.levels.high * each for each in (shares[0], shares[3])]
        return (likely[..., None] * likely.new_tensor(shares + turned)).round_().clamp_(-127, 127)

    def fields(self, scale: Tensor, steps: Tensor) -> Fields:
        return {"scale": scale, "steps": steps.to(torch.int8)}

    def super_block_scales(self, x: Tensor) -> Tensor:
        likely, count = self._likely_scales(x).abs(), self.scaling.super_block
        peaks = F.pad(likely, (0, -likely.shape[1] % count)).unflatten(1, (-1, count)).amax(-1)
        return (peaks * _HEADROOM / self.most_steps).clamp_max(_HALF_MAX).half()

    def round(self, x: Tensor, units: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
        """Codes and steps for `x`, in its `order`. `units` is each block's super-block scale."""
        steps = self._steps_near(divided(self._likely_scales(x), units).nan_to_num_(0))
        codes, best = round_blocks(self.codebook, x, steps * units[..., None], factors)
        return codes, steps.gather(-1, best.long()[..., None])[..., 0]


class NibbleSteps(Scaling):
    """`scale * (2 * steps + 1) * level`, with 4-bit steps."""

    super_block = 8
    header = (Slot(torch.float16), Slot(torch.int32))
    fields: Layout = {"scale": (torch.float16, 8 * BLOCK), "steps": (torch.uint8, BLOCK)}  # noqa: RUF012

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return fields["scale"].float().repeat_interleave(8, 1) * (2 * fields["steps"] + 1), None

    def to_slots(self, fields: Fields) -> list[Tensor]:
        return [fields["scale"][..., None], nibble_words(fields["steps"])]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        return {"scale": slots[0][..., 0], "steps": nibbles_of(slots[1])}


@dataclass(frozen=True)
class TrellisFormat(RotatedFormat):
    """Trellis-coded quantization (TCQ): twice the levels that its bits could name.

    A code's bit 1 follows from its neighbours, and is not stored. That is worth a sixth of a bit.
    """

    deviation: float = field(compare=False, repr=False)
    """The root mean square of the blocks that the levels suit."""
    most_steps = 31

    @property
    def codebook(self) -> Codebook:
        return Codebook(self.levels.ascending, True)

    def order(self, device: torch.device) -> Tensor:
        """The kernels have coefficient `order[4 * i + j]` in nibble i of word j."""
        place = torch.arange(BLOCK, device=device)
        return place % 4 * 8 + place // 4 % 2 * 4 + place // 8

    def quantize(self, weight: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Fields]:
        order = self.order(weight.device)
        x = self.rotated(weight)[..., order]
        scale = self.super_block_scales(x)
        units = scale.float().repeat_interleave(self.scaling.super_block, 1)[:, : x.shape[1]]
        codes, steps = self.round(x, units, None)
        return codes[..., order.argsort()].flatten(1), self.fields(scale, steps)

    def _likely_scales(self, x: Tensor) -> Tensor:
        return x.norm(dim=-1) / (BLOCK**0.5 * self.deviation)

    def _steps_near(self, likely: Tensor) -> Tensor:
        below = (likely / 2).floor_()[..., None] + likely.new_tensor([0, -1, 1, -2, 2])
        return 2 * below.clamp_(0, 15) + 1

    def fields(self, scale: Tensor, steps: Tensor) -> Fields:
        return {"scale": scale, "steps": (steps / 2).to(torch.uint8)}

    def _upper_places(self, device: torch.device) -> Tensor:
        """Of the bits above bit 1. Half a nibble holds those of two codes, or of one."""
        place = torch.arange(BLOCK, dtype=torch.int32, device=device)
        return (place if self.bits == 2 else place & ~1) ^ 2

    def _to_slots(self, codes: Tensor, fields: Fields) -> list[Tensor]:
        path = codes.unflatten(1, (-1, BLOCK))[..., self.order(codes.device)].int()
        lowest = (path & 1) << torch.arange(BLOCK, dtype=torch.int32, device=codes.device)
        upper = (path >> 2 << self._upper_places(codes.device)).unflatten(2, (-1, self.bits - 1))
        words = lowest.sum(2, keepdim=True, dtype=torch.int32), upper.sum(2, dtype=torch.int32)
        return [torch.cat(words, 2), *self.scaling.to_slots(fields)]

    def _from_slots(self, words: Tensor, slots: list[Tensor]) -> tuple[Tensor, Fields]:
        device, count = words.device, self.bits - 1
        lowest = (
            words[..., :1] >> torch.arange(BLOCK, dtype=torch.int32, device=device)
        ).byte() & 1
        upper = words[..., None, 1:] >> self._upper_places(device).view(-1, count)
        around = F.pad(lowest, (1, 1))
        path = lowest | (around[..., 2:] ^ around[..., :-2]) << 1
        path |= (upper.flatten(2).byte() & 2**count - 1) << 2
        return path[..., self.order(device).argsort()].flatten(1), self.scaling.from_slots(slots)
