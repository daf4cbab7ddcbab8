"""Kernels that really end the compiler's process, which is a child's and not this one."""

import struct
import subprocess
import sys

import pytest
import torch

from support import needs_sycl
from xpu_llm import BackendUnavailableError
from xpu_llm.backends import ops
from xpu_llm.backends.step import Batch, Step
from xpu_llm.backends.sycl import SyclBackend, kernels, probe, self_test

pytestmark = needs_sycl
CPU = torch.device("cpu")
_HEADER_WORDS, _OP_EXTENSION, _OP_CAPABILITY = 5, 10, 17


def with_unknown_extension(spirv):
    """Intel's SPIR-V reader calls exit() for it, on a CPU as on a GPU."""
    at = 4 * _HEADER_WORDS
    while struct.unpack_from("<H", spirv, at)[0] == _OP_CAPABILITY:
        at += 8
    name = b"SPV_NOBODY_knows_it\0"
    return spirv[:at] + struct.pack("<HH", _OP_EXTENSION, 1 + len(name) // 4) + name + spirv[at:]


@pytest.fixture
def children(monkeypatch, tmp_path, real_probe):
    """The commands of those that were started. No verdict is known, and `gather` is fatal."""
    started, run, right = [], subprocess.run, kernels.spirv_of
    monkeypatch.setattr(probe.Probe, "failures", real_probe)
    monkeypatch.setattr(self_test, "cache_folder", lambda: tmp_path)
    fatal = with_unknown_extension(right("gather"))
    for module in (kernels, self_test):
        monkeypatch.setattr(module, "spirv_of", lambda n: fatal if n == "gather" else right(n))
    SyclBackend(CPU)
    monkeypatch.setattr(
        subprocess, "run", lambda command, **k: started.append(command) or run(command, **k)
    )
    return started


def run_ops(backend, *names):
    x, y = ops.Buffer("x", 4), ops.Buffer("y", 4)
    known = {
        "gate": ops.Gate(x, y, "relu"),
        "gather": ops.Gather(x, y, torch.tensor([2, 0], dtype=torch.int32)),
        "mix": ops.Mix(x, ops.Buffer("weights", 2), ops.Buffer("z", 2)),
    }
    plan = backend.plan([known[name] for name in names])
    step = Step(Batch.dense(1, 1, 1), plan.allocate(1, {x: torch.tensor([[-1.0, 2, 3, 4]])}))
    plan.run(step)
    return step.buffers[y].tolist()


def test_a_kernel_that_ends_the_compiler_is_refused_and_remembered(children):
    for _ in range(2):
        with pytest.raises(BackendUnavailableError, match=r"gather ends the .*\(status \d+"):
            run_ops(SyclBackend(CPU), "gate", "gather", "mix")
        # The second child took over after `gather`.
        assert len(children) == 2
    assert run_ops(SyclBackend(CPU), "gate", "mix") == [[0, 2, 3, 4]] and len(children) == 2


def test_auto_goes_on_with_torch(children):
    backend = SyclBackend(CPU)
    backend.may_fall_back = True
    with pytest.warns(UserWarning, match="slow torch backend.*gather ends"):
        assert run_ops(backend, "gather") == [[3, 4, -1, 2]]


def test_one_child_takes_a_steps_kernels_and_has_no_packages(children):
    assert run_ops(SyclBackend(CPU), "gate", "mix") == [[0, 2, 3, 4]]
    (command,) = children
    assert {"-I", "-S"} <= set(command)


def test_a_trial_does_not_load_a_fatal_kernel_that_it_needs(children):
    for _ in range(2):
        tests = SyclBackend(CPU).self_test
        with pytest.raises(RuntimeError, match="gather ends"):
            tests.kernels._provide(["gather"])
    assert len(children) == 1


@pytest.mark.parametrize(
    ("ending", "is_remembered"), [("os.abort()", True), ("os.kill(os.getpid(), 9)", False)]
)
def test_a_crash_is_remembered_and_a_kill_is_not(
    ending, is_remembered, children, monkeypatch, tmp_path
):
    script = f"import os, sys; open(sys.argv[1] + '/gate.started', 'w'); {ending}"
    (tmp_path / "child.py").write_text(script)
    monkeypatch.setattr(probe, "_CHILD", tmp_path / "child.py")
    for _ in range(2):
        assert "ends the driver's compiler" in SyclBackend(CPU).self_test.fault("gate", {})
    assert len(children) == (1 if is_remembered else 2)


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", "no-such-python")])
def test_without_a_child_the_kernels_still_run(name, value, children, monkeypatch):
    monkeypatch.setattr(sys, name, value, raising=False)
    with pytest.warns(RuntimeWarning, match="in this process") as warnings:
        assert run_ops(SyclBackend(CPU), "gate", "mix") == [[0, 2, 3, 4]]
    assert len(warnings) == 1
