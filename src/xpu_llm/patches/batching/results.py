"""Hands each request's outputs to its handler, or keeps them until a thread asks."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ...runtime.request import Request


def _output_of(request: Request) -> GenerationOutput:
    ending = RequestStatus.FAILED if request.error else RequestStatus.FINISHED
    return GenerationOutput(
        request.name,
        prompt_ids=request.tokens[: request.prompt_length],
        generated_tokens=request.tokens[request.prompt_length :],
        logprobs=list(request.logprobs or ()),
        error=request.error,
        status=ending if request.is_finished else RequestStatus.DECODING,
        created_time=request.created,
        lifespan=(request.started, request.ended),
        timestamps=copy(request.timestamps),
    )


class Results:
    def __init__(self) -> None:
        self.under_way: set[str] = set()
        self._changed = threading.Condition()
        self._outputs: deque[GenerationOutput] = deque()
        self._handlers: dict[str, Callable[[GenerationOutput], object]] = {}

    def expect(self, names: list[str]) -> None:
        with self._changed:
            # Raised, since a failed output would pass for that of the other request.
            if taken := self.under_way.intersection(names):
                raise ValueError(
                    f"A request called {min(taken)!r} is under way. Choose another request_id."
                )
            self.under_way.update(names)

    def forget(self, names: Iterable[str]) -> None:
        """This also wakes those who wait."""
        with self._changed:
            for name in names:
                self.under_way.discard(name)
                self._handlers.pop(name, None)
            self._changed.notify_all()

    def drop_unread(self) -> None:
        with self._changed:
            self._outputs.clear()

    def report(self, request: Request) -> None:
        self._deliver(_output_of(request))

    def _deliver(self, output: GenerationOutput) -> None:
        with self._changed:
            # A handler's event loop may have closed.
            with suppress(RuntimeError):
                self._handlers.get(output.request_id, self._outputs.append)(output)
            self.forget([output.request_id] if output.is_finished() else [])

    def handle(self, name: str, callback: Callable[[GenerationOutput], object]) -> None:
        with self._changed:
            loop = asyncio.get_running_loop()
            self._handlers[name] = lambda output: loop.call_soon_threadsafe(callback, output)
            while name in self._handlers and (early := self._pop(name)):
                self._deliver(early)

    def take(
        self, name: str | None, timeout: float | None, may_come: Callable[[], bool]
    ) -> GenerationOutput | None:
        with self._changed:
            self._changed.wait_for(lambda: self._find(name) is not None or not may_come(), timeout)
            return self._pop(name)

    def _find(self, name: str | None) -> int | None:
        found = (i for i, each in enumerate(self._outputs) if name in (None, each.request_id))
        return next(found, None)

    def _pop(self, name: str | None) -> GenerationOutput | None:
        if (index := self._find(name)) is None:
            return None
        output = self._outputs[index]
        del self._outputs[index]
        return output
