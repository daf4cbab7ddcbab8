"""What a code stands for, before any scale: an integer, an entry of a table, or an 8-bit float."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class Integers:
    """`code + low`."""

    low: int
    high: int

    @property
    def ascending(self) -> tuple[int, ...]:
        return tuple(range(self.low, self.high + 1))

    def of(self, codes: Tensor) -> Tensor:
        return codes.float().add_(self.low)

    def round_(self, x: Tensor) -> Tensor:
        """The nearest levels. This may overwrite `x`."""
        return x.round_().clamp_(self.low, self.high)

    def codes_for(self, x: Tensor) -> Tensor:
        return self.round_(x).sub_(self.low).to(torch.uint8)


@dataclass(frozen=True)
class Table:
    """One of 16 signed bytes, so that the kernels can still multiply integers."""

    values: tuple[int, ...]

    @property
    def low(self) -> int:
        return min(self.values)

    @property
    def high(self) -> int:
        return max(self.values)

    @property
    def ascending(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.values)))

    def of(self, codes: Tensor) -> Tensor:
        return _take(_lookups(self.values, codes.device)[0], codes)

    def round_(self, x: Tensor) -> Tensor:
        return _take(_lookups(self.values, x.device)[1], _half_steps(x))

    def codes_for(self, x: Tensor) -> Tensor:
        return _take(_lookups(self.values, x.device)[2], _half_steps(x))


@dataclass(frozen=True)
class Fractions:
    """One of 16 floats from -1 to 1. Kernels that multiply integers round them to 127ths."""

    values: tuple[float, ...]
    low, high, parts = -1, 1, 127

    @property
    def rounded(self) -> Table:
        return Table(tuple(round(self.parts * each) for each in self.values))

    def of(self, codes: Tensor) -> Tensor:
        return _take(_lookups(self.values, codes.device)[0], codes)

    def codes_for(self, x: Tensor) -> Tensor:
        return self.rounded.codes_for(x.mul_(self.parts))


@dataclass(frozen=True)
class Floats:
    dtype: torch.dtype

    @property
    def low(self) -> float:
        return -self.high

    @property
    def high(self) -> float:
        return torch.finfo(self.dtype).max

    def of(self, codes: Tensor) -> Tensor:
        return codes.view(self.dtype).float()

    def codes_for(self, x: Tensor) -> Tensor:
        return x.clamp_(self.low, self.high).to(self.dtype).view(torch.uint8)


Levels = Integers | Table | Fractions | Floats


def _take(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.int().flatten()).view(indices.shape)


def _half_steps(x: Tensor) -> Tensor:
    """The nearest integer level changes only at multiples of a half, so 512 cases cover a byte."""
    return x.mul_(2).add_(256).nan_to_num_(256).clamp_(0, 511)


@cache
def _lookups(values: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The level of each code, and the nearest level and code for each half step."""
    with torch.inference_mode(False):
        levels = torch.tensor(values, dtype=torch.float32, device=device)
        middles = (torch.arange(512, dtype=torch.float32, device=device) - 255.5) / 2
        codes = (middles[:, None] - levels).abs().argmin(1)
        return levels, levels[codes], codes.to(torch.uint8)
