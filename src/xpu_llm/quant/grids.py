"""ggml's IQ2 and IQ3 types, where 8 or 4 neighbouring weights share an entry of a grid.

The entry holds their magnitudes. The field `entry` is its index, and a code is a weight's sign.
"""

from dataclasses import dataclass, field
from functools import cache

import gguf
import torch
from torch import Tensor

from ..backends.ops import BLOCK
from ..backends.search import divided
from .levels import Levels
from .scalings import Fields, Scaling, Slot, nibble_words, nibbles_of, reinterpreted
from .tiles import TileFormat

_HALF_MAX = torch.finfo(torch.float16).max
_MOST_STEPS = 31
# The search scores this many pairs of weights and entries at a time.
_SCORES_AT_ONCE = 1 << 18


@cache
def grid_of(name: str, device: torch.device) -> Tensor:
    """float32 [entry, weight]."""
    kind = getattr(gguf.quants, name.upper())
    kind.init_grid()
    with torch.inference_mode(False):
        return torch.tensor(kind.grid[0, 0], dtype=torch.float32, device=device)


class OddSteps(Scaling):
    """`scale * (2 * steps + 1) / divisor`, with 4-bit steps."""

    super_block = 8

    def __init__(self, group: int, divisor: int, width: int, high_bits: int, parity: bool) -> None:
        """An index of 8 + `high_bits` bits serves `width` weights.

        With `parity`, every eighth sign follows from the seven before it. The bit that this frees
        holds an index's ninth bit, if it has one, or else a bit of the block's steps.
        """
        self.group, self.divisor, self.width = group, divisor, width
        self.high_bits, self.parity = high_bits, parity
        self.fields = {
            "scale": (torch.float16, 8 * BLOCK),
            "steps": (torch.uint8, group),
            "entry": (torch.int16, width),
        }
        self.header = (Slot(torch.float16),)
        if high_bits:
            self.header += (Slot(torch.int32, BLOCK // group),)
        if not parity:
            self.header += (Slot(torch.int32, 2),)

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        shared = fields["scale"].float() / self.divisor
        steps = 2 * fields["steps"] + 1
        return shared.repeat_interleave(8 * BLOCK // self.group, 1) * steps, None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        """`x` holds each group's best scale, as its only value."""
        scales = x.flatten(1).unflatten(1, (-1, 8 * BLOCK // self.group)) * self.divisor
        scale = (scales.amax(-1) / _MOST_STEPS).clamp_max(_HALF_MAX).half()
        steps = ((divided(scales, scale.float()[..., None]) - 1) / 2).round_().clamp_(0, 15)
        return {"scale": scale, "steps": steps.flatten(1).to(torch.uint8)}


@dataclass(frozen=True)
class GridFormat(TileFormat):
    """`levels` are the two signs."""

    scaling: OddSteps = field(compare=False, repr=False)

    def quantize(self, weight: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Fields]:
        scaling, grid = self.scaling, grid_of(self.name, weight.device)
        x, importance = self._in_groups(weight, importance)
        is_negative = x < 0
        if scaling.parity:
            # The weight that matters least gets the wrong sign, if one has to.
            eights = is_negative.flatten(1).unflatten(1, (-1, 8))
            least = (x.abs() * importance).view(eights.shape).argmin(-1, keepdim=True)
            is_odd = eights.sum(-1, keepdim=True) % 2 == 1
            eights ^= torch.zeros_like(eights).scatter_(-1, least, is_odd)
        x = torch.where(is_negative, -x, x)

        def mean(values: Tensor) -> Tensor:
            return divided((values * importance).sum(-1), importance.sum(-1))[..., None]

        guess = mean(x.square()).sqrt() / grid.square().mean().sqrt()
        entry = _nearest(grid, divided(x, guess), importance)
        chosen = grid[entry].view(x.shape)
        best = divided(mean(chosen * x), mean(chosen.square()))
        fields = scaling.fit(best, importance, self.levels)
        fields["entry"] = entry.view(len(x), -1).short()
        return is_negative.flatten(1)[:, : weight.shape[1]].to(torch.uint8), fields

    def _levels_of(self, codes: Tensor, fields: Fields) -> Tensor:
        magnitudes = grid_of(self.name, codes.device)[fields["entry"].int()].flatten(1)
        return magnitudes.mul_(self.levels.of(codes))

    def _to_slots(self, codes: Tensor, fields: Fields) -> list[Tensor]:
        scaling = self.scaling
        entry = fields["entry"].unflatten(1, (-1, BLOCK // scaling.width))
        quads = reinterpreted(codes, torch.int32).unflatten(1, (-1, BLOCK // 4))
        signs = (quads << _sign_places(codes.device)).sum(-1, dtype=torch.int32)
        high = (entry >> 8 << self._high_places(codes.device)).sum(-1, dtype=torch.int32)
        slots = [fields["scale"][..., None]]
        if scaling.high_bits:
            slots.append(nibble_words(fields["steps"]).view(len(codes), -1, BLOCK // scaling.group))
        if scaling.parity:
            signs = (
                signs & 0x0FFFFFFF | (high if scaling.high_bits else fields["steps"].int()) << 28
            )
        else:
            slots.append(reinterpreted(high.byte().unflatten(1, (-1, 8)), torch.int32))
        return [torch.cat([reinterpreted(entry.byte(), torch.int32), signs[..., None]], -1), *slots]

    def _from_slots(self, words: Tensor, slots: list[Tensor]) -> tuple[Tensor, Fields]:
        scaling, signs = self.scaling, words[..., -1]
        if scaling.parity:
            high = (signs >> 28 & 15).byte()
            sums = signs ^ signs << 16
            sums = sums ^ sums << 8
            signs = signs ^ (sums ^ sums << 4) >> 28 << 28
        else:
            high = reinterpreted(slots[2].flatten(1), torch.uint8)
        entry = reinterpreted(words[..., :-1], torch.uint8).short()
        entry |= (high[..., None] >> self._high_places(high.device) & 2**scaling.high_bits - 1) << 8
        quads = signs[..., None] >> _sign_places(signs.device) & 0x01010101
        return reinterpreted(quads, torch.uint8).flatten(1), {
            "scale": slots[0][..., 0],
            "steps": nibbles_of(slots[1]) if scaling.high_bits else high,
            "entry": entry.flatten(1),
        }

    def _high_places(self, device: torch.device) -> Tensor:
        count = BLOCK // self.scaling.width
        return torch.arange(count, dtype=torch.int16, device=device) * self.scaling.high_bits


def _sign_places(device: torch.device) -> Tensor:
    """Each quad's bit, in every byte of the word of signs."""
    quads = torch.arange(BLOCK // 4, dtype=torch.int32, device=device)
    return quads // 2 + quads % 2 * 4


def _nearest(grid: Tensor, x: Tensor, importance: Tensor) -> Tensor:
    """Each entry's squared error is, but for a constant, one product."""
    sides = (x * importance, importance.expand_as(x))
    terms = torch.cat([each.reshape(-1, grid.shape[1]) for each in sides], 1)
    table = torch.cat([-2 * grid, grid.square()], 1).T
    count = _SCORES_AT_ONCE // len(grid) if x.is_cpu else 1 << 16
    return torch.cat([(some @ table).min(1).indices for some in terms.split(count)])
