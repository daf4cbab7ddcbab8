"""The sycl backend on a simulated card. Its tensors are the CPU's, and no result means anything."""

import ctypes
import hashlib
import os
import tempfile
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

import xe_driver
from xpu_llm import backends
from xpu_llm.backends.base import Plan
from xpu_llm.backends.boundary import checks
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.backends.sycl import SyclBackend
from xpu_llm.backends.sycl.launcher import get_launcher
from xpu_llm.backends.sycl.runtime import compile_library, launcher_key
from xpu_llm.kv import CACHES
from xpu_llm.patches import building
from xpu_llm.patches.arguments import cache_argument
from xpu_llm.runtime.runner import Inputs
from xpu_llm.runtime.sampler import Sampler, Sampling
from xpu_llm.runtime.static_step import StaticStep

CPU = torch.device("cpu")


@cache
def library():
    """This does not start SYCL, so a process may still fork after it."""
    runtime, source = get_launcher().runtime, Path(__file__).with_suffix(".cpp")
    key = hashlib.sha256(source.read_bytes() + launcher_key(runtime).encode()).hexdigest()[:16]
    if not (built := xe_driver.ROOT / f"card-{key}.so").exists():
        with tempfile.TemporaryDirectory(dir=xe_driver.ROOT) as scratch:
            compile_library(runtime, source, Path(scratch, built.name))
            Path(scratch, built.name).replace(built)
    loaded = ctypes.CDLL(str(built))
    loaded.allocate.restype, loaded.allocate.argtypes = c_void_p, (c_void_p, c_size_t, c_bool)
    return loaded


class Card(SyclBackend):
    """One for each process, where it takes the place of the backend "sycl"."""

    def __init__(self, card):
        os.environ |= xe_driver.environment(card)
        self._queue = get_launcher().create("queue_at", 0)
        if not self._queue:
            raise RuntimeError(f"The driver does not simulate {card}.")
        super().__init__(CPU, lambda: self._queue)
        flags = (ctypes.c_int64 * 2).from_address(library().allocate(self._queue, 16, True))
        flags[0] = 0
        self.kernels._bad_id = np.ctypeslib.as_array(flags)
        # As on a GPU, a call does not wait.
        self.kernels._waits = False
        self._memory = {}
        self._address_on_host, checks.address_of = checks.address_of, self._address_of
        # Experts on the host do run, on true addresses.
        CpuPlan.__init__, CpuPlan._encode = map(self._on_host, (CpuPlan.__init__, CpuPlan._encode))
        backends._BACKENDS["sycl"] = lambda device: self
        # Nothing that looks at results can pass.
        self.self_test.fault = lambda *_, **__: None
        self.self_test.compile_apart = lambda *_, **__: None
        # Timing a simulation would mean nothing.
        self.tuning._choose = lambda problem: True
        building.check_decoder = lambda *_: (BaseModelOutputWithPast, CausalLMOutputWithPast)
        allocate = Plan.allocate

        def zeroed(plan, tokens, given, *bounds):
            """PyTorch's share of a prefill reads what no kernel has written."""
            buffers = allocate(plan, tokens, given, *bounds)
            return {key: each if key in given else each.zero_() for key, each in buffers.items()}

        Plan.allocate = zeroed

    def _provide(self, names):
        for name in names:
            self.kernels.load(name)

    def _on_host(self, method):
        def with_true_addresses(*args):
            with mock.patch.object(checks, "address_of", self._address_on_host):
                return method(*args)

        return with_true_addresses

    def _address_of(self, tensor):
        """In device memory of its storage's size."""
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._memory:
            self._memory[key] = library().allocate(self._queue, storage.nbytes(), False)
        return self._memory[key] + tensor.data_ptr() - storage.data_ptr()

    def wait(self):
        self.kernels.launcher.call("wait", self._queue)

    def spilled_bytes(self, name):
        spill = library().spill
        spill.restype, spill.argtypes = c_size_t, (c_void_p, c_void_p, c_char_p)
        return spill(self._queue, self.kernels.handle, name.encode())


class Generation:
    """What `generate` does with an optimized model, without reading a token."""

    def __init__(self, model):
        self.cache, self._vocabulary = CACHES["normal"](), model.config.vocab_size
        call = {"input_ids": torch.ones(1, 1, dtype=torch.int64), "use_cache": True}
        self.runner = model.direct_runner(call | {cache_argument(type(model)): self.cache})

    def prefill(self, tokens):
        self.runner(Inputs(torch.ones(1, tokens, dtype=torch.int64), self.cache))

    def decoder(self):
        """A function that submits a step, and one that submits the draw of its token."""
        like = torch.empty(1, self._vocabulary)
        sampler = Sampler("sycl", like, [Sampling()], [([1], 1)])
        return StaticStep(self.runner, self.cache, sampler.ids, None, None), sampler.draw
