"""A bound step as a recorded graph, really replayed by the OpenCL CPU device."""

import pytest
import torch

from census import tiny_model
from support import EXACT, error, greedy, ids_of, left_padded, needs_sycl, pair, tiny
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import SlowPathWarning, explain
from xpu_llm.backends import get_backend
from xpu_llm.backends.sycl import SyclBackend, replay, self_test
from xpu_llm.backends.sycl.launcher import Launcher, SyclError

pytestmark = [needs_sycl, needs_simulation]
XPU = torch.device("xpu:0")


@pytest.fixture
def xpu(monkeypatch):
    xpu = SimulatedXpu(monkeypatch)
    assert xpu.kernels().replays
    # An A770's, so that attention is split. Both are put back after a test that falls back.
    monkeypatch.setattr(xpu.kernels(), "sub_groups", 4096)
    monkeypatch.setattr(xpu.kernels(), "replays", True)
    assert get_backend("auto", XPU).self_test.fault(replay.GRAPHS_KERNEL, {}) is None
    return xpu


def logits_of(model, ids, count, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    ids = ids.to(model.device)
    return torch.stack(greedy(model, ids, count, pad_token_id=0, **options).logits).cpu()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "qwen2_moe"])
def test_replayed_steps_match_stock(family, xpu):
    ours, stock = pair(tiny_model(family))
    ours.config._experts_implementation = "eager"
    ids, mask = left_padded([5, 9])
    logits_of(ours.to(XPU), ids % 80, 2, attention_mask=mask.to(XPU))
    xpu.reset()
    actual = logits_of(ours, ids % 80, 8, attention_mask=mask.to(XPU))
    assert xpu.launcher_calls.count("replay") == 7
    assert error(actual, logits_of(stock, ids % 80, 8, attention_mask=mask)) < EXACT


def test_a_graph_lasts_as_long_as_its_binding(xpu):
    """The steps are queued ahead of the host, and the cache grows on the way."""
    ours, stock = pair(tiny())
    ids, count = ids_of(1, 9), 280
    greedy(ours.to(XPU), ids.to(XPU), 2)
    before = xpu.kernels().launches
    greedy(ours, ids.to(XPU), 1)
    prefill = xpu.kernels().launches - before
    xpu.reset()
    assert torch.equal(greedy(ours, ids.to(XPU), count).cpu(), greedy(stock, ids, count))
    calls = xpu.launcher_calls
    assert calls.count("replay") == count - 1 and "wait" not in calls
    assert calls.count("record") == calls.count("release") == 2
    # Beside the layers: the lengths, the embedding, the rope table, the norm, the head and a draw.
    assert xpu.kernels().launches - before - 2 * prefill == (count - 1) * (2 * 6 + 6)


@pytest.mark.parametrize(("failing", "good_calls"), [("record", 0), ("replay", 0), ("replay", 3)])
def test_a_graph_that_fails_falls_back(failing, good_calls, xpu, monkeypatch):
    """With recurrent state, a step that ran twice or never would show."""
    ours, stock = pair(tiny_model("qwen3_5_text"))
    ids, call = ids_of(1, 9) % 80, Launcher.call

    def refuse(launcher, name, *arguments):
        if name == failing and xpu.launcher_calls.count(name) == good_calls:
            raise SyclError("UR_RESULT_ERROR_UNSUPPORTED_FEATURE")
        return call(launcher, name, *arguments)

    ours.to(XPU)(ids.to(XPU))
    xpu.reset()
    monkeypatch.setattr(Launcher, "call", refuse)
    with pytest.warns(SlowPathWarning, match="one by one.*UNSUPPORTED_FEATURE") as warnings:
        actual = logits_of(ours, ids, 8)
    assert len(warnings) == 1 and explain(ours).backend == "sycl"
    assert error(actual, logits_of(stock, ids, 8)) < EXACT


def test_the_self_test_catches_a_graph_that_keeps_an_old_length(xpu, monkeypatch, tmp_path):
    monkeypatch.setattr(self_test, "cache_folder", lambda: tmp_path)
    run = replay.Replay.run
    monkeypatch.setattr(replay.Replay, "run", lambda self, length: run(self, min(length, 4)))
    assert "wrong results" in SyclBackend(XPU).self_test.fault(replay.GRAPHS_KERNEL, {})


@pytest.mark.parametrize("cause", ["device", "variable"])
def test_without_graphs_a_step_is_launched(cause, xpu, monkeypatch):
    facts = get_backend("auto", XPU).facts
    if cause == "device":
        monkeypatch.setattr(Launcher, "describe", lambda *_: facts | {"has_graphs": 0})
    else:
        monkeypatch.setenv("XPU_LLM_GRAPHS", "0")
    xpu.kernels().replays = SyclBackend(XPU).kernels.replays
    ours, stock = pair(tiny())
    xpu.reset()
    assert (
        error(logits_of(ours.to(XPU), ids_of(1, 9), 4), logits_of(stock, ids_of(1, 9), 4)) < EXACT
    )
    assert "record" not in xpu.launcher_calls and "run" in xpu.launcher_calls
