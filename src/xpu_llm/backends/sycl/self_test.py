"""Tests each kernel on the user's device before its first use, and remembers the verdict."""

import hashlib
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops, pages
from ..base import Plan
from ..step import Batch, RecurrentState, Step
from ..torch_backend import TorchPlan
from .kernels import KernelPlan, KernelSet, spirv_of
from .launcher import Launcher, SyclError
from .probe import ENDS_THE_COMPILER, Probe, ProbeUnavailableError
from .replay import FEWEST_OPS, GRAPHS_KERNEL, ReplayingPlan, can_replay
from .runtime import cache_folder, launcher_key
from .trials import Trial, Trials, copied_to

# A verdict is one of these, or else a sentence that says what is wrong.
_COMPILES, _PASSED = "compiles", "passed"
# Launch geometry for a tiny device and for a large one, beside the real one's.
_OTHER_DEVICE_SIZES = (8, 8192)


class _PoisonedKernels(KernelSet):
    def new_workspace(self, floats: int) -> Tensor:
        return super().new_workspace(floats).fill_(torch.nan)


def _results(trial: Trial, device: torch.device, make_plan: Callable[[Any], Plan]) -> list[Tensor]:
    trial = copied_to(trial, device)
    op: Any = trial.op
    kv: Any = trial.kv
    plan = make_plan(trial.op_list)
    plan.run(step := trial.step(plan))
    buffers = step.buffers
    if not any(isinstance(each, ops.RopeAppend | ops.LatentAppend) for each in trial.op_list):
        states: Any = kv.parts if isinstance(kv, RecurrentState) else ()
        return [each.flatten(1).cpu() for each in (buffers[op.output], *states)]
    kv, held = copied_to(kv, torch.device("cpu")), (slice(None), slice(None), slice(trial.length))
    results = [
        pages.read(kv.keys, kv.key_scales, held, torch.float32),
        pages.read(kv.values, kv.value_scales, held, torch.float32),
    ]
    if not isinstance(op, ops.LatentAppend):
        results.append(
            buffers[op.output if trial.before else op.qkv][:, : op.heads.query_width].cpu()
        )
    return results


class _StrictlyReplayingPlan(ReplayingPlan):
    def _give_up(self, error: Exception) -> None:
        raise error


def bound_results(device: torch.device, make_plan: Callable[[Any], Plan]) -> Tensor:
    """Steps that depend on their length, queued without a wait between PyTorch's own kernels."""
    sequences, angles, total = 20, ops.Buffer("angles", 32), ops.Buffer("total", 32)
    frequencies = torch.linspace(0.1, 1, 16, dtype=torch.float32, device=device)
    add = ops.Normalize(ops.Norm("rms", 1e-5), angles, total, adds=True)
    plan = make_plan([ops.RopeTable(frequencies, 1, angles), *[add] * FEWEST_OPS])
    sums = torch.zeros(2 * sequences, total.width, dtype=torch.float32, device=device)
    step = Step(Batch.dense(sequences, 2, 2), plan.allocate(len(sums), {total: sums}))
    run = plan.bind(step, 30)
    for length in (2, 3, 4, 30, 9):
        run(length)
        sums.mul_(-0.9)
    return sums.cpu()


def _wrongness(name: str, ours: Tensor, reference: Tensor, tolerance: float) -> str | None:
    error = float(((ours - reference).norm(dim=-1) / reference.norm(dim=-1)).max())
    return (
        None if error <= tolerance else f"{name} gives wrong results (relative error {error:.2g})."
    )


class SelfTest:
    def __init__(
        self,
        launcher: Launcher,
        device: torch.device,
        queue: Callable[[], int],
        facts: dict[str, Any],
    ) -> None:
        self._sizes = (facts["sub_groups"], *_OTHER_DEVICE_SIZES)
        self.kernels = _PoisonedKernels(launcher, device, queue, self._sizes[0], self._load)
        self.kernels.replays = can_replay(facts)
        described = {key: facts[key] for key in ("name", "driver", "platform")}
        self._identity = repr((described, launcher_key(launcher.runtime))).encode()
        self._probe: Probe | None = Probe(launcher, described)
        self._probed: dict[str, str | None] = {}
        """What a child has found wrong with each kernel that it has tried for this process."""
        self._lock = threading.RLock()

    def verdict_file(self, name: str) -> Path:
        # Graphs are tested with the kernel that only they need.
        graphs = bytes([self.kernels.replays and name == GRAPHS_KERNEL])
        digest = hashlib.sha256(self._identity + graphs + spirv_of(name)).hexdigest()[:16]
        return cache_folder() / "verdicts" / f"{name}-{digest}"

    def _recall(self, name: str) -> str:
        with suppress(OSError, ValueError):
            verdict = self.verdict_file(name).read_text(encoding="utf-8")
            if verdict in (_COMPILES, _PASSED) or verdict.endswith("."):
                return verdict
        return ""

    def _remember(self, name: str, verdict: str) -> None:
        # Without a writable cache, the test just runs again next time.
        with suppress(OSError):
            (file := self.verdict_file(name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(verdict, encoding="utf-8")

    def compile_apart(self, names: Iterable[str], afresh: bool = False) -> None:
        """Have one child process try all those kernels that this driver has not met."""
        with self._lock:
            names = set(names)
            if any("attention" in name for name in names):
                # Their trials need it.
                names.add("reduce_splits")
            names -= self._probed.keys()
            modules = {n: spirv_of(n) for n in sorted(names) if afresh or not self._recall(n)}
            if not modules or self._probe is None:
                return
            try:
                failures = self._probe.failures(modules)
            except ProbeUnavailableError as error:
                self._probe = None
                warnings.warn(
                    "xpu_llm: compiling new kernels in this process, which a faulty driver could "
                    f"end, because a child process cannot ({error}).",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return
            for name in modules:
                failure = failures.get(name)
                self._probed[name] = fault = f"{name} {failure.text}" if failure else None
                if failure is not None:
                    self._remember(name, f"{fault}" if failure.is_lasting else "")
                elif self._recall(name) != _PASSED:
                    self._remember(name, _COMPILES)

    def _compiler_fault(self, name: str) -> str | None:
        if name in self._probed:
            return self._probed[name]
        verdict = self._recall(name)
        return verdict if ENDS_THE_COMPILER in verdict else None

    def _load(self, names: list[str]) -> None:
        """A trial may need other kernels than its own."""
        self.compile_apart(names)
        for name in names:
            if fault := self._compiler_fault(name):
                raise SyclError(fault.removesuffix("."))
            self.kernels.load(name)

    def fault(
        self, name: str, formats: Mapping[str, ops.WeightFormat], afresh: bool = False
    ) -> str | None:
        """What is wrong with the kernel on this device and driver, if anything."""
        with self._lock:
            self.compile_apart([name], afresh)
            if fault := self._compiler_fault(name):
                return fault
            verdict = "" if afresh else self._recall(name)
            try:
                if verdict == _PASSED:
                    self.kernels.load(name)
                elif verdict in ("", _COMPILES):
                    self._remember(name, verdict := self._judge(name, formats))
            except SyclError as error:
                # Not remembered: a lack of memory, say, may pass.
                return f"{name} does not run ({error})."
            return None if verdict == _PASSED else verdict

    def _judge_graphs(self, name: str) -> str:
        kernels, cpu = self.kernels, torch.device("cpu")
        self._load([name])
        expected = bound_results(cpu, lambda op_list: TorchPlan(op_list, cpu))
        actual = bound_results(kernels.device, lambda each: _StrictlyReplayingPlan(each, kernels))
        return _wrongness(f"{name}, with a graph after it,", actual, expected, 1e-3) or _PASSED

    def _judge(self, name: str, formats: Mapping[str, ops.WeightFormat]) -> str:
        if name == GRAPHS_KERNEL:
            return self._judge_graphs(name)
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
                    if fault := _wrongness(name, ours, reference, trial.tolerance):
                        return fault
        return _PASSED if name in kernels.loaded else f"{name} was not reached by its self-test."
