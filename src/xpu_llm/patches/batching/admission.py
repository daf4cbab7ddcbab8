"""Turns away, alone, a request that would fail the whole batch that it ran in."""

import operator
import weakref
from dataclasses import replace
from queue import Queue
from typing import Any

from ...backends.base import bad_id_error
from ...runtime.ropes import ropes_of

_STRETCHED = ("linear", "yarn", "dynamic", "dynamic_ntk")


def context_length(model: Any) -> int | None:
    """How many positions the model has. None if its rope may reach past the config's number."""
    if any(kind in _STRETCHED for _, _, kind in ropes_of(model)):
        return None
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def _check(ids: list[Any], vocabulary: int) -> None:
    if not ids:
        raise ValueError("The prompt is empty. Give it at least one token.")
    try:
        ids = list(map(operator.index, ids))
    except TypeError:
        raise ValueError("A prompt must be a flat list of token ids.") from None
    for token in min(ids), max(ids):
        if not 0 <= token < vocabulary:
            raise bad_id_error(token)


def _room(ids: list[Any], max_length: int) -> int:
    if len(ids) >= max_length:
        raise ValueError(f"The prompt fills max_length={max_length}. Set max_new_tokens instead.")
    return max_length - len(ids)


class CheckedQueue(Queue[Any]):
    """Stands in for a manager's queue of new requests."""

    def __init__(self, manager: Any) -> None:
        super().__init__(manager.input_queue.maxsize)
        self._manager, self._router = weakref.ref(manager), manager.output_router
        self._vocabulary = manager.model.config.get_text_config().vocab_size
        self._max_length = manager.generation_config.max_length

    def _check_name(self, name: str) -> None:
        """Two requests of one name would write to the same pages."""
        with self.mutex:
            is_taken = any(state.request_id == name for state in self.queue)
        if processor := getattr(self._manager(), "batch_processor", None):
            scheduler = processor.scheduler
            is_taken |= name in scheduler.waiting_requests or name in scheduler.active_requests
        if is_taken:
            raise ValueError(f"A request called {name!r} is under way. Choose another request_id.")

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        # Raised, since a failed output would pass for that of the other request.
        self._check_name(item.request_id)
        try:
            _check(item.initial_tokens, self._vocabulary)
            if item.max_new_tokens is None and self._max_length:
                item = replace(item, max_new_tokens=_room(item.initial_tokens, self._max_length))
        except (IndexError, ValueError) as error:
            children = [f"{item.request_id}__child#{i}" for i in range(item.num_children)]
            for state in [*map(item.fork, children), item]:
                self._router.fail_and_deliver(state, error)
        else:
            super().put(item, block, timeout)
