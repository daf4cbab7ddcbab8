import os

# Spinning OpenMP threads would starve the OpenCL CPU device. This must precede `import torch`.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

# Scripts written for ipex-llm import it, and it changes PyTorch and Transformers when they do.
if os.getenv("XPU_LLM_TEST_WITH_IPEX"):
    import intel_extension_for_pytorch  # noqa: F401

import signal
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings

from support import BACKENDS, needs_sycl
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.backends.ops import CausalConv, LatentAppend, RopeAppend, Sample
from xpu_llm.backends.sycl import kernels
from xpu_llm.backends.sycl.kernels import KernelPlan, KernelSet
from xpu_llm.backends.sycl.probe import Probe
from xpu_llm.backends.sycl.replay import ReplayingPlan
from xpu_llm.backends.sycl.self_test import SelfTest
from xpu_llm.backends.torch_backend import TorchPlan

# A shell starts a background job with Ctrl-C ignored, and its children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A process takes seconds to compile each SYCL kernel, so one worker gets all that use them."""
    for item in items:
        uses_sycl = needs_sycl.mark in item.iter_markers() or "sycl" in item.name
        # The ops' cases have a queue of their own, and so share nothing.
        is_shared = uses_sycl and item.path.stem != "test_ops"
        item.add_marker(pytest.mark.xdist_group("kernels" if is_shared else item.path.stem))


@pytest.fixture(autouse=True, scope="session")
def _kernels_compiled_once():
    """The simulated devices have the CPU device's queue, so they can have its kernels too."""
    load, holders = KernelSet.load, {}

    def load_or_adopt(self, name):
        if name not in self.loaded:
            key = self.queue(), name, kernels.spirv_of(name)
            self.adopt(name, holders[key]) if key in holders else load(self, name)
            holders.setdefault(key, self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelSet, "load", load_or_adopt)
        yield


@pytest.fixture(autouse=True, scope="session")
def real_probe():
    """A child would compile each kernel a second time. Its own tests put it back."""
    failures = Probe.failures
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Probe, "failures", lambda *_: {})
        yield failures


@pytest.fixture(autouse=True)
def _seeded_inference(request):
    torch.manual_seed(0)
    with torch.set_grad_enabled(request.node.get_closest_marker("grad") is not None):
        yield


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@dataclass
class Run:
    backend: str
    is_fused: bool
    samples: bool


class Runs(list):
    """Every call into a backend, so that a test can assert which path it took."""

    @property
    def fused(self):
        return [run.backend for run in self if run.is_fused]

    @property
    def backends(self):
        return {run.backend for run in self}


@pytest.fixture
def runs(monkeypatch):
    runs = Runs()

    def spy_on(cls, method, backend):
        original = getattr(cls, method)

        def spy(plan, *args):
            kinds = set(map(type, plan.ops))
            runs.append(
                Run(backend, bool(kinds & {RopeAppend, LatentAppend, CausalConv}), Sample in kinds)
            )
            return original(plan, *args)

        monkeypatch.setattr(cls, method, spy)

    fault = SelfTest.fault

    def unrecorded_self_test(*args, **kwargs):
        before = len(runs)
        try:
            return fault(*args, **kwargs)
        finally:
            del runs[before:]

    monkeypatch.setattr(SelfTest, "fault", unrecorded_self_test)
    spy_on(CpuPlan, "_launch", "cpu")
    spy_on(KernelPlan, "_launch", "sycl")
    spy_on(ReplayingPlan, "_replay", "sycl")
    spy_on(TorchPlan, "run", "torch")
    return runs
