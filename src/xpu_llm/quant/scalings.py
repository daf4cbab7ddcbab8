"""The ways in which a format turns levels into weights: `weight = scale * level + minimum`.

A scaling stores fields, each a [row, group of columns] tensor. It says how they give every group's
scale and minimum, how to choose them, and where their bytes go. csrc/scalings.h reads them too.
"""

# ruff: noqa: RUF012 (`Layout` is read-only)
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.ops import BLOCK
from ..backends.search import divided, fit, peak_of
from . import search
from .levels import Fractions, Integers, Levels

Fields = dict[str, Tensor]
Layout = Mapping[str, tuple[torch.dtype, int]]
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
    fields: Layout
    """Each field's dtype, and the number of columns that share one value of it."""
    largest = _HALF_MAX
    """The largest scale."""

    @abstractmethod
    def terms(self, fields: Fields) -> tuple[Tensor, Tensor | None]:
        """Each group's scale and minimum, in float32."""

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        """`x` is [row, group, weight], in whole super-blocks. `importance` is [group, weight]."""
        raise NotImplementedError("A trellis format chooses its scales with its codes.")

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


def _paired(nibbles: Tensor) -> Tensor:
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def nibble_words(nibbles: Tensor) -> Tensor:
    return _words(_paired(nibbles), 4)


def nibbles_of(words: Tensor) -> Tensor:
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


class Symmetric(Scaling):
    trailer = (_HALF,)
    fields: Layout = {"scale": (torch.float16, BLOCK)}

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return fields["scale"].float(), None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        if isinstance(levels, Integers) and levels.high == 127:
            # At 8 bits, a search gains less than rounding the activations loses.
            return {"scale": _half(peak_of(x) / levels.low)}
        return {"scale": _half(fit(search.symmetric(levels), x, importance)[0])}


class Affine(Scaling):
    trailer = (_HALF, _HALF)
    fields: Layout = {"scale": (torch.float16, BLOCK), "minimum": (torch.float16, BLOCK)}

    def terms(self, fields: Fields) -> tuple[Tensor, Tensor]:
        return fields["scale"].float(), fields["minimum"].float()

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        scale, minimum = fit(search.affine(levels), x, importance)
        return {"scale": _half(scale), "minimum": _half(minimum)}


class ZeroPoint(Scaling):
    """`scale * (code - zero)`, as GPTQ and AWQ have it. A float16 minimum would round that."""

    super_block = 8
    header: tuple[Slot, ...] = (Slot(torch.int32),)
    trailer: tuple[Slot, ...] = (_HALF,)
    fields: Layout = {"scale": (torch.float16, BLOCK), "zero": (torch.uint8, BLOCK)}

    def terms(self, fields: Fields) -> tuple[Tensor, Tensor]:
        scale = fields["scale"].float()
        return scale, -scale * fields["zero"]

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        scale, minimum = _fit_through_zero(x, importance, levels)
        zero = levels.codes_for(divided(-minimum, scale))
        return {"scale": _half(scale), "zero": zero}

    def to_slots(self, fields: Fields) -> list[Tensor]:
        return [nibble_words(fields["zero"]), fields["scale"][..., None]]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        return {"zero": nibbles_of(slots[0]), "scale": slots[1][..., 0]}


class GroupZeroPoint(ZeroPoint):
    """The same for groups of 64 or 128, whose scales are in the header too."""

    def __init__(self, group: int) -> None:
        self.group, self._count = group, self.super_block * BLOCK // group
        self.header, self.trailer = (Slot(torch.float16, self._count), Slot(torch.int16)), ()
        self.fields = {"scale": (torch.float16, group), "zero": (torch.uint8, group)}

    def to_slots(self, fields: Fields) -> list[Tensor]:
        scale, zero = (fields[name].unflatten(1, (-1, self._count)) for name in self.fields)
        nibbles = F.pad(zero, (0, 4 - self._count)).flatten(1)
        return [scale, reinterpreted(_paired(nibbles), torch.int16)[..., None]]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        zero = nibbles_of(slots[1]).unflatten(1, (-1, 4))[..., : self._count]
        return {"scale": slots[0].flatten(1), "zero": zero.flatten(1)}


class SuperBlockAffine(Scaling):
    """`scale * steps * code - minimum_scale * minimum_steps`, as in the K-quants Q4_K and Q5_K.

    The super-block scales are llama.cpp's `d` and `dmin`, and a block's 6-bit steps its `scales`.
    """

    super_block = 8
    header: tuple[Slot, ...] = (_HALF, _HALF, Slot(torch.int32, 2), Slot(torch.int32))
    fields: Layout = {
        "scale": (torch.float16, 8 * BLOCK),
        "minimum_scale": (torch.float16, 8 * BLOCK),
        "steps": (torch.uint8, BLOCK),
        "minimum_steps": (torch.uint8, BLOCK),
    }
    _most_steps = 63

    def terms(self, fields: Fields) -> tuple[Tensor, Tensor]:
        minimum = -_times(fields["minimum_scale"], fields["minimum_steps"])
        return _times(fields["scale"], fields["steps"]), minimum

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        scales, minimums = _fit_through_zero(x, importance, levels)
        groups = self.super_block * BLOCK // self.group
        scale, steps = _in_steps(scales, groups, 0, self._most_steps)
        minimum_scale, minimum_steps = _in_steps(-minimums, groups, 0, self._most_steps)
        chosen = scale, minimum_scale, steps.to(torch.uint8), minimum_steps.to(torch.uint8)
        return dict(zip(self.fields, chosen, strict=True))

    def to_slots(self, fields: Fields) -> list[Tensor]:
        minimum = fields["minimum_steps"]
        return [
            fields["scale"][..., None],
            fields["minimum_scale"][..., None],
            _words(fields["steps"] | (minimum >> 4) << 6, self.super_block),
            nibble_words(minimum & 15),
        ]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        both = _bytes(slots[2])
        minimum = (both >> 6) << 4 | nibbles_of(slots[3])
        found = slots[0][..., 0], slots[1][..., 0], both & 63, minimum
        return dict(zip(self.fields, found, strict=True))


class HalfBlockAffine(SuperBlockAffine):
    """The same with 4-bit steps for half a block: Q2_K."""

    group = BLOCK // 2
    header = (_HALF, _HALF, Slot(torch.int32, 4))
    fields: Layout = {
        **SuperBlockAffine.fields,
        "steps": (torch.uint8, group),
        "minimum_steps": (torch.uint8, group),
    }
    _most_steps = 15

    def to_slots(self, fields: Fields) -> list[Tensor]:
        both = _words(fields["steps"] | fields["minimum_steps"] << 4, 2 * self.super_block)
        return [fields["scale"][..., None], fields["minimum_scale"][..., None], both]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        both = _bytes(slots[2])
        found = slots[0][..., 0], slots[1][..., 0], both & 15, both >> 4
        return dict(zip(self.fields, found, strict=True))


class SuperBlockSymmetric(Scaling):
    """`scale * steps * level`, with signed 8-bit steps: Q6_K, Q3_K and IQ4_XS."""

    super_block = 8

    def __init__(self, group: int) -> None:
        self.group, self._count = group, self.super_block * BLOCK // group
        self.header = (_HALF, Slot(torch.int32, self._count // 4))
        self.fields = {"scale": (torch.float16, 8 * BLOCK), "steps": (torch.int8, group)}

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return _times(fields["scale"], fields["steps"]), None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        scales, _ = fit(search.symmetric(levels), x, importance)
        scale, steps = _in_steps(scales, self._count, -127, 127)
        return {"scale": scale, "steps": steps.to(torch.int8)}

    def to_slots(self, fields: Fields) -> list[Tensor]:
        biased = fields["steps"].view(torch.uint8) ^ 128
        return [fields["scale"][..., None], _words(biased, self._count)]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        return {"scale": slots[0][..., 0], "steps": (_bytes(slots[1]) ^ 128).view(torch.int8)}


class Wide(Scaling):
    """A float32 scale for 128 columns, which holds any FP8 checkpoint's scales exactly."""

    group = 4 * BLOCK
    super_block = 4
    header = (Slot(torch.float32),)
    fields: Layout = {"scale": (torch.float32, 4 * BLOCK)}

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return fields["scale"], None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        return {"scale": peak_of(x).abs() / levels.high}


class _HeaderScales(Scaling):
    """One field, in a header for 128 columns."""

    super_block = 4

    def to_slots(self, fields: Fields) -> list[Tensor]:
        (field,) = fields.values()
        by_header = field.unflatten(1, (-1, self.super_block * BLOCK // self.group))
        return [reinterpreted(by_header, self.header[0].dtype)]

    def from_slots(self, slots: list[Tensor]) -> Fields:
        ((name, (dtype, _)),) = self.fields.items()
        return {name: reinterpreted(slots[0].flatten(1), dtype)}


class Absmax(_HeaderScales):
    """A float16 scale for 64 columns, as bitsandbytes has it."""

    group = 2 * BLOCK
    header = (Slot(torch.float16, 2),)
    fields: Layout = {"scale": (torch.float16, group)}

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return fields["scale"].float(), None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        assert isinstance(levels, Fractions)
        scale, _ = fit(search.symmetric(levels.rounded), x, importance)
        return {"scale": _half(scale * levels.parts)}


class PowerOfTwo(_HeaderScales):
    """MXFP4's E8M0 scale, halved because the levels count halves. An exponent of 0 gives zero."""

    header = (Slot(torch.int32),)
    fields: Layout = {"exponent": (torch.uint8, BLOCK)}
    largest = 2.0**123

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return (fields["exponent"].int() << 23).view(torch.float32) / 2, None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        def error(exponent: Tensor) -> Tensor:
            unit = divided(x, self.terms({"exponent": exponent})[0][..., None])
            return ((levels.of(levels.codes_for(unit.clone())) - unit).square() * importance).sum(
                -1
            )

        # The first that clips no weight, or the one below it, whose errors count a quarter.
        upper = ((peak_of(x).abs() / levels.high).log2().ceil() + 128).clamp_(1, 252)
        upper = upper.nan_to_num_(1).to(torch.uint8)
        return {"exponent": torch.where(error(upper - 1) < 4 * error(upper), upper - 1, upper)}


class Fp8Scales(_HeaderScales):
    """NVFP4's E4M3 scale for 16 columns, halved because the levels count halves."""

    group = BLOCK // 2
    header = (Slot(torch.int32, 2),)
    fields: Layout = {"scale": (torch.float8_e4m3fn, group)}
    largest = torch.finfo(torch.float8_e4m3fn).max / 2

    def terms(self, fields: Fields) -> tuple[Tensor, None]:
        return fields["scale"].float() / 2, None

    def fit(self, x: Tensor, importance: Tensor, levels: Levels) -> Fields:
        scale = fit(search.symmetric(levels), x, importance)[0].abs().clamp_max(self.largest)
        return {"scale": (2 * scale).to(torch.float8_e4m3fn)}

    def to_slots(self, fields: Fields) -> list[Tensor]:
        if (fields["scale"].view(torch.uint8) > 128).any():
            raise ValueError("The scales of nvfp4 cannot be negative.")
        return super().to_slots(fields)
