"""A SYCL queue that the launcher did not make, passed around as an integer, as PyTorch's is."""

import ctypes
import tempfile
from ctypes import c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

from xpu_llm.backends.sycl import SyclBackend
from xpu_llm.backends.sycl.launcher import register_cpu_driver
from xpu_llm.backends.sycl.runtime import compile_library, find_runtime


@cache
def library():
    runtime = find_runtime()
    register_cpu_driver(runtime)
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "outside_queue.so")
        compile_library(runtime, Path(__file__).parent / "native/outside_queue.cpp", built)
        loaded = ctypes.CDLL(str(built))
    loaded.make_queue.restype = loaded.allocate.restype = c_void_p
    loaded.allocate.argtypes = c_void_p, c_size_t
    loaded.copy.argtypes = c_void_p, c_void_p, c_void_p, c_size_t
    loaded.release.argtypes = c_void_p, c_void_p
    return loaded


@cache
def queue():
    return library().make_queue()


@cache
def backend():
    return SyclBackend(torch.device("cpu"), queue)
