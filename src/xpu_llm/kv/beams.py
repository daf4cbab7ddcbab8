"""Lets beam search reorder a cache through a table, and leave its keys and values where they are.

Each row of a layer's storage is cut into pages. A full page is never written again, so any number
of sequences can read it. The page that a sequence appends to is always in its own row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..backends.step import KvPages

# The CPU kernel's tile of keys, which a smaller page would cut short.
PAGE_TOKENS = 64


def page_start(position: int) -> int:
    return position - position % PAGE_TOKENS


@dataclass(frozen=True)
class Ancestry:
    """Which row of the storage holds each sequence's keys, for stretches of whole pages."""

    stretches: tuple[tuple[int, tuple[int, ...]], ...]
    """The position where each ends, and a row for each sequence. Later keys are in their own."""

    def between(self, begin: int, end: int) -> Iterator[tuple[int, int, Sequence[int]]]:
        """The start, the end and the rows of each stretch of these positions."""
        own = range(len(self.stretches[0][1]))
        for stop, rows in (*self.stretches, (end, own)):
            if (stop := min(stop, end)) > begin:
                yield begin, stop, rows
                begin = stop

    def block_table(self, pages: KvPages, length: int) -> list[list[int]]:
        """For `as_pages(pages)`, and sequences of `length` tokens."""
        table: list[list[int]] = [[] for _ in range(len(pages.keys))]
        end = page_start(length + PAGE_TOKENS - 1)
        for begin, stop, rows in self.between(pages.first, end):
            column, count = (begin - pages.first) // PAGE_TOKENS, (stop - begin) // PAGE_TOKENS
            for listed, row in zip(table, rows, strict=True):
                page = row * _pages_in_a_row(pages.keys) + column
                listed += range(page, page + count)
        return table


def reordered(ancestry: Ancestry | None, parents: Sequence[int], length: int) -> Ancestry | None:
    """Once sequence `s` continues sequence `parents[s]`. None if all are in their own rows."""
    own = tuple(range(len(parents)))
    stretches: list[tuple[int, tuple[int, ...]]] = []
    for _, stop, rows in (ancestry or Ancestry(((0, own),))).between(0, page_start(length)):
        inherited = tuple(rows[parent] for parent in parents)
        # Beams soon agree on their older keys, which keeps the stretches few.
        if stretches and stretches[-1][1] == inherited:
            stretches.pop()
        stretches.append((stop, inherited))
    return None if all(rows == own for _, rows in stretches) else Ancestry(tuple(stretches))


def _pages_in_a_row(storage: Tensor) -> int:
    return storage.shape[1] * storage.shape[2] // PAGE_TOKENS


def as_pages(pages: KvPages) -> KvPages:
    """A view of contiguous storage, with a page starting at every `PAGE_TOKENS` slots of it.

    Only those that start in a row's first head make sense, and a block table names no others.
    """

    def view(storage: Any) -> Any:
        if storage is None:
            return None
        rows, heads, slots, *rest = storage.shape
        count = (rows - 1) * _pages_in_a_row(storage) + slots // PAGE_TOKENS
        strides = storage.stride()[1:]
        return storage.as_strided(
            (count, heads, PAGE_TOKENS, *rest), (PAGE_TOKENS * strides[1], *strides)
        )

    keys, values, key_scales, value_scales = map(view, pages.parts)
    return KvPages(keys, values, key_scales, value_scales, pages.first, pages.key_profile)
