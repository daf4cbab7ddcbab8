"""Long waits that Ctrl-C can end. On Windows, Python notices it only between waits for a lock."""

import math
from collections.abc import Iterator
from time import monotonic

_SLICE_SECONDS = 0.2


def slices_of(timeout: float | None) -> Iterator[float]:
    """At least one short timeout, and more until `timeout` has passed."""
    left = math.inf if timeout is None else timeout
    end = monotonic() + left
    yield min(left, _SLICE_SECONDS)
    while (left := end - monotonic()) > 0:
        yield min(left, _SLICE_SECONDS)
