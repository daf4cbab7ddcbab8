import json
import signal
import sys

import pytest

from support import needs_sycl, run_python
from support.cli import command
from xpu_llm import doctor
from xpu_llm.backends.sycl import self_test
from xpu_llm.backends.sycl.kernels import kernel_names
from xpu_llm.backends.sycl.workloads import Workloads
from xpu_llm.cli import main
from xpu_llm.doctor import _FORMATS, system

FEW = ["doctor", "--device", "cpu", "--kernels"]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(system, "_DRM", tmp_path)
    monkeypatch.setattr(system.torch.xpu, "is_available", lambda: False)
    monkeypatch.setattr(system.torch.version, "xpu", None)


@needs_sycl
def test_the_json_report(capsys):
    assert main([*FEW, "gemv_sym_int4_1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["torch"] and report["sycl"]["driver"] and not report["problems"]
    kernel = report["kernels"]["gemv_sym_int4_1"]
    assert kernel["passed"]
    assert kernel["share_of_copy"] == pytest.approx(kernel["gb_per_s"] / report["copy_gb_per_s"])


def test_every_kernel_that_runs_by_itself_has_a_workload():
    workloads = Workloads(_FORMATS, 1 << 16)
    names = [name for name in kernel_names() if not name.endswith(("_sort", "_stage"))]
    assert [name for name in names if not workloads.for_timing(name)] == [
        "reduce_splits",
        "set_lengths",
    ]


@needs_sycl
def test_a_failed_kernel_is_a_problem(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(self_test, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(self_test.SelfTest, "_judge", lambda _, name, formats: f"{name} is wrong.")
    assert main([*FEW, "normalize"]) == 1
    assert "FAILED" in (text := capsys.readouterr().out) and "Problem: The kernel normalize" in text


def test_a_gpu_that_pytorch_cannot_reach(monkeypatch, tmp_path, capsys):
    (tmp_path / "renderD128/device").mkdir(parents=True)
    (tmp_path / "renderD128/device/vendor").write_text("0x8086\n")
    monkeypatch.setattr(system, "_RENDER_NODES", tmp_path / "absent")
    monkeypatch.setattr(system.ctypes.util, "find_library", lambda name: None)
    assert main(["doctor", "--device", "xpu:7"]) == 1
    text = capsys.readouterr().out
    assert all(each in text for each in ("whl/xpu", "usermod", "libze_intel_gpu", "no xpu:7"))


@pytest.mark.parametrize("arguments", [["--device", "cuda"], ["--kernels", "nothing"]])
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *arguments])
    assert arguments[1] in capsys.readouterr().err


def test_a_mismatched_ipex_is_reported_and_never_imported(tmp_path):
    name = "intel_extension_for_pytorch"
    (tmp_path / f"{name}.py").write_text("import os; os._exit(127)")
    (tmp_path / f"{name}-2.1.0.dist-info").mkdir()
    (tmp_path / f"{name}-2.1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 2.1.0\n")
    script = """
import sys; sys.path.insert(0, sys.argv[1])
import support, xpu_llm.cli
support.greedy(xpu_llm.optimize_model(support.tiny()), support.ids_of(1, 3))
xpu_llm.cli.main(["doctor", "--device", "xpu:7"])
"""
    assert "2.1.0 does not match torch" in run_python("-c", script, tmp_path)


def test_the_table_of_kernels(monkeypatch, capsys):
    rates = {"gb_per_s": 5, "share_of_copy": 0.5, "gop_per_s": 20, "share_of_matmul": 0.2}
    kernels = {"a": {"passed": True, **rates}, "bc": {"passed": False}}
    report = {"versions": {"[b]": None}, "gpus": [], "notes": [], "problems": []}
    report |= {
        "cpu_backend": "avx2",
        "copy_gb_per_s": 10,
        "matmul_gop_per_s": 100,
        "kernels": kernels,
    }
    monkeypatch.setattr("xpu_llm.cli.doctor.examine", lambda *_: report)
    assert main(["doctor"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line]
    assert lines == [
        "[b] not installed",
        "cpu backend avx2",
        "PyTorch copies 10.0 GB/s, and multiplies matrices at 100 GOP/s.",
        "kernel self-test GB/s of a copy GOP/s of a matmul",
        "a passed 5.0 50% 20 20%",
        "bc FAILED",
        "No problems found.",
    ]


@needs_sycl
def test_findings_come_one_by_one_until_ctrl_c(monkeypatch):
    names = []

    def examine_kernel(backend, name, report):
        assert all(each in sys.stdout.getvalue() for each in ("torch", "sycl driver", *names))
        if len(names) == 2:
            signal.raise_signal(signal.SIGINT)
        report["kernels"][name] = {"passed": True}
        names.append(name)

    monkeypatch.setattr(doctor, "_examine_kernel", examine_kernel)
    done = command(*FEW, "gemv*")
    assert done.status == 130 and done.out.count("passed") == 2 and "roblem" not in done.out
