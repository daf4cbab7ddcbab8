"""Which pages and which state slot each sequence has. `PagePool` holds what is in them."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import takewhile

from .snapshots import Snapshots

# A chat template may rewrite the header of the answer, with which a prompt ends.
_HEADER_TOKENS = 16
# A long prompt has a snapshot this often, for those that are cancelled or edited.
_SNAPSHOT_TOKENS = 1024


class Prefix:
    """Names each page of a growing sequence by all that its keys depend on."""

    def __init__(self, tokens: Sequence[int], salts: Sequence[tuple[int, bytes]] = ()) -> None:
        """A salt is what counts besides the ids, from a position on: an adapter, or an image."""
        self.tokens, self._salts, self._hashes = tokens, salts, list[bytes]()

    def hashes(self, pages: int, size: int) -> list[bytes]:
        known = self._hashes
        for start in range(len(known) * size, pages * size, size):
            salts = repr([each for each in self._salts if start <= each[0] < start + size])
            ids = array("q", self.tokens[start : start + size]).tobytes()
            known.append(sha256(b"".join([*known[-1:], ids, salts.encode()])).digest())
        return known[:pages]


@dataclass(slots=True)
class BlockTable:
    prefix: Prefix
    slot: int
    pages: list[int]
    hashes: list[bytes]
    """For its first pages, each of all the tokens up to that page's end."""
    length: int
    """How many tokens have been computed."""
    epoch: int
    opened: int
    """How many tokens it had at first."""
    stops: list[int] = field(default_factory=list)
    """The lengths within those at which its recurrent state is saved."""
    branch: int = 0
    """Where it parts from an earlier sequence."""
    latest: bytes = b""
    """Its last snapshot after those tokens, which the next replaces."""


class Pager:
    """Only full pages are shared, so no sequence ever writes to another's."""

    def __init__(
        self, count: int, page_size: int, slots: int, snapshots: Snapshots | None = None
    ) -> None:
        """With `snapshots`, a prefix is of use only as far as one of them."""
        self.count, self.page_size, self.snapshots = count, page_size, snapshots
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

    @property
    def cached(self) -> int:
        return len(self._cached)

    def open(self, prefix: Prefix, reusable: int) -> BlockTable | None:
        """Room for all its tokens, if there is any. Up to `reusable` may be computed already."""
        size, snapshots = self.page_size, self.snapshots
        known = list(takewhile(self._page_of.__contains__, prefix.hashes(reusable // size, size)))
        matched = len(known) * size
        if snapshots:
            del known[max(snapshots.ends_in(known), default=0) :]
        pages = [self._page_of[each] for each in known]
        table = self._open(prefix, pages, known, len(pages) * size, self._epoch)
        if table and snapshots:
            snapshots.touch(known)
            end, stride = table.opened - _HEADER_TOKENS, -(-_SNAPSHOT_TOKENS // size) * size
            stops = {*range(table.length, end, stride), end // size * size, matched}
            table.stops = sorted(each for each in stops if each > table.length)
            table.branch = matched
        return table

    def fork(self, table: BlockTable, prefix: Prefix) -> BlockTable | None:
        """The caller copies the slot, and the page that is partly full."""
        full = table.pages[: table.length // self.page_size]
        return self._open(prefix, full, table.hashes[:], table.length, table.epoch)

    def extend(self, table: BlockTable, room: int) -> bool:
        missing = -(-room // self.page_size) - len(table.pages)
        if missing > self.count - self.used:
            return False
        for _ in range(missing):
            table.pages.append(self._free.pop() if self._free else self._evict())
            self._references[table.pages[-1]] = 1
        return True

    def next_stop(self, table: BlockTable) -> int:
        """A step must not go past this length, if `snapshots` are to be taken."""
        end = -(-max(table.length + 1, table.opened) // self.page_size) * self.page_size
        return next((each for each in table.stops if each > table.length), end)

    def share(self, table: BlockTable) -> int | None:
        """Let later sequences find the pages that have filled. Gives a slot to copy its own to."""
        full, rest = divmod(table.length, self.page_size)
        if table.epoch != self._epoch or full == len(table.hashes):
            return None
        for digest in table.prefix.hashes(full, self.page_size)[len(table.hashes) :]:
            own = table.pages[len(table.hashes)]
            # If it is there twice, the first stays. Or that could go before the pages after it.
            page = table.pages[len(table.hashes)] = self._page_of.setdefault(digest, own)
            self._hash_of[page] = digest
            self._hold([page])
            self._release(own)
            table.hashes.append(digest)
        return None if rest or not self.snapshots else self._snapshot(table, self.snapshots)

    def close(self, table: BlockTable) -> None:
        self._slots.append(table.slot)
        if self.snapshots:
            self.snapshots.touch(table.hashes[: table.opened // self.page_size])
        # From the end: a page is of no use once one before it is gone.
        for page in reversed(table.pages):
            self._release(page)

    def forget_prefixes(self) -> None:
        """For a model that may have changed. Sequences under way keep their keys to themselves."""
        self._free += self._cached
        self._cached, self._page_of, self._hash_of = OrderedDict(), {}, {}
        self._epoch += 1
        if self.snapshots:
            self.snapshots.clear()

    def _snapshot(self, table: BlockTable, snapshots: Snapshots) -> int | None:
        digest = table.hashes[-1]
        if table.length in table.stops:
            slot = snapshots.add(digest, table.length == table.branch)
            snapshots.touch(table.hashes)
            return slot
        if table.length < table.opened:
            return None
        snapshots.drop(table.latest)
        slot = snapshots.add(digest, False)
        table.latest = b"" if slot is None else digest
        return slot

    def _open(
        self, prefix: Prefix, shared: list[int], hashes: list[bytes], length: int, epoch: int
    ) -> BlockTable | None:
        held, room = sum(page in self._references for page in shared), len(prefix.tokens)
        if not self._slots or -(-room // self.page_size) - held > self.count - self.used:
            return None
        self._hold(shared)
        table = BlockTable(prefix, self._slots.pop(), shared, hashes, length, epoch, room)
        self.extend(table, room)
        return table

    def _hold(self, pages: list[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
        self._references.update(pages)

    def _release(self, page: int) -> None:
        self._references[page] -= 1
        if not self._references[page]:
            del self._references[page]
            if page in self._hash_of:
                self._cached[page] = None
            else:
                self._free.append(page)

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        del self._page_of[digest := self._hash_of.pop(page)]
        if self.snapshots:
            self.snapshots.drop(digest)
        return page
