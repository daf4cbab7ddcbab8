"""Ends a text that comes in pieces before its first stop string."""

from collections.abc import Sequence


class _Matcher:
    """Knuth-Morris-Pratt. Its table grows with the match, since a stop string can be huge."""

    def __init__(self, stop: str) -> None:
        self.stop, self.matched, self._borders = stop, 0, [0, 0]

    def _after(self, matched: int, letter: str) -> int:
        while matched and self.stop[matched] != letter:
            matched = self._borders[matched]
        return matched + (self.stop[matched] == letter)

    def find(self, piece: str) -> int | None:
        """Where the stop string starts, which is below 0 if that was in an earlier piece."""
        if self.matched or self.stop[0] in piece:
            for end, letter in enumerate(piece, 1):
                self.matched = matched = self._after(self.matched, letter)
                if matched == len(self.stop):
                    return end - matched
                if matched == len(self._borders):
                    self._borders.append(self._after(self._borders[-1], letter))
        return None


class StopFilter:
    """Holds text back while it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._matchers = list(map(_Matcher, stops))

    def _held(self) -> tuple[int, str]:
        """How many letters, and the stop string that they start."""
        return max(((each.matched, each.stop) for each in self._matchers), default=(0, ""))

    def feed(self, piece: str) -> str:
        held, stop = self._held()
        starts = [(at, m.stop) for m in self._matchers if (at := m.find(piece)) is not None]
        end, self.found = min(starts) if starts else (len(piece) - self._held()[0], None)
        return stop[: held + min(end, 0)] + piece[: max(end, 0)]

    def flush(self) -> str:
        held, stop = self._held()
        for each in self._matchers:
            each.matched = 0
        return stop[:held]
