"""What happens when a SYCL kernel, or the means to run one, fails on a user's machine."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import greedy, ids_of, needs_sycl, pair, run_python, tiny
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import BackendUnavailableError, SlowPathWarning, explain, optimize_model
from xpu_llm.backends import get_backend
from xpu_llm.backends.sycl import kernels, launcher, self_test
from xpu_llm.patches import attention

pytestmark = needs_sycl
IDS = ids_of(1, 6)
_OP_FSUB, _OP_FMUL = 131, 133


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    """No backend has been opened, and no verdict is known."""
    monkeypatch.setattr(self_test, "cache_folder", lambda: tmp_path)
    get_backend.cache_clear(), attention._plan.cache_clear()
    yield tmp_path / "verdicts"
    get_backend.cache_clear(), attention._plan.cache_clear()


def break_kernel(monkeypatch, broken):
    """Make the kernel subtract wherever it multiplies floats."""
    words = list(struct.unpack(f"<{len(data := kernels.spirv_of(broken)) // 4}I", data))
    index = 5
    while index < len(words):
        words[index] += (_OP_FSUB - _OP_FMUL) * (words[index] & 0xFFFF == _OP_FMUL)
        index += words[index] >> 16
    wrong, right = struct.pack(f"<{len(words)}I", *words), kernels.spirv_of
    assert wrong != data
    for module in (kernels, self_test):
        monkeypatch.setattr(
            module, "spirv_of", lambda name: wrong if name == broken else right(name)
        )


@needs_simulation
@pytest.mark.parametrize("broken", ["rope_append", "gemv_fp32_1", "attention_fp32_4"])
def test_a_wrong_kernel_is_caught_and_generation_stays_right(broken, first_use, monkeypatch):
    SimulatedXpu(monkeypatch)
    break_kernel(monkeypatch, broken)
    ours, stock = pair(tiny())
    with pytest.warns(SlowPathWarning, match=f"{broken} gives wrong results.*driver") as warnings:
        tokens = greedy(ours.to("xpu"), IDS.to("xpu"))
    assert len(warnings) == 1 and explain(ours).backend == "torch"
    assert torch.equal(tokens.cpu(), greedy(stock, IDS))


def test_a_named_backend_raises_and_the_verdict_is_kept(first_use, monkeypatch):
    break_kernel(monkeypatch, "rope_table")
    model = tiny()
    for _ in range(2):
        with pytest.raises(BackendUnavailableError, match="rope_table gives wrong results"):
            optimize_model(model, backend="sycl")
        get_backend.cache_clear()
        monkeypatch.setattr(self_test.SelfTest, "_judge", lambda *_: pytest.fail("tested again"))
    assert explain(model).backend is None


@pytest.mark.parametrize("name", ["causal_conv", "delta_rule"])
def test_the_recurrent_kernels_pass(name, first_use):
    assert get_backend("sycl", torch.device("cpu")).self_test.fault(name, {}) is None


def test_only_the_kernels_in_use_are_compiled_and_tested(first_use):
    optimize_model(torch.nn.Linear(64, 8), backend="sycl")(torch.ones(64))
    assert get_backend("sycl", torch.device("cpu")).kernels.loaded == {"gemv_rot_int4_1"}
    assert [path.read_text() for path in first_use.iterdir()] == ["passed"]


@needs_simulation
def test_without_a_compiler_auto_warns_once_and_uses_torch(first_use, monkeypatch, tmp_path):
    SimulatedXpu(monkeypatch)
    monkeypatch.setenv("XPU_LLM_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("xpu_llm.backends.sycl.get_launcher", launcher.get_launcher.__wrapped__)
    ours, stock = pair(tiny())
    with pytest.warns(SlowPathWarning, match="apt install g") as warnings:
        tokens = greedy(ours.to("xpu"), IDS.to("xpu"))
    assert len(warnings) == 1 and explain(ours).backend == "torch"
    assert torch.equal(tokens.cpu(), greedy(stock, IDS))


def test_processes_that_start_together_build_one_launcher(tmp_path):
    script = "from xpu_llm.backends.sycl.launcher import cpu_queue; print(bool(cpu_queue()))"
    with ThreadPoolExecutor(3) as pool:
        started = [
            pool.submit(run_python, "-c", script, XPU_LLM_CACHE=str(tmp_path)) for _ in range(3)
        ]
    assert [each.result().strip() for each in started] == ["True"] * 3
    assert [path.suffix for path in tmp_path.iterdir() if path.suffix != ".lock"] == [".so"]
