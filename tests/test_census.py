"""The census of model types: a type of each kind, and that it notices faults."""

import pytest
import torch
import transformers

import census
from census import compare, tiny_model
from census_checks import FUSED, MODULE, NO_STOCK, Result
from support import same_tensors
from xpu_llm.kv.layer import NormalLayer
from xpu_llm.patches.decoder import FusedDecoder
from xpu_llm.quant import PackedExperts

KINDS = {
    "state space": ("mamba2", {}),
    "attention and state space": ("jamba", {}),
    "both in one layer": ("falcon_h1", {}),
    "linear attention": ("qwen3_next", {}),
    "convolutions": ("lfm2_moe", {}),
    "latent attention": ("deepseek_v3", {}),
    "experts that do nothing": ("longcat_flash", {}),
    "layers that share a cache": ("gemma3n_text", {}),
    "layers that run twice": ("dory", {}),
    "layers that read each other's cache": ("dory", {"recurrent_kv_cache_mode": "last_loop"}),
    "an encoder-decoder's decoder": ("bart", {}),
    "a vision-language wrapper": ("gemma3", {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_type_of_each_kind_matches_stock(kind):
    model_type, overrides = KINDS[kind]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {model_type}")
    compare(model_type, raising=True, **overrides)


def test_tiny_models_repeat_and_take_overrides():
    state = torch.get_rng_state()
    assert same_tensors(tiny_model("mixtral").state_dict(), tiny_model("mixtral").state_dict())
    assert torch.equal(torch.get_rng_state(), state)
    text = tiny_model("gemma3", text_config={"sliding_window": 3}).config.text_config
    assert (text.sliding_window, text.hidden_size, len(set(text.layer_types))) == (3, 64, 2)


def test_it_notices_a_cache_that_mixes_up_keys_and_values(monkeypatch):
    update = NormalLayer.update
    monkeypatch.setattr(NormalLayer, "update", lambda self, k, v, *_, **__: update(self, v, k))
    assert len(compare("biogpt").faults) == 3


def test_it_notices_the_wrong_expert(monkeypatch):
    expert = PackedExperts.expert
    monkeypatch.setattr(PackedExperts, "expert", lambda self, index: expert(self, 0))
    assert [fault.split(":")[0] for fault in compare("jamba").faults] == ["sym_int4"]


def test_it_notices_a_fused_model_that_runs_no_plan(monkeypatch):
    assert compare("llama") == Result(FUSED)
    monkeypatch.setattr(FusedDecoder, "_built_for", lambda *_, **__: None)
    assert "no plan ran" in compare("llama").faults[0]


def test_check_fails_on_a_stale_table_or_a_fault(tmp_path, monkeypatch):
    results = {"a": Result(MODULE), "b": Result(NO_STOCK), "c": Result(MODULE)}
    page = tmp_path / "models.md"
    page.write_text(f"Before\n{census.START}\n{census.END}\nAfter\n")
    monkeypatch.setattr(census, "PAGE", page)
    monkeypatch.setattr(census, "model_types", lambda: list(results))
    monkeypatch.setattr(census, "compare", lambda name, **_: results[name])
    assert [census.main(each) for each in (["--check"], [], ["b"], ["--check"])] == [1, 0, 0, 0]
    assert "| Eager path | 2 | `a`, `c` |" in page.read_text()
    assert page.read_text().startswith("Before\n") and page.read_text().endswith("\nAfter\n")
    results["a"].faults.append("wrong")
    assert census.main(["--check"]) == census.main(["a"]) == 1
