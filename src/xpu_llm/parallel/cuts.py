"""Which rows and columns of a weight a rank holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from torch import nn

from ..backends.ops import TILE_ROWS


@dataclass(frozen=True)
class Rows:
    """Some outputs of a linear: a column-parallel one, in Megatron's and vLLM's words."""

    own: list[range]
    """In the order in which the share has them. Those below 0 are rows of zeros."""
    copies: list[range] = field(default_factory=list)
    """Those of `own` that another rank has as well, and answers for."""

    @property
    def count(self) -> int:
        return sum(map(len, self.own))

    def among(self, rows: range) -> "Rows":
        """For the one of several linears, side by side, that has these `rows`."""

        def kept(runs: list[range]) -> list[range]:
            inside = (run for run in runs if run.start in rows)
            return [range(run.start - rows.start, run.stop - rows.start) for run in inside]

        return Rows(kept(self.own), kept(self.copies))


@dataclass(frozen=True)
class Columns:
    """Some inputs of a linear: a row-parallel one, which an all-reduce follows."""

    own: range


Cut = Rows | Columns
Cuts = dict[nn.Module, Cut]


class Shared(int):
    """A number of rows that a whole group of heads has, and not each of them."""


@dataclass(frozen=True)
class HeadShare:
    """A rank's heads, of some that form groups: around a KV head, a key, or Mamba's B and C.

    What a group shares goes to each rank that has some of its heads.
    """

    whole_groups: int
    whole_size: int
    firsts: range
    """For each of the share's groups, its first head in the whole layer."""

    @classmethod
    def of(cls, heads: int, groups: int, part: int, parts: int) -> "HeadShare":
        count, size = heads // parts, heads // groups
        # The kernels need equal groups.
        return cls(groups, size, range(part * count, (part + 1) * count, math.gcd(count, size)))

    @property
    def count(self) -> int:
        return self.firsts.stop - self.firsts.start

    @property
    def groups(self) -> int:
        return len(self.firsts)

    def columns(self, dim: int) -> Columns:
        return Columns(range(self.firsts.start * dim, self.firsts.stop * dim))

    def rows(self, *dims: int, grouped: bool = False) -> Rows:
        """Of a weight that has parts with these `dims` in turn, or all of them for each group."""
        sizes = [dim * (1 if isinstance(dim, Shared) else self.whole_size) for dim in dims]
        places = list(product(self.firsts, range(len(dims))))
        rows = Rows([])
        for first, index in places if grouped else sorted(places, key=lambda place: place[1]):
            (group, head), dim, before = divmod(first, self.whole_size), dims[index], sizes[:index]
            start = sum(before) * self.whole_groups + group * sizes[index]
            start = sum(before) + group * sum(sizes) if grouped else start
            if isinstance(dim, Shared):
                rows.own.append(range(start, start + dim))
                rows.copies.extend(rows.own[-1:] * (head > 0))
            else:
                rows.own.append(range(start + head * dim, start + (head + self.firsts.step) * dim))
        return rows


def channels_of(width: int, units: Sequence[int], part: int, parts: int) -> range:
    """In the first of the `units` of which there are enough to go round."""
    unit = next(each for each in units if width >= each * parts)
    count = -(-width // unit)
    return range(*(min(count * each // parts * unit, width) for each in (part, part + 1)))


def vocabulary_cut(size: int, rank: int, ranks: int) -> tuple[range, Rows]:
    """The rank's ids, and their rows. The last ranks are padded with copies of the first row."""
    count = -(-size // (ranks * TILE_ROWS)) * TILE_ROWS
    ids = range(min(rank * count, size), min((rank + 1) * count, size))
    padding = [range(1)] * (count - len(ids))
    return ids, Rows([ids, *padding], padding)
