"""The SYCL kernels, on PyTorch's own XPU queue, or on the OpenCL CPU device for CPU tensors."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import groupby

import torch

from ...errors import BackendUnavailableError, warn_slow_path
from .. import profiler
from ..base import Backend, Plan
from ..ops import DeltaRule, LatentAttention, Op, SelectiveScan
from ..step import Step
from ..torch_backend import TorchPlan
from . import prefill, xmx
from .kernels import KernelPlan, KernelSet
from .launcher import SyclError, cpu_queue, get_launcher
from .replay import ReplayingPlan, can_replay
from .routing import Router
from .self_test import SelfTest
from .tuning import Tuning

_WORK_GROUP_SIZE = 256
_LOCAL_MEMORY = 32 * 1024


def _queue_of(device: torch.device) -> Callable[[], int]:
    if device.type == "xpu":
        # Asked at each launch: the current stream differs by thread, and users change it.
        return lambda: torch.xpu.current_stream(device).sycl_queue
    if device.type == "cpu":
        return cpu_queue
    raise BackendUnavailableError(
        f'The sycl backend cannot run tensors on {device}. Use backend="auto", or move the model '
        'to "xpu".'
    )


def _fits_kernel(op: Op) -> bool:
    """These sizes follow csrc/sycl/arguments.h."""
    match op:
        case DeltaRule():
            return op.heads.key_dim <= 128
        case SelectiveScan():
            return op.heads.state_dim <= 256
        case LatentAttention():
            _, latent, rope = op.heads.cache_shape
            return latent <= 512 and rope <= 128 and latent % 8 == rope % 8 == 0
    return True


class SyclBackend(Backend):
    def __init__(self, device: torch.device, queue: Callable[[], int] | None = None) -> None:
        """`queue` gives the address of an in-order `sycl::queue` that can reach the tensors."""
        super().__init__(device)
        queue = queue or _queue_of(device)
        launcher = get_launcher()
        try:
            self.facts = facts = launcher.describe(queue())
            facts["sub_groups"] = facts["compute_units"] * facts["threads_per_unit"]
            self.self_test = SelfTest(launcher, device, queue, facts)
            self.kernels = KernelSet(launcher, device, queue, facts["sub_groups"], self._provide)
        except SyclError as error:
            raise BackendUnavailableError(
                f"SYCL cannot open {device} ({error}). Run `xpu-llm doctor`."
            ) from error
        if (
            not facts["has_sub_group_16"]
            or facts["work_group_size"] < _WORK_GROUP_SIZE
            or facts["local_memory"] < _LOCAL_MEMORY
        ):
            raise BackendUnavailableError(
                f"The kernels need sub-groups of 16, work-groups of {_WORK_GROUP_SIZE} and 32 KB "
                f'of local memory, which {facts["name"]} lacks. Use backend="torch".'
            )
        self.tuning = Tuning(self.kernels, self.self_test, xmx.lanes_of(facts))
        self.has_fallen_back = False
        self.kernels.replays = can_replay(facts)

    @property
    def name(self) -> str:  # type: ignore[override]
        return "torch" if self.has_fallen_back else "sycl"

    @property
    def detail(self) -> str:
        return self.facts["name"]

    def _provide(self, names: list[str]) -> None:
        self.self_test.compile_apart(names)
        for name in names:
            if fault := self.self_test.fault(name, self.kernels.formats):
                raise BackendUnavailableError(
                    f"On {self.facts['name']} with driver {self.facts['driver']}, the kernel "
                    f"{fault} Update the GPU driver. If that does not help, report it with the "
                    "file that `xpu-llm doctor --report` writes."
                )
            self.kernels.adopt(name, self.self_test.kernels)

    def supports(self, op: Op) -> bool:
        return type(op) in self.kernels.launcher.ops and _fits_kernel(op)

    def plan(self, ops: Sequence[Op]) -> "SyclPlan":
        return SyclPlan(ops, self)

    def raise_pending(self) -> None:
        self.kernels.raise_pending()


class SyclPlan(Plan):
    """One native call, unless some ops are better left to oneDNN, between ranges of ours."""

    def __init__(self, ops: Sequence[Op], backend: SyclBackend) -> None:
        super().__init__(ops, backend.device)
        self._backend = backend
        self._kernels = ReplayingPlan(ops, backend.kernels)
        self._torch = TorchPlan(ops, backend.device)
        self._router = Router(self._kernels, backend.tuning)

    def _kernels_for(self, step: Step, indices: range) -> KernelPlan:
        if self._backend.has_fallen_back:
            return self._kernels
        return self._router.plan_for(step, indices)

    def run(self, step: Step, start: int = 0, stop: int | None = None) -> None:
        indices = range(len(self.ops))[start:stop]
        kernels = self._kernels_for(step, indices)
        if step.batch.tokens <= prefill.MOST_KERNEL_QUERIES:
            return self._run(step, indices, kernels)
        lanes = kernels.lanes or bytes(len(self.ops))
        for through_torch, group in groupby(
            indices, lambda i: not lanes[i] and prefill.is_better_for(self.ops[i], step)
        ):
            run = list(group)
            pieces = [[index] for index in run] if through_torch else [run]
            for piece in pieces:
                self._run(step, range(piece[0], piece[-1] + 1), None if through_torch else kernels)

    def bind(self, step: Step, longest: int) -> Callable[[int], None]:
        general = super().bind(step, longest)
        if step.batch.tokens > prefill.MOST_KERNEL_QUERIES:
            return general
        kernels = self._kernels_for(step.at_length(longest), range(len(self.ops)))
        direct = kernels.bind(step, longest)

        def run(length: int) -> None:
            if not self._backend.has_fallen_back:
                # The general way meets the same failure, and knows what to do about it.
                with suppress(BackendUnavailableError):
                    return direct(length)
            general(length)

        return run

    def _run(self, step: Step, indices: range, kernels: KernelPlan | None) -> None:
        """With no `kernels`, it is one op for oneDNN.

        A kernel that fails its self-test does so before the range has changed anything.
        """
        backend = self._backend
        if not backend.has_fallen_back:
            try:
                if kernels is None:
                    return self._prefill(self.ops[indices.start], step)
                return kernels.run(step, indices.start, indices.stop)
            except BackendUnavailableError as error:
                if not backend.may_fall_back:
                    raise
                backend.has_fallen_back = True
                warn_slow_path(f"using the slow torch backend on {self.device}. {error}")
        self._torch.run(step, indices.start, indices.stop)

    def _prefill(self, op: Op, step: Step) -> None:
        profile, length = profiler.current, max(step.batch.key_counts)
        with profile.timing(op, step, length, self.device) if profile else nullcontext():
            prefill.run(op, step, self._backend.kernels)
