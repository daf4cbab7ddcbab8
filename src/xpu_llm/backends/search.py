"""The scale search: tries several roundings of each group of weights, and keeps the best fit.

It is no op of a plan, but has a native version too: in PyTorch it takes ten times as long.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import cpu
from .boundary.checks import address_of

MAX_GROUP = 32
# Below this, the rounded values are all alike but for float error.
_LEAST_VARIANCE = 1e-3


@dataclass(frozen=True)
class Search:
    """A group is brought to 0..1 if `has_minimum`, and otherwise divided by its largest weight.

    Each trial rounds `gain * that + shift` to the nearest level, and fits a scale and a minimum
    to those levels by weighted least squares.
    """

    trials: tuple[tuple[float, float], ...]
    """Each one's gain and shift."""
    levels: tuple[int, ...]
    """Ascending."""
    round_: Callable[[Tensor], Tensor]
    has_minimum: bool


def divided(x: Tensor, by: Tensor) -> Tensor:
    """Zero where `by` is."""
    return x / torch.where(by == 0, torch.inf, by)


def peak_of(x: Tensor) -> Tensor:
    """Along the last axis, the value of the largest magnitude, with its sign."""
    low, high = x.amin(-1), x.amax(-1)
    return torch.where(-low >= high, low, high)


def fit_in_torch(search: Search, x: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    origin = x.amin(-1) if search.has_minimum else torch.zeros_like(x[..., 0])
    extent = x.amax(-1) - origin if search.has_minimum else peak_of(x)
    unit = divided(x - origin[..., None], extent[..., None])

    def mean(values: Tensor) -> Tensor:
        return (values * importance).sum(-1)

    def center(values: Tensor) -> Tensor:
        return mean(values) if search.has_minimum else torch.zeros_like(origin)

    middle = center(unit)
    centered = unit - middle[..., None]
    best = torch.full_like(origin, 1 / search.trials[0][0])
    floor, most = torch.zeros_like(origin), torch.zeros_like(origin)
    for gain, shift in search.trials:
        rounded = search.round_(unit * gain + shift)
        level = center(rounded)
        overlap, variance = mean(rounded * centered), mean(rounded.square()) - level.square()
        scale = torch.where(variance > _LEAST_VARIANCE, overlap / variance, 0)
        # Least squares leaves the weights' own variance, less this.
        explained = overlap * scale
        best = torch.where(explained > most, scale, best)
        floor = torch.where(explained > most, middle - scale * level, floor)
        most = torch.maximum(most, explained)
    return best * extent, origin + floor * extent


def fit_natively(
    search: Search, x: Tensor, importance: Tensor, isa: str | None = None
) -> tuple[Tensor, Tensor]:
    rows, groups, group = x.shape
    x, importance = (each.to("cpu", torch.float32).contiguous() for each in (x, importance))
    if group not in (MAX_GROUP // 2, MAX_GROUP) or importance.shape != (groups, group):
        raise ValueError(f"Cannot search {list(x.shape)} with {list(importance.shape)} weighing.")
    trials, levels = x.new_tensor(search.trials), x.new_tensor(search.levels)
    scales, minimums = x.new_empty(2, rows, groups)
    addresses = [address_of(each) for each in (x, importance, trials, levels, scales, minimums)]
    cpu.search(isa, *addresses, rows, groups, group, len(trials), len(levels), search.has_minimum)
    return scales, minimums


def fit(search: Search, x: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and minimum of each group of [row, group, weight] floats.

    `importance` is [group, weight], and weighs the squared errors.
    """
    importance = divided(importance, importance.sum(-1, keepdim=True))
    if type(x) is Tensor and x.is_cpu and x.shape[-1] <= MAX_GROUP and cpu.is_available():
        return fit_natively(search, x, importance)
    return fit_in_torch(search, x, importance)
