"""Which prefixes have a copy of their recurrent state, in the spare slots of a `PagePool`."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

# Of one sequence's. Its others stay only while no slot is wanted.
_KEPT = 6


def _least_useful(ends: list[int]) -> int:
    """Going back to one before it should cost little, beside all that follows it anyway."""
    gaps = (end - before for before, end in zip([0, *ends], ends[:-1], strict=False))
    return min((gap / (ends[-1] - end), end) for gap, end in zip(gaps, ends, strict=False))[1]


class Snapshots:
    """A prefix is given as the hashes of its pages."""

    def __init__(self, slots: Iterable[int]) -> None:
        self._free = list(slots)[::-1]
        self.count = len(self._free)
        self.slot_of: OrderedDict[bytes, int] = OrderedDict()
        """The next to go comes first."""
        self._branches: set[bytes] = set()

    def ends_in(self, hashes: Sequence[bytes]) -> list[int]:
        """The lengths, in pages, that can be restored."""
        return [end for end, each in enumerate(hashes, 1) if each in self.slot_of]

    def add(self, digest: bytes, is_branch: bool) -> int | None:
        """The slot to fill, unless it is there already. At a branch, two prompts have parted."""
        if is_branch:
            self._branches.add(digest)
        if digest in self.slot_of:
            return None
        if not self._free:
            self.drop(next(iter(self.slot_of)))
        self.slot_of[digest] = self._free.pop()
        return self.slot_of[digest]

    def touch(self, hashes: Sequence[bytes]) -> None:
        """Keep many near the end and a few far back, where a template may drop old reasoning."""
        ends, spare = self.ends_in(hashes), []
        while len(ends) > _KEPT:
            spare.append(_least_useful(ends))
            ends.remove(spare[-1])
        for end in reversed(spare):
            if hashes[end - 1] not in self._branches:
                self.slot_of.move_to_end(hashes[end - 1], last=False)
        for end in ends:
            self.slot_of.move_to_end(hashes[end - 1])

    def drop(self, digest: bytes) -> None:
        if digest in self.slot_of:
            self._free.append(self.slot_of.pop(digest))
            self._branches.discard(digest)

    def clear(self) -> None:
        for digest in list(self.slot_of):
            self.drop(digest)
