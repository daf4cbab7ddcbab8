"""Which rows and columns of each linear a rank holds."""

import math
from dataclasses import dataclass

from torch import nn

from ..backends.ops import BLOCK, TILE_ROWS, Heads
from ..families.spec import AttentionSpec, Gating, MlpSpec
from .outline import width_of


@dataclass(frozen=True)
class Rows:
    """Some outputs of a linear: a column-parallel one, in Megatron's and vLLM's words."""

    own: list[range]
    """In the order in which the share has them."""
    copies: list[range]
    """Those of `own` that another rank has as well, and answers for."""


@dataclass(frozen=True)
class Columns:
    """Some inputs of a linear: a row-parallel one, which an all-reduce follows."""

    own: range


Cuts = dict[nn.Module, Rows | Columns]


@dataclass(frozen=True)
class HeadShare:
    heads: Heads
    """As the share has them."""
    first_query: int
    first_queries: range
    """For each of the share's KV heads, the first of its queries in the whole layer."""

    @classmethod
    def of(cls, whole: Heads, part: int, parts: int) -> "HeadShare":
        """Under GQA, a KV head goes to each rank that has some of its queries."""
        count = whole.queries // parts
        # The kernels need the same number of queries for each KV head.
        group, first = math.gcd(count, whole.queries // whole.keys), part * count
        heads = Heads(count, count // group, whole.dim, whole.grouped)
        return cls(heads, first, range(first, first + count, group))


def attention_cuts(spec: AttentionSpec, share: HeadShare) -> Cuts:
    whole, dim = spec.heads, spec.heads.dim
    group, firsts = whole.queries // whole.keys, share.first_queries

    def run(head: int, count: int = 1) -> range:
        return range(head * dim, (head + count) * dim)

    def kv_rows(start: int, stride: int = 1) -> Rows:
        runs = [run(start + first // group * stride) for first in firsts]
        pairs = zip(runs, firsts, strict=True)
        return Rows(runs, [each for each, first in pairs if first % group])

    queries = run(share.first_query, share.heads.queries)
    output: Cuts = {spec.output: Columns(queries)}
    if len(spec.qkv) == 3:
        rows = Rows([queries], []), kv_rows(0), kv_rows(0)
        return output | dict(zip(spec.qkv, rows, strict=True))
    if whole.grouped:
        keys, values = kv_rows(group, group + 2), kv_rows(group + 1, group + 2)
        asking = [run(first // group * 2 + first, firsts.step) for first in firsts]
        own = [each for head in zip(asking, keys.own, values.own, strict=True) for each in head]
    else:
        keys, values = kv_rows(whole.queries), kv_rows(whole.queries + whole.keys)
        own = [queries, *keys.own, *values.own]
    return output | {spec.qkv[0]: Rows(own, keys.copies + values.copies)}


def mlp_cuts(spec: MlpSpec, unit: int, part: int, parts: int) -> Cuts:
    """In whole `unit`s, or else blocks, if there are enough of those to go round."""
    width = width_of(spec.output)
    unit = next(each for each in (unit, BLOCK, 1) if width >= each * parts)
    units = -(-width // unit)
    start, stop = (min(units * each // parts * unit, width) for each in (part, part + 1))
    own = [range(start, stop)]
    if isinstance(gating := spec.activation, Gating):
        ups = range(width + start, width + stop)
        own = [range(2 * start, 2 * stop)] if gating.interleaved else [*own, ups]
    cuts: Cuts = dict.fromkeys(spec.inputs, Rows(own, []))
    return cuts | {spec.output: Columns(range(start, stop))}


def vocabulary_cut(size: int, rank: int, ranks: int) -> tuple[range, Rows]:
    """The rank's ids, and their rows. The last ranks are padded with copies of the first row."""
    count = -(-size // (ranks * TILE_ROWS)) * TILE_ROWS
    ids = range(min(rank * count, size), min((rank + 1) * count, size))
    padding = [range(1)] * (count - len(ids))
    return ids, Rows([ids, *padding], padding)
