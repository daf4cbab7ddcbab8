"""Which pages and which state slot each sequence has. `PagePool` holds what is in them."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import takewhile


@dataclass(slots=True)
class BlockTable:
    slot: int
    pages: list[int]
    hashes: list[bytes]
    """For its first pages, each of all the tokens up to that page's end."""
    length: int
    """How many tokens have been computed."""
    epoch: int


class Pager:
    """Only full pages are shared, so no sequence ever writes to another's."""

    def __init__(self, count: int, page_size: int, slots: int) -> None:
        self.count, self.page_size = count, page_size
        self._references: Counter[int] = Counter()
        # Stacks, since on a CPU a page that was never used has cost no memory.
        self._free, self._slots = list(range(count))[::-1], list(range(slots))[::-1]
        self._cached: OrderedDict[int, None] = OrderedDict()
        """Pages of prefixes that no sequence holds, the least recently used first."""
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._epoch = 0

    @property
    def used(self) -> int:
        return len(self._references)

    def open(self, tokens: Sequence[int], reuses: bool) -> BlockTable | None:
        """Room for all `tokens`, if there is any. The last is always left to compute."""
        hashes = self._hashes(tokens, len(tokens) - 1 if reuses else 0, [])
        known = list(takewhile(self._page_of.__contains__, hashes))
        pages = [self._page_of[each] for each in known]
        return self._open(pages, known, len(pages) * self.page_size, self._epoch, len(tokens))

    def fork(self, table: BlockTable, room: int) -> BlockTable | None:
        """The caller copies the slot, and the page that is partly full."""
        full = table.pages[: table.length // self.page_size]
        return self._open(full, table.hashes[:], table.length, table.epoch, room)

    def extend(self, table: BlockTable, room: int) -> bool:
        missing = -(-room // self.page_size) - len(table.pages)
        if missing > self.count - self.used:
            return False
        for _ in range(missing):
            table.pages.append(self._free.pop() if self._free else self._evict())
            self._references[table.pages[-1]] = 1
        return True

    def share(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Let later sequences find the pages that have filled."""
        if table.epoch == self._epoch:
            for digest in self._hashes(tokens, table.length, table.hashes):
                page = table.pages[len(table.hashes)]
                table.hashes.append(digest)
                if self._page_of.setdefault(digest, page) == page:
                    self._hash_of[page] = digest

    def close(self, table: BlockTable) -> None:
        self._slots.append(table.slot)
        # From the end: a page is of no use once one before it is gone.
        for page in reversed(table.pages):
            self._references[page] -= 1
            if not self._references[page]:
                del self._references[page]
                if page in self._hash_of:
                    self._cached[page] = None
                else:
                    self._free.append(page)

    def forget_prefixes(self) -> None:
        """For a model that may have changed. Sequences under way keep their keys to themselves."""
        self._free += self._cached
        self._cached, self._page_of, self._hash_of = OrderedDict(), {}, {}
        self._epoch += 1

    def _hashes(self, tokens: Sequence[int], length: int, known: list[bytes]) -> Iterator[bytes]:
        size, digest = self.page_size, known[-1] if known else b""
        for start in range(len(known) * size, length - size + 1, size):
            digest = sha256(digest + array("q", tokens[start : start + size]).tobytes()).digest()
            yield digest

    def _open(
        self, shared: list[int], hashes: list[bytes], length: int, epoch: int, room: int
    ) -> BlockTable | None:
        held = sum(page in self._references for page in shared)
        if not self._slots or -(-room // self.page_size) - held > self.count - self.used:
            return None
        for page in shared:
            self._cached.pop(page, None)
        self._references.update(shared)
        table = BlockTable(self._slots.pop(), shared, hashes, length, epoch)
        self.extend(table, room)
        return table

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page
