"""Chooses how many tokens to draft, from what drafts have cost and saved so far."""

from collections import defaultdict, deque
from itertools import accumulate
from operator import mul
from statistics import median_low

MOST_DRAFTS = 4
# In the time of plain tokens: what each of them earns for retries, and the bounds of the balance.
_ALLOWANCE, _FIRST_BALANCE, _MOST_BALANCE = 0.015, 2.0, 4.0
_SAMPLES, _DECAY = 5, 0.97
# After this many rounds of drafts, a plain step is timed again, and so is a longer draft.
_STALE_ROUNDS = 48


class Pace:
    """Drafts may spend only the time that they have saved, and a small allowance.

    A round is one step of the model, with the drafting before it.
    """

    def __init__(self) -> None:
        self._seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        """Of the last rounds with each number of drafts."""
        self._warm: set[int] = set()
        # For each place in a draft: how often it was reached, and how often it was right.
        self._tried, self._right = [1.0] * MOST_DRAFTS, [0.7] * MOST_DRAFTS
        self._balance, self._rounds = _FIRST_BALANCE, 0

    @property
    def rests(self) -> bool:
        """Whether the next step is a plain one."""
        return self._balance <= 0 or self._rounds >= _STALE_ROUNDS or len(self._seconds[0]) < 3

    def forget_times(self) -> None:
        """For another sequence, whose length may be far from the last one's."""
        self._seconds.clear()

    def drafts(self) -> int:
        """How many to make, unless it `rests`."""
        chances = [right / tried for right, tried in zip(self._right, self._tried, strict=True)]
        tokens = [*accumulate(accumulate(chances, mul), initial=1.0)]
        seconds = [median_low(self._seconds[0])]
        while len(seconds) <= MOST_DRAFTS and (known := self._seconds[len(seconds)]):
            seconds.append(median_low(known))
        if len(seconds) <= MOST_DRAFTS:
            # One more than has been timed, which is taken to cost as much as the others.
            seconds.append(seconds[-1] + (seconds[-1] - seconds[0]) / max(len(seconds) - 1, 1))
        counts = range(1, len(seconds))
        best = max(counts, key=lambda count: tokens[count] / max(seconds[count], 1e-9))
        is_stale = self._rounds == _STALE_ROUNDS - 1
        return min(best + is_stale, MOST_DRAFTS)

    def record(self, made: int, right: int, seconds: float) -> None:
        for place in range(min(made, right + 1)):
            self._tried[place] = self._tried[place] * _DECAY + 1
            self._right[place] = self._right[place] * _DECAY + (place < right)
        if made not in self._warm:
            # A GPU compiles its kernels in the first.
            return self._warm.add(made)
        self._seconds[made].append(seconds)
        if not made:
            self._rounds = 0
            self._balance += _ALLOWANCE * (self._balance <= 0)
            return
        self._rounds += 1
        saved = 1 + right - seconds / max(median_low(self._seconds[0]), 1e-9)
        # A round that loses more than this has waited for something else.
        self._balance = min(self._balance + max(saved, -_MOST_BALANCE), _MOST_BALANCE)
