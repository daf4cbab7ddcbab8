"""Lets the `xpu` path run, with real values, where there is no Intel GPU.

native/simulated_xpu.cpp supplies the devices. The SYCL kernels run on the OpenCL CPU device.
"""

import ctypes
import gc
import hashlib
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from xpu_llm.backends import get_backend
from xpu_llm.backends.sycl import kernels
from xpu_llm.backends.sycl.launcher import Launcher, cpu_queue
from xpu_llm.backends.sycl.runtime import cache_folder

_SOURCE = Path(__file__).parent / "native/simulated_xpu.cpp"
_MEMORY = 16 * 2**30
needs_simulation = pytest.mark.skipif(
    bool(torch.version.xpu) or torch.__version__ < "2.13",
    reason="the simulation needs PyTorch 2.13 or later, without an xpu device of its own",
)


@cache
def _library():
    key = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    built, root = cache_folder() / f"simulated-xpu-{key}.so", Path(torch.__file__).parent
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        command = ["g++", "-std=c++20", "-fPIC", "-shared", "-isystem", root / "include", _SOURCE]
        command += [f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10", "-o", built.with_suffix(".new")]
        subprocess.run(command, check=True)
        built.with_suffix(".new").replace(built)
    return ctypes.CDLL(str(built))


class SimulatedXpu:
    def __init__(self, monkeypatch):
        self._library = _library()
        self.streams_asked_of = []
        self.launcher_calls = []
        for name, function in {
            "_lazy_init": lambda: None,
            "current_device": lambda: 0,
            "current_stream": self._current_stream,
            "mem_get_info": lambda device=None: (_MEMORY, _MEMORY),
            "get_device_properties": lambda device=None: SimpleNamespace(total_memory=_MEMORY),
            "memory_reserved": lambda device=None: 0,
            "memory_allocated": lambda device=None: 0,
        }.items():
            monkeypatch.setattr(torch.xpu, name, function)
        monkeypatch.setattr(kernels, "_host_flags", lambda _: torch.zeros(2, dtype=int).numpy())
        call, queue = Launcher.call, cpu_queue()

        def in_order_with_torch(launcher, name, *arguments):
            self.launcher_calls.append(name)
            missing = call(launcher, name, *arguments)
            call(launcher, "wait", queue)
            return missing

        monkeypatch.setattr(Launcher, "call", in_order_with_torch)
        self.reset()

    def _current_stream(self, device=None):
        self.streams_asked_of.append(device)
        return SimpleNamespace(sycl_queue=cpu_queue())

    def _counter(self, name):
        return ctypes.c_int64.in_dll(self._library, name)

    def __getattr__(self, name):
        """host_reads, largest_allocation, live_bytes or peak_bytes."""
        return self._counter(name).value

    def reset(self):
        self._counter("host_reads").value = self._counter("largest_allocation").value = 0
        self._counter("peak_bytes").value = self.live_bytes
        self.streams_asked_of.clear()
        self.launcher_calls.clear()

    def baseline(self):
        """The bytes in use, without garbage that could be freed in mid-measurement."""
        gc.collect()
        self.reset()
        return self.live_bytes

    @staticmethod
    def kernels(device="xpu:0"):
        return get_backend("auto", torch.device(device)).kernels
