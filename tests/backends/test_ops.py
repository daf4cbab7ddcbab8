import pytest
import torch

from support import cpu_cases, needs_sycl, outside_queue, reference
from support.op_cases import CASES, CPU, Machine
from xpu_llm.backends import get_backend
from xpu_llm.backends.cpu import CpuBackend, supported_isas
from xpu_llm.backends.sycl.kernels import KernelPlan
from xpu_llm.backends.sycl.prefill import MOST_GEMV_TOKENS

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# A kernel takes seconds to compile, so tests/check_imported_formats.py has these formats' others.
ONE_TOKEN_ONLY = reference.IMPORTED_LAYOUTS.keys() - {"q2_k", "iq3_s"}
SYCL_CASES = {
    name: case
    for name, case in CASES.items()
    if ONE_TOKEN_ONLY.isdisjoint(case.keywords.get("formats", ()))
}
each_sycl_case = pytest.mark.parametrize("case", SYCL_CASES.values(), ids=SYCL_CASES)


@each_case
def test_torch(case):
    case(Machine(get_backend("torch", CPU).plan, lambda tokens: False))


@pytest.mark.parametrize("isa", supported_isas())
@each_case
def test_cpu(case, isa, runs):
    case(Machine(CpuBackend(CPU, isa).plan, lambda tokens: True))
    assert runs.backends == {"cpu"}


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("name", cpu_cases.for_isa("portable"))
def test_cpu_rounding(name, isa, runs):
    cpu_cases.for_isa(isa)[name](Machine(CpuBackend(CPU, isa).plan, lambda tokens: True))
    assert runs.backends == {"cpu"}


@pytest.mark.parametrize("threads", [1, 5])
def test_cpu_on_other_thread_counts(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for case in list(CASES.values())[::7]:
            case(Machine(CpuBackend(CPU).plan, lambda tokens: True))
    finally:
        torch.set_num_threads(before)


@needs_sycl
@pytest.mark.parametrize("sub_groups", [4, 4096], ids=["small_device", "large_device"])
@each_sycl_case
def test_sycl_kernels(case, sub_groups, monkeypatch):
    kernels = outside_queue.backend().kernels
    monkeypatch.setattr(kernels, "sub_groups", sub_groups)
    before = kernels.launches
    case(Machine(lambda ops: KernelPlan(ops, kernels), lambda tokens: True))
    assert kernels.launches > before


@needs_sycl
@each_sycl_case
def test_sycl_with_its_prefill_route(case, runs):
    case(Machine(outside_queue.backend().plan, lambda tokens: tokens <= MOST_GEMV_TOKENS))
    assert "torch" not in runs.backends
