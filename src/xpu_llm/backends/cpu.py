"""The C++ kernels, on PyTorch's own threads."""

import ctypes
import importlib
import os
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch

from ..errors import BackendUnavailableError, choose, warn_slow_path
from .base import Backend
from .native import NativePlan
from .ops import Op, Sample
from .step import Step
from .structs import LAYOUT_SIGNATURE, ops_in

_REINSTALL = "Install a C++ compiler, then run `pip install --force-reinstall --no-deps .` again."


@cache
def _extension() -> ModuleType:
    # torch is loaded by now, so the extension binds to its OpenMP runtime and not to a second one.
    try:
        extension = importlib.import_module("._cpu", __package__)
    except ImportError as error:
        raise BackendUnavailableError(
            f"The cpu backend's extension does not load ({error}). {_REINSTALL}"
        ) from error
    if extension.layout_signature != LAYOUT_SIGNATURE:
        raise BackendUnavailableError(f"The cpu backend's extension is stale. {_REINSTALL}")
    if not extension.has_threads:
        warn_slow_path(
            "the cpu backend runs on one thread. Reinstall with a compiler that has OpenMP."
        )
    return extension


def supported_isas() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""
    return _extension().isas()


@cache
def is_available() -> bool:
    try:
        _extension()
    except BackendUnavailableError:
        return False
    return True


def dict_versions(dicts: list[Any], addresses: list[int]) -> Callable[[], Any]:
    """Two calls give equal values only if none of these dicts or classes has changed between them.

    The caller keeps them alive. Each call also prefetches the `addresses`.
    """
    return (is_available() and _extension().dict_versions(dicts, addresses)) or object


def _chosen_isa(isa: str | None) -> str:
    isas = supported_isas()
    wanted = isa or os.environ.get("XPU_LLM_CPU_ISA") or isas[0]
    return choose("instruction set for this processor", wanted, isas)


def search(isa: str | None, *job: int) -> None:
    """`job` is the fields of SearchJob in csrc/cpu/entry.h."""
    _extension().search(supported_isas().index(_chosen_isa(isa)), *job, torch.get_num_threads())


def round_blocks(isa: str | None, *job: int) -> None:
    """`job` is the fields of RoundingJob in csrc/cpu/entry.h."""
    index = supported_isas().index(_chosen_isa(isa))
    _extension().round_blocks(index, *job, torch.get_num_threads())


class CpuPlan(NativePlan):
    def __init__(self, ops: Sequence[Op], device: torch.device, isa: int) -> None:
        super().__init__(ops, device)
        self._isa, self._module = isa, _extension()
        self._only_samples = all(isinstance(op, Sample) for op in ops)

    def _encode(self, step: Step, start: int = 0, stop: int | None = None) -> Any:
        encoded = super()._encode(step, start, stop)
        # A row is one thread's work.
        threads = 1 if self._only_samples and encoded.tokens == 1 else torch.get_num_threads()
        encoded.last_arguments = ctypes.addressof(encoded), threads, step.dtype == torch.bfloat16
        return encoded

    def _launch(self, ops_address: int, count: int, step: Any) -> None:
        self._module.run(self._isa, ops_address, count, *step.last_arguments)


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, device: torch.device, isa: str | None = None) -> None:
        if device.type != "cpu":
            raise BackendUnavailableError(
                f'The cpu backend cannot run tensors on {device}. Use backend="auto", or move the '
                "model to the CPU."
            )
        super().__init__(device)
        self.isa = _chosen_isa(isa)
        self._isa_index = supported_isas().index(self.isa)
        self._ops = ops_in(_extension().op_kinds(self._isa_index))

    @property
    def detail(self) -> str:
        threads = torch.get_num_threads()
        return f"{self.isa}, {threads} thread{'s' * (threads > 1)}"

    def supports(self, op: Op) -> bool:
        return type(op) in self._ops

    def plan(self, ops: Sequence[Op]) -> CpuPlan:
        return CpuPlan(ops, self.device, self._isa_index)
