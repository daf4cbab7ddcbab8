"""`xpu-llm doctor --report`."""

import getpass
import json
import warnings
from pathlib import Path, PureWindowsPath

import pytest
import torch

from support import needs_sycl, tiny
from support.cli import command, saved
from xpu_llm import doctor, explain
from xpu_llm.backends.sycl.runtime import cache_folder
from xpu_llm.cli import bug_report
from xpu_llm.doctor import random_model, system
from xpu_llm.doctor.privacy import anonymous

USER = "quixote"
FEW = ["doctor", "--device", "cpu", "--kernels"]


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """On a machine without a GPU, in a home that is not where homes usually are."""
    monkeypatch.setattr(system, "gpu_problems", list)
    (home := tmp_path / "our people" / USER).mkdir(parents=True)
    monkeypatch.setenv("XPU_LLM_CACHE", str(cache_folder()))
    monkeypatch.setattr(Path, "home", lambda: home)
    monkeypatch.setattr(getpass, "getuser", lambda: USER)
    monkeypatch.chdir(home)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 80}
    monkeypatch.setitem(random_model.SHAPES, "1B", sizes | {"num_attention_heads": 2})
    monkeypatch.setattr(bug_report, "_PROMPT_TOKENS", 20)
    monkeypatch.setattr(bug_report, "_NEW_TOKENS", 4)
    return home


def written(path="xpu-llm-report.json"):
    text = Path(path).read_text(encoding="utf-8")
    assert USER not in text.lower() and "our people" not in text
    return json.loads(text)


@needs_sycl
def test_what_a_report_holds(home):
    outcome = command(*FEW, "gemv_sym_int4_1", "--report")
    assert (
        outcome.status == 0 and "xpu-llm-report.json" in outcome.err and "tokens/s" in outcome.out
    )
    report = written()
    assert report["sycl"]["name"] and report["sycl"]["driver"] and "stopped_in" not in report
    kernel, model = report["kernels"]["gemv_sym_int4_1"], report["model"]
    assert kernel["passed"] and kernel["share_of_copy"] > 0
    # A weight takes 4.5 bits, a multiplication and an addition.
    assert kernel["gop_per_s"] / kernel["gb_per_s"] == pytest.approx(2 / (4.5 / 8), rel=0.01)
    assert kernel["share_of_matmul"] == kernel["gop_per_s"] / report["matmul_gop_per_s"]
    assert (*model["formats"], model["fused"], model["backend"]) == ("sym_int4", True, "cpu")
    assert model["decode_tokens_per_s"] > 0 and model["prefill_tokens_per_s"] > 0
    assert all(model["ops"][phase]["Linear"]["share_of_matmul"] for phase in ("prefill", "decode"))
    assert list(home.iterdir()) == [home / "xpu-llm-report.json"]


@needs_sycl
def test_a_given_model_is_timed(home):
    folder = saved(home / "secret plans" / "small", tiny(max_position_embeddings=16))
    assert command(*FEW, "set_lengths", "--report", "out.json", "--model", folder).status == 0
    model = written("out.json")["model"]
    assert model["name"] == "small" and model["decode_tokens_per_s"] > 0


@needs_sycl
def test_errors_and_warnings_are_reported_without_the_user(home, monkeypatch):
    def fail(*_):
        warnings.warn(f"No lock in /tmp/torchinductor_{USER}", stacklevel=1)
        raise PermissionError(13, "Permission denied", str(home / ".cache"))

    monkeypatch.setattr(doctor, "measure", fail)
    monkeypatch.setattr(bug_report, "random_llama", fail)
    assert command(*FEW, "normalize", "--report").status == 1
    report = written()
    assert [each.endswith("denied: '~/.cache'") for each in report["problems"]] == [True] * 2
    assert report["kernels"]["normalize"]["passed"]
    assert "No lock in /tmp/torchinductor_***" in report["notes"]


@needs_sycl
def test_a_run_that_is_cut_short_leaves_a_report_that_says_where(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(doctor, "measure", interrupt)
    for _ in range(2):
        assert command(*FEW, "normalize", "--report").status == 130
        assert written()["stopped_in"] == "the kernel normalize" and written()["sycl"]["driver"]


def test_a_missing_gpu_still_gives_a_report():
    assert command("doctor", "--device", "xpu:7", "--report").status == 1
    (problem,) = written()["problems"]
    assert "no xpu:7" in problem


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--report", "notes.txt"], "is no report"),
        (["--report", "."], "is no report"),
        (["--report", "absent/out.json"], "No such file"),
        (["--report", "--model", "./absent"], "There is no ./absent"),
        (["--model", "any"], "Add --report"),
    ],
)
def test_bad_arguments_change_nothing(arguments, cause, home):
    (notes := home / "notes.txt").write_text("mine")
    assert cause in command("doctor", *arguments).failure
    assert list(home.iterdir()) == [notes] and notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("user", "text", "expected"),
    [
        ("Ab Cd", r"C:\Users\Ab Cd\x.dll", r"~\x.dll"),
        ("Ab Cd", r"[Errno 13] 'c:\\users\\ab cd\\x'", r"[Errno 13] '~\\x'"),
        ("Ab Cd", "file:///C:/Users/Ab Cd/x", "file:///~/x"),
        ("Ab Cd", r"C:\Users\ABCD~1\Temp", r"~\Temp"),
        ("Ab Cd", "/home/other/x and /Users/more/y", "~/x and ~/y"),
        ("Ab Cd", "D:/Ab Cd's models", "D:/***'s models"),
        ("al", "al_env has a local scale, al", "***_env has a local scale, ***"),
        ("über", "/opt/Überenv", "/opt/***env"),
    ],
)
def test_other_ways_to_write_a_home_or_a_name(user, text, expected, monkeypatch):
    class Home(PureWindowsPath):
        def resolve(self):
            return self

    monkeypatch.setattr(Path, "home", lambda: Home("C:/Users", user))
    monkeypatch.setattr(getpass, "getuser", lambda: user)
    assert anonymous({"a": [{"b": text}, 1.5, None]}) == {"a": [{"b": expected}, 1.5, None]}


def test_the_random_model_has_real_widths_and_finite_logits():
    model = random_model.unfilled_llama("8B", torch.device("meta"), "auto")
    assert sum(each.numel() for each in model.parameters()) == 8_030_261_248
    model = random_model.random_llama("1B", torch.device("cpu"))
    logits = model(torch.ones(1, 3, dtype=torch.int64)).logits
    assert explain(model).fused and logits.isfinite().all() and logits.std() > 0.1
