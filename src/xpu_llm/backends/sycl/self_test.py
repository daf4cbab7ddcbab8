"""Tests each kernel on the user's device before its first use, and remembers the verdict."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops, pages
from ..base import Plan
from ..step import RecurrentState
from ..torch_backend import TorchPlan
from .kernels import KernelPlan, KernelSet, spirv_of
from .launcher import Launcher, SyclError
from .runtime import cache_folder, launcher_key
from .trials import Trial, Trials, copied_to

_PASSED = "passed"
# Launch geometry for a tiny device and for a large one, beside the real one's.
_OTHER_DEVICE_SIZES = (8, 8192)


class _PoisonedKernels(KernelSet):
    def new_workspace(self, floats: int) -> Tensor:
        return super().new_workspace(floats).fill_(torch.nan)


def _results(trial: Trial, device: torch.device, make_plan: Callable[[Any], Plan]) -> list[Tensor]:
    trial = copied_to(trial, device)
    op: Any = trial.op
    kv: Any = trial.kv
    plan = make_plan([op])
    plan.run(step := trial.step(plan))
    buffers = step.buffers
    if not isinstance(op, ops.RopeAppend):
        states = kv.parts if isinstance(kv, RecurrentState) else ()
        return [each.flatten(1).cpu() for each in (buffers[op.output], *states)]
    kv, held = copied_to(kv, torch.device("cpu")), (slice(None), slice(None), slice(trial.length))
    return [
        buffers[op.qkv][:, : op.heads.query_width].cpu(),
        pages.read(kv.keys, kv.key_scales, held, torch.float32),
        pages.read(kv.values, kv.value_scales, held, torch.float32),
    ]


class SelfTest:
    def __init__(
        self,
        launcher: Launcher,
        device: torch.device,
        queue: Callable[[], int],
        facts: dict[str, Any],
    ) -> None:
        self._sizes = (facts["sub_groups"], *_OTHER_DEVICE_SIZES)
        self.kernels = _PoisonedKernels(launcher, device, queue, self._sizes[0])
        identity = facts["name"], facts["driver"], facts["platform"], launcher_key(launcher.runtime)
        self._identity = repr(identity).encode()
        self._lock = threading.RLock()

    def verdict_file(self, name: str) -> Path:
        digest = hashlib.sha256(self._identity + spirv_of(name)).hexdigest()[:16]
        return cache_folder() / "verdicts" / f"{name}-{digest}"

    def fault(
        self, name: str, formats: Mapping[str, ops.WeightFormat], afresh: bool = False
    ) -> str | None:
        """What is wrong with the kernel on this device and driver, if anything."""
        with self._lock:
            file, verdict = self.verdict_file(name), ""
            with suppress(OSError):
                verdict = "" if afresh else file.read_text(encoding="utf-8")
            try:
                if verdict == _PASSED:
                    self.kernels.load(name)
                elif not verdict.endswith("."):
                    verdict = self._judge(name, formats)
                    # Without a writable cache, the test just runs again next time.
                    with suppress(OSError):
                        file.parent.mkdir(parents=True, exist_ok=True)
                        file.write_text(verdict, encoding="utf-8")
            except SyclError as error:
                # Not remembered: a lack of memory, say, may pass.
                return f"{name} does not run ({error})."
            return None if verdict == _PASSED else verdict

    def _judge(self, name: str, formats: Mapping[str, ops.WeightFormat]) -> str:
        kernels, cpu = self.kernels, torch.device("cpu")
        attention = sorted(each for each in kernels.loaded if each.startswith("attention"))
        with cpu:
            trials = list(Trials(formats).for_kernel(name, *attention[:1]))
        for trial in trials:
            expected = _results(trial, cpu, lambda op_list: TorchPlan(op_list, cpu))
            for kernels.sub_groups in self._sizes:
                actual = _results(
                    trial, kernels.device, lambda op_list: KernelPlan(op_list, kernels)
                )
                for ours, reference in zip(actual, expected, strict=True):
                    error = float(((ours - reference).norm(dim=-1) / reference.norm(dim=-1)).max())
                    if not error <= trial.tolerance:
                        return f"{name} gives wrong results (relative error {error:.2g})."
        return _PASSED if name in kernels.loaded else f"{name} was not reached by its self-test."
