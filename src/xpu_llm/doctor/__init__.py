"""`xpu-llm doctor`: checks the installation, and tests and times the SYCL kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers.utils import logging

from ..backends import get_backend
from ..backends.profiler import Totals
from ..backends.sycl import SyclBackend
from ..backends.sycl.kernels import kernel_names
from ..backends.sycl.workloads import Workloads, copy_bandwidth, matmul_rate, measure
from ..backends.sycl.xmx import form_of
from ..errors import BackendUnavailableError
from ..quant.formats import FORMATS, PLAIN_FORMATS
from . import system

_FORMATS = {format.name: format for format in (*FORMATS.values(), *PLAIN_FORMATS.values())}
_TIMED_BYTES = {"cpu": 1 << 25, "xpu": 1 << 28}
# Few enough that findings keep coming.
_KERNELS_A_CHILD = 4

Save = Callable[[dict[str, Any]], None]


def _kernel_names(pattern: str) -> list[str]:
    names = [name for name in kernel_names() if fnmatchcase(name, pattern)]
    if not names:
        raise ValueError(f"No kernel matches {pattern!r}. They are: {', '.join(kernel_names())}.")
    return names


def rates_of(totals: Totals, report: dict[str, Any]) -> dict[str, float]:
    """With their shares of the device's own, if the report has those."""
    rates = {"gb_per_s": totals.bytes / totals.seconds / 1e9}
    rates["gop_per_s"] = totals.operations / totals.seconds / 1e9
    if "matmul_gop_per_s" in report:
        rates["share_of_copy"] = rates["gb_per_s"] / report["copy_gb_per_s"]
        rates["share_of_matmul"] = rates["gop_per_s"] / report["matmul_gop_per_s"]
    return rates


def _examine_kernel(backend: SyclBackend, name: str, report: dict[str, Any]) -> None:
    result: dict[str, Any] = {"passed": False}
    report["kernels"][name] = result
    if fault := backend.self_test.fault(name, _FORMATS, afresh=True):
        report["problems"].append(f"The kernel {fault} Update the GPU driver, or report this.")
        return
    result["passed"] = True
    if workload := Workloads(_FORMATS, _TIMED_BYTES[backend.device.type]).for_timing(name):
        # It may run together with a kernel that has failed, and that one is reported.
        with suppress(BackendUnavailableError):
            result |= rates_of(measure(backend.kernels, workload), report)


@contextmanager
def stage(name: str, report: dict[str, Any], save: Save) -> Iterator[None]:
    """An error becomes a problem. If the driver ends the process, the saved report says where."""
    save(report | {"stopped_in": name})
    try:
        yield
    except Exception as error:
        report["problems"].append(f"There was an error in {name}: {type(error).__name__}: {error}")


def _examine_kernels(
    backend: SyclBackend, names: list[str], report: dict[str, Any], save: Save
) -> None:
    with stage("PyTorch's own kernels", report, save):
        size = _TIMED_BYTES[backend.device.type]
        report["copy_gb_per_s"] = copy_bandwidth(backend.kernels, size) / 1e9
        report["matmul_gop_per_s"] = matmul_rate(backend.kernels) / 1e9
    report["kernels"] = {}
    names = [name for name in names if form_of(name) in (0, backend.tuning.lanes)]
    for index, name in enumerate(
        logging.tqdm(names, desc="Testing kernels", leave=False, disable=None)
    ):
        with stage(f"the kernel {name}", report, save):
            if index % _KERNELS_A_CHILD == 0:
                backend.self_test.compile_apart(names[index:][:_KERNELS_A_CHILD], afresh=True)
            _examine_kernel(backend, name, report)


def examine(
    device_name: str | None = None, kernels: str = "*", save: Save = lambda report: None
) -> dict[str, Any]:
    """A report that can be written as JSON. `save` gets it as it grows."""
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
    save(report | {"stopped_in": "opening the device"})
    try:
        backend = SyclBackend(device)
    except BackendUnavailableError as error:
        # Without a GPU, nothing depends on SYCL.
        (problems if has_gpu or device_name else notes).append(str(error))
        return report
    library = backend.kernels.launcher.runtime.library
    report["sycl"] = {"device": str(device), "runtime": str(library), **backend.facts}
    _examine_kernels(backend, names, report, save)
    return report
