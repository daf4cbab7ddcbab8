"""Ends an answer before the first of a request's stop strings, which Transformers would include."""

from collections.abc import Callable, Sequence
from typing import Any


def stops_of(body: dict[str, Any], defaults: Any) -> list[str]:
    """Those of a request, and those of `defaults`, a generation config."""
    given = filter(None, [body.get("stop"), defaults.stop_strings])
    return [stop for each in given for stop in ([each] if isinstance(each, str) else each)]


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


class StopFilter:
    """Stands in for the queue of a stream, and holds back text that may start a stop string."""

    def __init__(self, queue: Any, stops: Sequence[str], on_stop: Callable[[], None]) -> None:
        self._queue, self._stops, self._on_stop = queue, stops, on_stop
        self._held, self._has_stopped = "", False

    def put_nowait(self, item: Any) -> None:
        if self._has_stopped:
            return
        # Reasoning is a subclass, and is no part of the answer.
        if type(item) is not str:
            self._release(len(self._held))
            return self._queue.put_nowait(item)
        self._held = text = self._held + item
        if (kept := before_stop(text, self._stops)) != text:
            self._release(len(kept))
            self._has_stopped = True
            self._on_stop()
            return self._queue.put_nowait(None)
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        self._release(next(starts, len(text)))

    def _release(self, count: int) -> None:
        if count:
            self._queue.put_nowait(self._held[:count])
            self._held = self._held[count:]
