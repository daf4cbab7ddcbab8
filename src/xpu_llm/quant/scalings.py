"""The ways in which a format turns levels into weights: `weight = scale * level + minimum`.

A scaling stores fields, each a [row, group of columns] tensor. It says how they give every group's
scale and minimum, how to choose them, and where their bytes go. csrc/tiles.h reads the same bytes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..backends.ops import BLOCK
from ..backends.search import divided, fit, peak_of
from . import search
from .levels import Integers, Levels

Fields = dict[str, Tensor]
_HALF_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Slot:
    """`count` runs of 16 values, one for each row of a tile."""

    dtype: torch.dtype
    count: int = 1


_HALF = Slot(torch.float16)


class Scaling(ABC):
    group = BLOCK
    """Columns that share a scale and a minimum."""
    super_block = 1
    """The number of blocks that share a header."""
    header: tuple[Slot, ...] = ()
    trailer: tuple[Slot, ...] = ()
    """What follows each block's codes."""
    fields: ClassVar[dict[str, tuple[torch.dtype, int]]]
    """Each field's dtype, and the number of columns that share one value of it."""

    @abstractmethod
    def terms(self, fields: Fields) -> tuple[Tensor, Tensor | None]:
        """Each group's scale and minimum, in float32."""

    @abstractmethod
    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        """`x` is [row, group, weight], in whole super-blocks. `importance` is [group, weight]."""

    def to_slots(self, fields: Fields) -> list[Tensor]:
        """The header's slots and then the trailer's, each as [row, (super-)block, count]."""
        return [fields[name][..., None] for name in self.fields]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        return {name: slot[..., 0] for name, slot in zip(self.fields, slots, strict=True)}


def reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of the last axis's bytes, as `dtype`. A view would refuse most strides and offsets."""
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(dtype)
    return flat.view(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize // dtype.itemsize)


def _half(x: Tensor) -> Tensor:
    return x.clamp(-_HALF_MAX, _HALF_MAX).half()


def _times(shared: Tensor, steps: Tensor) -> Tensor:
    return (shared.float()[..., None] * steps.unflatten(1, (shared.shape[1], -1))).flatten(1)


def _in_steps(values: Tensor, groups: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    """`values` as small integers, and a float16 step for every `groups` of them."""
    values = values.unflatten(1, (-1, groups))
    step = _half(peak_of(values) / (low or high))
    return step, divided(values, step.float()[..., None]).round_().clamp_(low, high).flatten(1)


def _fit_through_zero(x: Tensor, importance: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
    """Scales and minimums whose range takes in zero, where that must be one of the codes."""
    scale, minimum = fit(search.affine(levels), x, importance)
    top = (minimum + scale * levels.high).clamp_min(0)
    minimum = minimum.clamp_max(0)
    return (top - minimum) / levels.high, minimum


def _words(small: Tensor, per_super_block: int) -> Tensor:
    return reinterpreted(small.unflatten(1, (-1, per_super_block)), torch.int32)


def _bytes(words: Tensor) -> Tensor:
    return reinterpreted(words.flatten(1), torch.uint8)


def _nibble_words(nibbles: Tensor) -> Tensor:
    return _words(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, 4)


def _nibbles(words: Tensor) -> Tensor:
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


class Symmetric(Scaling):
    trailer = (_HALF,)
    fields: ClassVar = {"scale": (torch.float16, BLOCK)}

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return fields["scale"].float(), None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        if isinstance(levels, Integers) and levels.high == 127:
            # At 8 bits, a search gains less than rounding the activations loses.
            return {"scale": _half(peak_of(x) / levels.low)}
        return {"scale": _half(fit(search.symmetric(levels), x, importance)[0])}


class Affine(Scaling):
    trailer = (_HALF, _HALF)
    fields: ClassVar = {"scale": (torch.float16, BLOCK), "minimum": (torch.float16, BLOCK)}

    def terms(self, fields: Fields) -> tuple[Tensor, Tensor]:
        return fields["scale"].float(), fields["minimum"].float()

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        scale, minimum = fit(search.affine(levels), x, importance)
        return {"scale": _half(scale), "minimum": _half(minimum)}


class ZeroPoint(Scaling):
    """`scale * (code - zero)`, as GPTQ and AWQ have it. A float16 minimum would round that."""

    super_block = 8
    header = (Slot(torch.int32),)
    trailer = (_HALF,)
    fields: ClassVar = {"scale": (torch.float16, BLOCK), "zero": (torch.uint8, BLOCK)}

    def terms(self, fields: Fields) -> tuple[Tensor, Tensor]:
        scale = fields["scale"].float()
        return scale, -scale * fields["zero"]

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        scale, minimum = _fit_through_zero(x, importance, levels)
        zero = levels.codes_for(divided(-minimum, scale))
        return {"scale": _half(scale), "zero": zero}

    def to_slots(self, fields: Fields) -> list[Tensor]:
        return [_nibble_words(fields["zero"]), fields["scale"][..., None]]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        return {"zero": _nibbles(slots[0]), "scale": slots[1][..., 0]}


class SuperBlockAffine(Scaling):
    """`scale * steps * code - minimum_scale * minimum_steps`, as in the K-quants Q4_K and Q5_K.

    The super-block scales are llama.cpp's `d` and `dmin`, and a block's 6-bit steps its `scales`.
    """

    super_block = 8
    header = (_HALF, _HALF, Slot(torch.int32, 2), Slot(torch.int32))
    fields: ClassVar = {
        "scale": (torch.float16, 8 * BLOCK),
        "minimum_scale": (torch.float16, 8 * BLOCK),
        "steps": (torch.uint8, BLOCK),
        "minimum_steps": (torch.uint8, BLOCK),
    }

    def terms(self, fields: Fields) -> tuple[Tensor, Tensor]:
        minimum = -_times(fields["minimum_scale"], fields["minimum_steps"])
        return _times(fields["scale"], fields["steps"]), minimum

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        scales, minimums = _fit_through_zero(x, importance, levels)
        scale, steps = _in_steps(scales, self.super_block, 0, 63)
        minimum_scale, minimum_steps = _in_steps(-minimums, self.super_block, 0, 63)
        chosen = scale, minimum_scale, steps.to(torch.uint8), minimum_steps.to(torch.uint8)
        return dict(zip(self.fields, chosen, strict=True))

    def to_slots(self, fields: Fields) -> list[Tensor]:
        minimum = fields["minimum_steps"]
        return [
            fields["scale"][..., None],
            fields["minimum_scale"][..., None],
            _words(fields["steps"] | (minimum >> 4) << 6, self.super_block),
            _nibble_words(minimum & 15),
        ]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        both = _bytes(slots[2])
        minimum = (both >> 6) << 4 | _nibbles(slots[3])
        found = slots[0][..., 0], slots[1][..., 0], both & 63, minimum
        return dict(zip(self.fields, found, strict=True))


class SuperBlockSymmetric(Scaling):
    """`scale * steps * level`, with signed 8-bit steps for half a block: Q6_K."""

    group = BLOCK // 2
    super_block = 8
    header = (_HALF, Slot(torch.int32, 4))
    fields: ClassVar = {"scale": (torch.float16, 8 * BLOCK), "steps": (torch.int8, BLOCK // 2)}

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return _times(fields["scale"], fields["steps"]), None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        scales, _ = fit(search.symmetric(levels), x, importance)
        scale, steps = _in_steps(scales, 2 * self.super_block, -127, 127)
        return {"scale": scale, "steps": steps.to(torch.int8)}

    def to_slots(self, fields: Fields) -> list[Tensor]:
        biased = fields["steps"].view(torch.uint8) ^ 128
        return [fields["scale"][..., None], _words(biased, 2 * self.super_block)]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        return {"scale": slots[0][..., 0], "steps": (_bytes(slots[1]) ^ 128).view(torch.int8)}


class Wide(Scaling):
    """A float32 scale for 128 columns, which holds any FP8 checkpoint's scales exactly."""

    group = 4 * BLOCK
    super_block = 4
    header = (Slot(torch.float32),)
    fields: ClassVar = {"scale": (torch.float32, 4 * BLOCK)}

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return fields["scale"], None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        return {"scale": peak_of(x).abs() / levels.high}
