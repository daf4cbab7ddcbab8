"""Chooses between an XMX kernel and the op's usual path, by timing both on the user's card."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from ...errors import BackendUnavailableError, warn_slow_path
from .. import ops
from ..step import Step
from . import prefill, xmx
from .kernels import KernelPlan, KernelSet
from .self_test import SelfTest
from .trials import Trial, copied_to
from .workloads import Workloads, seconds_each

# Few queries on fewer keys than this take too little time to be worth a choice.
LONG_CONTEXT = 1024
# More than a card's caches hold.
_TIMED_BYTES = 1 << 25
# Each stands for the sizes up to it, and the last for all above.
_TIMED_TOKENS = (4, 8, 16, 32, prefill.MOST_GEMV_TOKENS, 128, 512)
_TIMED_CHOICES = (1, 4, prefill.MOST_GEMV_CHOICES, 64)
_TIMED_QUERIES = (1, 4, prefill.MOST_KERNEL_QUERIES, 256)
_XMX, _USUAL = "xmx", "usual"


def _timed_size(size: float, sizes: tuple[int, ...]) -> int:
    return next((each for each in sizes if size <= each), sizes[-1])


@dataclass(frozen=True)
class Problem:
    """What one timing stands for."""

    kernel: str
    kind: Literal["linear", "experts", "attention"]
    size: int
    """Tokens, tokens for each expert, or queries for each sequence."""
    dtype: torch.dtype
    """The model's, in which oneDNN multiplies."""
    heads: ops.Heads | None = None

    @classmethod
    def of(cls, kernel: str, op: ops.Op, step: Step) -> "Problem | None":
        """None where the XMX units cannot pay."""
        batch = step.batch
        if isinstance(op, ops.Attention):
            queries = max(batch.query_counts)
            if queries <= prefill.MOST_KERNEL_QUERIES and max(batch.key_counts) < LONG_CONTEXT:
                return None
            size = _timed_size(queries, _TIMED_QUERIES)
            return cls(kernel, "attention", size, step.dtype, op.heads)
        if batch.tokens == 1:
            return None
        if isinstance(op, ops.ExpertLinear):
            choices = batch.tokens * op.chosen / len(op.experts.data)
            return cls(kernel, "experts", _timed_size(choices, _TIMED_CHOICES), step.dtype)
        return cls(kernel, "linear", _timed_size(batch.tokens, _TIMED_TOKENS), step.dtype)

    @property
    def label(self) -> str:
        heads = () if self.heads is None else (self.heads.queries, self.heads.keys, self.heads.dim)
        parts = self.kind, self.size, str(self.dtype).removeprefix("torch."), *heads
        return "-".join(map(str, parts))

    def workload(self, workloads: Workloads) -> Trial:
        variant = self.kernel.split("_", 2)[2]
        if self.heads is not None:
            return workloads.attention(variant.partition("_")[0], self.heads, self.size)
        make = workloads.experts if self.kind == "experts" else workloads.linear
        return make(variant, self.size)


class Tuning:
    def __init__(self, kernels: KernelSet, self_test: SelfTest, lanes: int) -> None:
        self.lanes = lanes
        self._kernels = kernels
        self._self_test = self_test
        self._faults: dict[str, str | None] = {}
        self._choices: dict[Problem, bool] = {}
        self._lock = threading.RLock()

    def prefers_xmx(self, op: ops.Op, step: Step) -> bool:
        names = xmx.kernels_for(op, step, self.lanes)
        problem = Problem.of(names[0], op, step) if names else None
        if problem is None:
            return False
        formats = {each.format.name: each.format for each in ops.segments_of(op)}
        # These are tested through a GEMM, so they come after one that has passed.
        helpers = {"linear": ["stage"], "experts": ["stage", "sort"]}.get(problem.kind, [])
        names += [f"xmx{self.lanes}_{name}" for name in helpers]
        with self._lock:
            self._self_test.compile_apart(name for name in names if name not in self._faults)
            if not all(self._passes(name, formats) for name in names):
                return False
            if problem not in self._choices:
                self._choices[problem] = self._choose(problem)
            return self._choices[problem]

    def _passes(self, name: str, formats: dict[str, ops.WeightFormat]) -> bool:
        if name not in self._faults:
            fault = self._faults[name] = self._self_test.fault(name, formats)
            if fault is not None:
                warn_slow_path(
                    f"on {self._kernels.device}, the kernel {fault} Its work goes to other "
                    "kernels, which may be slower. Update the GPU driver. If that does not help, "
                    "report it with what `xpu-llm doctor` says."
                )
        return self._faults[name] is None

    def _choose(self, problem: Problem) -> bool:
        verdict = self._self_test.verdict_file(problem.kernel)
        file = verdict.with_name(f"{verdict.name}-{problem.label}")
        with suppress(OSError, ValueError):
            if (known := file.read_text(encoding="utf-8")) in (_XMX, _USUAL):
                return known == _XMX
        try:
            ours, usual = self._time_both(problem)
        except torch.OutOfMemoryError:
            # Not remembered. The XMX kernels need the least memory.
            return True
        if math.isfinite(ours + usual):
            with suppress(OSError):
                file.write_text(_XMX if ours < usual else _USUAL, encoding="utf-8")
        return ours < usual

    def _time_both(self, problem: Problem) -> tuple[float, float]:
        kernels = self._kernels
        with torch.device("cpu"):
            trial = problem.workload(Workloads(kernels.formats, _TIMED_BYTES))
        trial = copied_to(trial, kernels.device)
        plan = KernelPlan([trial.op], kernels)
        step = replace(trial.step(plan), dtype=problem.dtype)
        usual = partial(plan.run, step)
        if prefill.is_better_for(trial.op, step):
            usual = partial(prefill.run, trial.op, step, kernels)
        return self._time(partial(plan.on_xmx(bytes([self.lanes])).run, step)), self._time(usual)

    def _time(self, run: Callable[[], None]) -> float:
        """A path loses if any of its kernels fails its self-test."""
        try:
            return seconds_each(self._kernels, run)
        except BackendUnavailableError:
            return math.inf
