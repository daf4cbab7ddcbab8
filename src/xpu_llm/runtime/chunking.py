"""Chooses how much of a prompt to read between two tokens of the answers under way."""

from collections import deque
from statistics import median_low

# In the time of those answers' usual tokens. The rest, up to ten, is for noise.
_PAUSE = 5
_FEWEST_TOKENS, _FIRST_TOKENS, _GROWTH, _SAMPLES = 2, 4, 3, 5
# A prompt's token costs about as much with this many more before it.
_NEAR_TOKENS = 256


class Chunks:
    """It goes by the clock, since what a token costs depends on the machine and on its position."""

    def __init__(self) -> None:
        self._usual: deque[float] = deque(maxlen=_SAMPLES)
        """The seconds for a token of each of the `_answers`, in steps without a prompt."""
        self._tokens, self._answers, self._timed_answers = _FIRST_TOKENS, 0, 0
        self._read = self._depth = self._last_depth = 0
        self.gained = 1
        """How many tokens each answer got in this step."""

    def begin(self, answers: int) -> None:
        if answers < self._answers:
            self._tokens = _FIRST_TOKENS
        # A few more are no quicker, so the old times are on the safe side.
        if answers < self._answers or answers > 2 * self._timed_answers:
            self._usual.clear()
        self._answers, self._read, self._depth, self.gained = answers, 0, 0, 1

    def ignore(self) -> None:
        """This step's time, since it reads more than was granted."""
        self.gained = 0

    def grant(self, position: int, wanted: int) -> int:
        """How many tokens from `position` on this step still has time for."""
        if not self._answers:
            return wanted
        if len(self._usual) < 2:
            return 0
        if position > self._last_depth + _NEAR_TOKENS:
            self._tokens = _FIRST_TOKENS
        if count := max(min(wanted, self._tokens - self._read), 0):
            self._read, self._depth = self._read + count, max(self._depth, position + count)
        return count

    def took(self, seconds: float) -> None:
        if not self.gained:
            return
        if self._read:
            usual = median_low(self._usual)
            fitting = self._read * (_PAUSE - 1) * usual / max(seconds - usual, 1e-9)
            most = max(_GROWTH * self._read, self._tokens)
            self._tokens = int(max(min(fitting, most), _FEWEST_TOKENS))
            self._last_depth = self._depth
        elif self._answers:
            self._usual.append(seconds / self.gained)
            self._timed_answers = self._answers
