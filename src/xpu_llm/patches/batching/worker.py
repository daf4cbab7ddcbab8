"""The thread that runs a scheduler, and all that other threads say to it."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

from ...runtime.request import Request
from ...runtime.scheduler import Scheduler
from .waiting import slices_of

logger = logging.getLogger(__name__)
# Ranks that wait for the first must hear from it before their connection times out.
_IDLE_SECONDS = 0.1
_FULL_QUEUE_SECONDS = 10


class Worker:
    def __init__(
        self, ranks: Any, max_queue_size: int, on_change: Callable[[list[str]], None]
    ) -> None:
        """`on_change` gets the names of cancelled requests, and none when the thread ends."""
        self._ranks, self._max_queue_size, self._on_change = ranks, max_queue_size, on_change
        self.is_first_rank = ranks is None or ranks.rank == 0
        self.is_running = False
        self.fatal_error: Exception | None = None
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()
        self._added: list[Request] = []
        self._cancelled: list[str] = []
        self._pausers: list[int] = []
        self._seconds = 0.0
        """Of the last step, until the scheduler has been told."""
        self._is_paused = self._drains = self._aborts = False

    @property
    def queued(self) -> int:
        """Requests that the scheduler has yet to see."""
        return len(self._added)

    def add(self, requests: list[Request], names: list[str]) -> None:
        with self._changed:
            most = self._max_queue_size or float("inf")
            if not self._changed.wait_for(lambda: len(self._added) < most, _FULL_QUEUE_SECONDS):
                raise queue.Full(f"{most} requests are queued. Raise max_queue_size.")
            if self.fatal_error or (self.is_running and self._drains):
                raise RuntimeError("The manager is stopping, or has failed.") from self.fatal_error
            # Such a cancellation came too late for an earlier request of the same name.
            self._cancelled = [each for each in self._cancelled if each not in names]
            self._added += requests
            self._changed.notify_all()

    def cancel(self, names: list[str]) -> None:
        with self._changed:
            self._cancelled += names
            self._changed.notify_all()

    def start(self, scheduler: Scheduler) -> None:
        self.is_running, self.fatal_error, self._drains, self._aborts = True, None, False, False
        mode = torch.is_inference_mode_enabled()
        self._thread = threading.Thread(target=self._run, args=(scheduler, mode), name="batching")
        self._thread.start()

    def stop(self, aborts: bool) -> None:
        with self._changed:
            if threading.get_ident() in self._pausers:
                raise RuntimeError("A manager cannot stop inside a pause. Leave the pause first.")
            self._drains, self._aborts = True, self._aborts or aborts
            self._changed.notify_all()

    def join(self, timeout: float | None) -> None:
        thread = self._thread
        for seconds in slices_of(timeout):
            if thread is None or not thread.is_alive():
                return
            thread.join(seconds)

    @contextmanager
    def paused(self) -> Iterator[None]:
        try:
            with self._changed:
                self._pausers.append(threading.get_ident())
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_paused or not self.is_running)
                if not self.is_running:
                    raise RuntimeError("Only a running manager can pause. Call start() first.")
            yield
        finally:
            with self._changed:
                self._pausers.remove(threading.get_ident())
                self._changed.notify_all()
                # Or two pauses could be one on this rank, and two on another.
                self._changed.wait_for(lambda: self._pausers or not self._is_paused)

    def _run(self, scheduler: Scheduler, inference_mode: bool) -> None:
        message = "The manager was stopped before this request ended."
        try:
            with torch.inference_mode(inference_mode), torch.no_grad():
                while self._take_orders(scheduler):
                    if not scheduler.is_idle:
                        began = perf_counter()
                        scheduler.step()
                        self._seconds = perf_counter() - began
        except Exception as error:
            logger.exception("Continuous batching has stopped.")
            self.fatal_error, message = error, str(error) or repr(error)
        with self._changed:
            try:
                scheduler.waiting += self._added
                scheduler.fail_all(message)
            finally:
                self._added, self._cancelled, self.is_running = [], [], False
                self._changed.notify_all()
                self._on_change([])

    def _take_orders(self, scheduler: Scheduler) -> bool:
        """Every rank takes the first one's requests, and pauses or ends at the same step."""
        with self._changed:
            has_orders = self._added or self._cancelled or self._pausers or self._drains
            if scheduler.is_idle and self.is_first_rank and not has_orders:
                self._changed.wait(self._ranks and _IDLE_SECONDS)
            own = self._added, self._cancelled, bool(self._pausers), self._drains, self._aborts
            self._added, self._cancelled = [], []
            self._changed.notify_all()
        orders, self._seconds = [(self._seconds, *own)], 0
        if self._ranks is not None:
            everyones = self._ranks.everyones(orders[0], in_background=True)
            # Not its own copies, since a caller may be reading the requests.
            orders = orders + everyones[1:] if self.is_first_rank else everyones
        seconds, added, cancelled = orders[0][:3]
        pauses, drains, aborts = zip(*(each[3:] for each in orders), strict=True)
        if seconds:
            scheduler.took(seconds)
        for request in added:
            scheduler.add(request)
        if cancelled:
            scheduler.cancel(set(cancelled))
            self._on_change(cancelled)
        if all(pauses):
            self._pause(scheduler)
        return not (any(aborts) or (all(drains) and scheduler.is_idle))

    def _pause(self, scheduler: Scheduler) -> None:
        with self._changed:
            self._is_paused = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._pausers)
            self._is_paused = False
            self._changed.notify_all()
        scheduler.executor.pool.move_back()
        # The usual purpose of a pause is to change the weights.
        scheduler.pager.forget_prefixes()
