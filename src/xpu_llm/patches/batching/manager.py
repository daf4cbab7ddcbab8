"""The interface of Transformers' `ContinuousBatchingManager`, on our scheduler."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from ...runtime.request import Request
from ...runtime.scheduler import Scheduler
from .executors import executor_for
from .options import Serving, policy_of, request_of
from .results import Listener, Results
from .worker import Worker

_KEPT = "_xpu_llm_kept_manager"


@dataclass
class _Kept:
    """A copy or a pickle of the model leaves the manager, with its locks and pages, behind."""

    manager: "Manager | None" = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


def kept_manager(model: Any) -> "Manager | None":
    return vars(model).get(_KEPT, _Kept()).manager


class Manager:
    warmed_up = True

    def __init__(
        self, model: Any, generation_config: Any, config: Any, serving: Serving | None = None
    ) -> None:
        self._serving = serving
        self.model, self.generation_config = model, generation_config
        self.continuous_batching_config = config
        ranks = getattr(model, "ranks", None)
        self._policy, self._results = policy_of(config, ranks is None, serving), Results()
        self._worker = Worker(ranks, config.max_queue_size, self._results.discard)
        self.is_tp_driver = self._worker.is_first_rank
        self._scheduler: Scheduler | None = None
        self.begin_session()
        # Here, so that an error reaches the caller and not only the log of another thread.
        self.warmup()

    @property
    def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            with torch.no_grad():
                executor = executor_for(self.model, self.continuous_batching_config, self._serving)
            self._scheduler = Scheduler(executor, self._policy, self._results.report)
        return self._scheduler

    @property
    def fatal_error(self) -> Exception | None:
        return self._worker.fatal_error

    @property
    def queued(self) -> int:
        return self._worker.queued

    def begin_session(self) -> None:
        """`generate` finds its results by their names, and a seed is to give the same text."""
        self._results.drop_unread()
        self._numbers, seed = count(), self.continuous_batching_config.seed
        self._seeds = None if seed is None else random.Random(seed)

    def warmup(self) -> None:
        """Allocate the pages. There is nothing to compile."""
        _ = self.scheduler

    def is_running(self) -> bool:
        return self._worker.is_running

    def start(self) -> None:
        if not self.is_running():
            self.scheduler.pager.forget_prefixes()
            self._worker.start(self.scheduler)

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Requests under way are finished first, or with `hard_stop` or on Ctrl-C they fail."""
        # Transformers' context manager makes the same call however its block has ended.
        self._worker.stop(hard_stop or isinstance(sys.exc_info()[1], KeyboardInterrupt))
        if block:
            try:
                self._worker.join(timeout)
            except KeyboardInterrupt:
                self._worker.stop(aborts=True)
                raise
        if keep_for_next_session:
            vars(self.model)[_KEPT] = _Kept(self)
            return
        self._scheduler = None
        if kept_manager(self.model) is self:
            del vars(self.model)[_KEPT]

    def join(self, stop_trigger_time: float = 0, timeout: float | None = None) -> None:
        self._worker.join(timeout)

    def destroy(self) -> None:
        self.stop()

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """Waits for the step to end. `release_memory` gives the bytes that left the device."""
        with self._worker.paused():
            yield self.scheduler.executor.move_to_host() if release_memory else None

    def submit(self, requests: list[Request], listener: Listener | None = None) -> None:
        """In place of each output, a `listener` gets its request, on the scheduler's thread."""
        if self.is_tp_driver:
            names = [each.name for request in requests for each in (request, *request.forks)]
            self._results.expect(names, listener)
            try:
                self._worker.add(requests, names)
            except BaseException:
                self._results.forget(names)
                raise

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **options: Any,
    ) -> str | None:
        """`options` replace those of the generation config. Only the first rank's call counts."""
        options |= {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id}
        request = self._request(input_ids, request_id, streaming, record_timestamps, options)
        self.submit([request])
        return request.name if self.is_tp_driver else None

    def add_requests(
        self,
        inputs: list[list[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **options: Any,
    ) -> list[str]:
        options["max_new_tokens"] = max_new_tokens
        requests = [
            self._request(ids, None, streaming, record_timestamps, options) for ids in inputs
        ]
        self.submit(requests)
        return [each.name for each in requests]

    def _request(
        self, ids: Any, name: str | None, streams: bool, is_timed: bool, options: dict[str, Any]
    ) -> Request:
        name = f"req_{next(self._numbers)}" if name is None else name
        request = request_of(name, list(ids), self.generation_config, options, self._seeds)
        for each in request, *request.forks:
            each.streams, each.timestamps = streams, [] if is_timed else None
            each.logprobs = [] if self.continuous_batching_config.return_logprobs else None
        return request

    def cancel(self, name: str) -> None:
        """One request that has a listener, without its forks."""
        self._worker.cancel([name])

    def cancel_request(self, request_id: str) -> None:
        """With all the answers that it asked for, and their unread outputs."""

        def is_its(name: str) -> bool:
            return name == request_id or name.startswith(f"{request_id}__child#")

        self._worker.cancel(list(filter(is_its, copy(self._results.under_way))))
        self._results.drop_unread(is_its)

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> Any:
        """The next output, or None after `timeout` or once the manager has stopped."""
        return self._results.take(request_id, timeout, self.is_running)

    def __iter__(self) -> Iterator[Any]:
        while (output := self.get_result()) is not None:
            yield output

    def request_id_iter(self, request_id: str) -> Iterator[Any]:
        """The outputs of one request, until it ends or is cancelled."""

        def may_come() -> bool:
            is_expected = request_id in self._results.under_way or not self.is_tp_driver
            return is_expected and self.is_running()

        while (output := self._results.take(request_id, None, may_come)) is not None:
            yield output
            if output.is_finished():
                return

    def register_result_handler(self, request_id: str, callback: Callable[[Any], object]) -> None:
        """`callback` gets the request's outputs, on the event loop that makes this call."""
        self._results.handle(request_id, callback)
