import torch

from support import greedy, ids_of, run_python, tiny
from xpu_llm import optimize_model
from xpu_llm.backends import profiler
from xpu_llm.quant.convert import packed_weights


def test_each_kind_of_op_gets_its_time_and_bytes(backend, monkeypatch):
    model, ids = optimize_model(tiny(), backend=backend), ids_of(1, 70)
    expected = greedy(model, ids, 4)
    monkeypatch.setattr(profiler, "current", profile := profiler.Profile())
    assert torch.equal(greedy(model, ids, 4), expected)
    if backend == "torch":
        assert not profile.totals
        return
    assert profile.totals["decode", "Attention"].calls == 3 * 2
    assert profile.totals["prefill", "Linear"].calls == 4 * 2
    weights = sum(each.packed.nbytes for name, each in packed_weights(model) if "embed" not in name)
    assert 3 * weights < profile.totals["decode", "Linear"].bytes < 4.5 * weights
    row = model.config.hidden_size
    assert 3 * 5 * row < profile.totals["decode", "Embed"].bytes < 3 * 6 * row
    assert all(each.seconds > 0 for each in profile.totals.values())


def test_the_switch_prints_the_table():
    script = (
        "import sys; sys.stderr = sys.stdout; import support, xpu_llm; "
        "support.greedy(xpu_llm.optimize_model(support.tiny()), support.ids_of(1, 3))"
    )
    printed = run_python("-c", script, XPU_LLM_PROFILE="1")
    assert "GB/s" in printed and "decode   Sample" in printed
