"""Which roundings the scale search tries, for each kind of levels."""

from functools import cache

from ..backends.search import Search
from .levels import Integers, Levels, Table

# Where a group's largest weight is put, as shares of the lowest level and of the highest. A share
# over 1 clips that weight, for finer steps between the others.
_SHARES_OF_LOW = (1.0, 0.85, 0.875, 0.9, 0.925, 0.95, 0.975, 1.025, 1.05, 1.075, 1.1, 1.13, 1.17)
_SHARES_OF_HIGH = (1.0, 0.9, 0.95, 1.05, 1.1, 1.16)
# How far the lowest and the highest weight are put beyond the end codes, in steps.
_OVERHANGS = (0.0, -0.35, 0.3, 0.65)


@cache
def symmetric(levels: Levels) -> Search:
    """The levels may reach further down than up, so a scale takes either sign."""
    assert isinstance(levels, Integers | Table)
    # With more levels, a step is a smaller share, and so is the room to gain anything.
    reach = 8 / -levels.low if isinstance(levels, Integers) else 1
    ends = [(levels.low, _SHARES_OF_LOW), (levels.high, _SHARES_OF_HIGH)]
    gains = (end * (1 + (share - 1) * reach) for end, shares in ends for share in shares)
    return Search(tuple((gain, 0.0) for gain in gains), levels.ascending, levels.round_, False)


@cache
def affine(levels: Levels) -> Search:
    assert isinstance(levels, Integers)
    trials = tuple((levels.high + a + b, -a) for a in _OVERHANGS for b in _OVERHANGS)
    return Search(trials, levels.ascending, levels.round_, True)
