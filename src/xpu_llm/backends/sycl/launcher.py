"""The functions of csrc/sycl/launcher/exports.cpp. ctypes releases the GIL around each."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ...errors import BackendUnavailableError
from ..structs import LAYOUT_SIGNATURE, ops_in
from .runtime import Runtime, find_runtime, launcher_library, load_runtime

_FAILED, _NEEDS_KERNELS = 1, 2
_PARAMETERS: dict[str, list[Any]] = {
    "cpu_queue": [c_void_p],
    "queue_at": [c_int, c_void_p],
    "open": [c_void_p, c_void_p],
    "describe": [c_void_p],
    "load": [c_void_p, c_char_p, c_char_p, c_size_t],
    "adopt": [c_void_p, c_void_p, c_char_p],
    "run": [c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_int, c_char_p],
    "decode": [c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_int],
    "record": [c_void_p, c_void_p, c_void_p],
    "replay": [c_void_p, c_void_p, c_void_p, c_void_p, c_int],
    "release": [c_void_p],
    "wait": [c_void_p],
}


class SyclError(RuntimeError):
    """The SYCL runtime or the launcher refused something."""


class Launcher:
    def __init__(self, runtime: Runtime, library: Path) -> None:
        self.runtime, self.path = runtime, library
        load_runtime(runtime)
        try:
            self._library = loaded = ctypes.CDLL(str(library))
        except OSError as error:
            raise BackendUnavailableError(
                f"The SYCL launcher does not load ({error}). Delete {library} to build it again."
            ) from error
        loaded.xpu_llm_layout_signature.restype = loaded.xpu_llm_launches.restype = c_int64
        loaded.xpu_llm_launches.argtypes = [c_void_p]
        loaded.xpu_llm_message.restype = c_char_p
        if loaded.xpu_llm_layout_signature() != LAYOUT_SIGNATURE:
            raise BackendUnavailableError(f"{library} is stale. Reinstall xpu-llm.")
        loaded.xpu_llm_op_kinds.restype = c_int64
        self.ops = ops_in(loaded.xpu_llm_op_kinds())
        self._functions = {name: getattr(loaded, f"xpu_llm_{name}") for name in _PARAMETERS}
        for name, function in self._functions.items():
            function.argtypes = _PARAMETERS[name]

    def _message(self) -> str:
        return self._library.xpu_llm_message().decode(errors="replace")

    def call(self, name: str, *arguments: Any) -> list[str]:
        """Returns the kernels that must be loaded first, if any. Nothing has run in that case."""
        status = self._functions[name](*arguments)
        if status == _FAILED:
            raise SyclError(self._message())
        return self._message().split() if status == _NEEDS_KERNELS else []

    def create(self, name: str, *arguments: Any) -> int:
        handle = c_void_p()
        self.call(name, *arguments, ctypes.byref(handle))
        return handle.value or 0

    def describe(self, queue: int) -> dict[str, Any]:
        self.call("describe", queue)
        pairs = (line.split("=", 1) for line in self._message().splitlines())
        texts = ("name", "driver", "platform")
        return {key: value.strip() if key in texts else int(value) for key, value in pairs}

    def launches(self, device: int) -> int:
        return self._library.xpu_llm_launches(device)


@cache
def get_launcher() -> Launcher:
    runtime = find_runtime()
    return Launcher(runtime, launcher_library(runtime))


def register_cpu_driver(runtime: Runtime) -> None:
    """The wheel's own registration names a path that does not exist. Call before SYCL starts."""
    driver = runtime.cpu_driver()
    known = [each for each in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if each]
    if driver is not None and str(driver) not in known:
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([str(driver), *known])


@cache
def cpu_queue() -> int:
    launcher = get_launcher()
    register_cpu_driver(launcher.runtime)
    try:
        return launcher.create("cpu_queue")
    except SyclError as error:
        raise BackendUnavailableError(
            "The model is on the CPU, and SYCL finds no CPU device. To use an Intel GPU, move the "
            'model to "xpu" first. To run the kernels on the CPU, `pip install intel-opencl-rt`, '
            f"in the version of intel-sycl-rt. ({error})"
        ) from error
