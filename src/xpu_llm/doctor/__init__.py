"""`xpu-llm doctor`: checks the installation, and tests and times the SYCL kernels."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers.utils import logging

from ..backends import get_backend
from ..backends.sycl import SyclBackend
from ..backends.sycl.kernels import kernel_names
from ..backends.sycl.workloads import Workloads, bytes_per_second, copy_bandwidth
from ..backends.sycl.xmx import form_of
from ..errors import BackendUnavailableError
from ..quant.formats import FORMATS, PLAIN_FORMATS
from . import system

_FORMATS = {format.name: format for format in (*FORMATS.values(), *PLAIN_FORMATS.values())}
_TIMED_BYTES = {"cpu": 1 << 25, "xpu": 1 << 28}


def _kernel_names(pattern: str) -> list[str]:
    names = [name for name in kernel_names() if fnmatchcase(name, pattern)]
    if not names:
        raise ValueError(f"No kernel matches {pattern!r}. They are: {', '.join(kernel_names())}.")
    return names


def _examine_kernels(backend: SyclBackend, names: list[str], report: dict[str, Any]) -> None:
    kernels, size = backend.kernels, _TIMED_BYTES[backend.device.type]
    report["copy_gb_per_s"] = (copy := copy_bandwidth(kernels, size)) / 1e9
    results: dict[str, dict[str, Any]] = report.setdefault("kernels", {})
    names = [name for name in names if form_of(name) in (0, backend.tuning.lanes)]
    for name in logging.tqdm(names, desc="Testing kernels", leave=False, disable=None):
        fault = backend.self_test.fault(name, _FORMATS, afresh=True)
        results[name] = {"passed": fault is None}
        if fault is not None:
            report["problems"].append(f"The kernel {fault} Update the GPU driver, or report this.")
        elif workload := Workloads(_FORMATS, size).for_timing(name):
            try:
                rate = bytes_per_second(kernels, workload)
            except BackendUnavailableError:
                # It runs together with a kernel that failed, and that one is reported.
                continue
            results[name] |= {"gb_per_s": rate / 1e9, "share_of_copy": rate / copy}


def examine(device_name: str | None = None, kernels: str = "*") -> dict[str, Any]:
    """A report that can be written as JSON. Its "problems" each come with a remedy."""
    names, has_gpu = _kernel_names(kernels), torch.xpu.is_available()
    device = torch.device(device_name or ("xpu" if has_gpu else "cpu"))
    problems = [*system.gpu_problems(), *filter(None, [system.ipex_problem()])]
    notes = [] if has_gpu else ["PyTorch sees no Intel GPU, so models run on the CPU."]
    gpus = [torch.xpu.get_device_name(index) for index in range(torch.xpu.device_count())]
    report = {"versions": system.versions(), "gpus": gpus, "problems": problems, "notes": notes}
    try:
        report["cpu_backend"] = get_backend("cpu", torch.device("cpu")).detail
    except BackendUnavailableError as error:
        problems.append(str(error))
    if device.type == "xpu" and (device.index or 0) >= len(gpus):
        problems.append(f"There is no {device}: PyTorch sees {len(gpus)} Intel GPUs.")
        return report
    try:
        backend = SyclBackend(device)
    except BackendUnavailableError as error:
        # Without a GPU, nothing depends on SYCL.
        (problems if has_gpu or device_name else notes).append(str(error))
        return report
    library = backend.kernels.launcher.runtime.library
    report["sycl"] = {"device": str(device), "runtime": str(library), **backend.facts}
    _examine_kernels(backend, names, report)
    return report
