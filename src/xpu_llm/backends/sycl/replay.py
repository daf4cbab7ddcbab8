"""Submits a bound step as one recorded graph, in place of its hundreds of launches."""

import ctypes
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import BackendUnavailableError, warn_slow_path
from ..boundary import checks
from .kernels import KernelPlan, KernelSet
from .launcher import SyclError

# Fewer are as quick to launch one by one.
FEWEST_OPS = 8
GRAPHS_KERNEL = "set_lengths"


def can_replay(facts: Mapping[str, Any]) -> bool:
    return bool(facts["has_graphs"]) and os.getenv("XPU_LLM_GRAPHS") != "0"


class _Recorder(KernelSet):
    """The same kernels, on a queue that records them."""

    def __init__(self, kernels: KernelSet, queue: int) -> None:
        vars(self).update(vars(kernels), queue=lambda: queue, _waits=False)
        self._new_workspace = kernels.new_workspace
        self.workspaces: list[Tensor] = []

    def new_workspace(self, floats: int) -> Tensor:
        self.workspaces.append(self._new_workspace(floats))
        return self.workspaces[-1]


class Replay:
    """A graph freezes arguments and grids, so this one has those of the step at its longest.

    Its kernels read the true length from the device, as they do for a packed batch.
    """

    def __init__(self, plan: KernelPlan, ops_address: int, count: int, longest: Any) -> None:
        self._kernels = kernels = plan.kernels
        self._step = step = type(longest).from_buffer_copy(longest)
        self._starts, self._lengths = (
            torch.empty(size, dtype=torch.int32, device=kernels.device)
            for size in (step.sequences + 1, step.sequences)
        )
        step.starts, step.lengths = map(checks.address_of, (self._starts, self._lengths))
        queue = ctypes.c_void_p()
        self._handle = kernels.launcher.create("record", kernels.queue(), ctypes.byref(queue))
        weakref.finalize(self, kernels.launcher.call, "release", self._handle).atexit = False
        self._recorder = _Recorder(kernels, queue.value or 0)
        plan.launch_on(self._recorder, ops_address, count, step)

    def run(self, length: int) -> None:
        self._kernels.raise_pending()
        self._kernels.enqueue("replay", self._handle, ctypes.addressof(self._step), length)


class ReplayingPlan(KernelPlan):
    def _relauncher(self, ops_address: int, count: int, step: Any) -> Callable[[], None]:
        plain, kernels = super()._relauncher(ops_address, count, step), self.kernels
        if count < FEWEST_OPS or not kernels.replays:
            return plain
        longest, replay = type(step).from_buffer_copy(step), None

        def launch() -> None:
            nonlocal replay
            if not kernels.replays:
                return plain()
            try:
                replay = replay or Replay(self, ops_address, count, longest)
                self._replay(replay, step.max_length)
            except (SyclError, BackendUnavailableError) as error:
                # A graph is one command, so none of it has run. If this raises too, the fault
                # was not the graph's.
                plain()
                self._give_up(error)
            else:
                kernels.finish()

        return launch

    def _replay(self, replay: Replay, length: int) -> None:
        replay.run(length)

    def _give_up(self, error: Exception) -> None:
        self.kernels.replays = False
        warn_slow_path(f"launching kernels one by one on {self.device}: a graph failed. {error}")
