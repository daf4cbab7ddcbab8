"""Hands each request's outputs to its handler, or keeps them until a thread asks."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from copy import copy

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ...runtime.request import Request
from .waiting import slices_of

Listener = Callable[[Request], object]


def _output_of(request: Request, length: int) -> GenerationOutput:
    """As it was at `length` tokens. Its lists only grow, so they are copied only now."""
    ending = RequestStatus.FAILED if request.error else RequestStatus.FINISHED
    count = length - request.prompt_length
    return GenerationOutput(
        request.name,
        prompt_ids=request.tokens[: request.prompt_length],
        generated_tokens=request.tokens[request.prompt_length : length],
        logprobs=(request.logprobs or [])[:count],
        error=request.error,
        status=ending if request.is_finished else RequestStatus.DECODING,
        created_time=request.created,
        lifespan=(request.started, request.ended),
        timestamps=None if request.timestamps is None else request.timestamps[:count],
    )


class Results:
    def __init__(self) -> None:
        self.under_way: set[str] = set()
        self._changed = threading.Condition()
        self._outputs: deque[tuple[Request, int]] = deque()
        self._handlers: dict[str, Listener] = {}

    def expect(self, names: list[str], listener: Listener | None) -> None:
        with self._changed:
            # Raised, since a failed output would pass for that of the other request.
            if taken := self.under_way.intersection(names):
                raise ValueError(
                    f"A request called {min(taken)!r} is under way. Choose another request_id."
                )
            self.under_way.update(names)
            self._handlers |= dict.fromkeys(names, listener) if listener else {}

    def forget(self, names: Iterable[str]) -> None:
        """This also wakes those who wait."""
        with self._changed:
            for name in names:
                self.under_way.discard(name)
                self._handlers.pop(name, None)
            self._changed.notify_all()

    def discard(self, names: Collection[str]) -> None:
        """For cancelled requests, whose outputs nobody will ask for."""
        with self._changed:
            self.drop_unread(names.__contains__)
            self.forget(names)

    def drop_unread(self, is_dropped: Callable[[str], bool] = lambda _: True) -> None:
        with self._changed:
            self._outputs = deque(each for each in self._outputs if not is_dropped(each[0].name))

    def report(self, request: Request) -> None:
        with self._changed:
            if handler := self._handlers.get(request.name):
                # Its event loop may have closed.
                with suppress(RuntimeError):
                    handler(request)
            else:
                self._outputs.append((copy(request), len(request.tokens)))
            self.forget([request.name] if request.is_finished else [])

    def handle(self, name: str, callback: Callable[[GenerationOutput], object]) -> None:
        call = asyncio.get_running_loop().call_soon_threadsafe
        with self._changed:
            while early := self._pop(name):
                call(callback, early)
                if early.is_finished():
                    return
            self._handlers[name] = lambda each: call(callback, _output_of(each, len(each.tokens)))

    def take(
        self, name: str | None, timeout: float | None, may_come: Callable[[], bool]
    ) -> GenerationOutput | None:
        def is_over() -> bool:
            return self._find(name) is not None or not may_come()

        with self._changed:
            for seconds in slices_of(timeout):
                if self._changed.wait_for(is_over, seconds):
                    break
            return self._pop(name)

    def _find(self, name: str | None) -> int | None:
        found = (i for i, (each, _) in enumerate(self._outputs) if name in (None, each.name))
        return next(found, None)

    def _pop(self, name: str | None) -> GenerationOutput | None:
        if (index := self._find(name)) is None:
            return None
        output = _output_of(*self._outputs[index])
        del self._outputs[index]
        return output
