"""The self-check passes a right description, whatever the dtype, and fails a wrong one."""

from dataclasses import replace

import pytest
import torch
import transformers

from census import tiny_model
from support import error, ids_of, in_steps, pair, tiny
from xpu_llm import SlowPathWarning, explain, optimize_model, register_family
from xpu_llm.families import registry

IDS = ids_of(1, 40)
WINDOWS = {"sliding_window": 24}
GEMMA2 = {"head_dim": 16, "attn_logit_softcapping": 50.0, **WINDOWS}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    monkeypatch.setattr(registry, "_from_users", set())


def register_changed(model_type, attention, **fields):
    family = registry.FAMILIES[model_type]

    def read_layer(*args):
        spec = family.read_layer(*args)
        return replace(spec, attention=replace(spec.attention, **attention))

    register_family(model_type, replace(family, read_layer=read_layer, **fields))


@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
@pytest.mark.parametrize(
    ("model_type", "options", "attention", "fields", "reason"),
    [
        ("mistral", WINDOWS, {"window": None}, {}, "past a window"),
        ("mistral", WINDOWS, {"window": 25}, {}, "past a window"),
        ("llama", {}, {"window": 24}, {}, "past a window"),
        ("gemma2", GEMMA2, {"softcap": None}, {}, "soft cap"),
        ("gemma2", GEMMA2, {"softcap": None}, {"by_layer": True}, "soft cap"),
        ("llama", {}, {"softcap": 500.0}, {}, "soft cap"),
        ("ministral3", {"max_position_embeddings": 2**18}, {}, {"query_scales": None}, "far into"),
    ],
)
def test_a_mistake_that_shows_only_in_long_texts(
    model_type, options, attention, fields, reason, low_bit
):
    register_changed(model_type, attention, **fields)
    with pytest.warns(SlowPathWarning, match="self-check" if low_bit is None else reason):
        ours, stock = pair(tiny(model_type, **options), low_bit)
    assert explain(ours).fused_layers == 0
    assert error(ours(IDS).logits, stock(IDS).logits) < (0.05 if low_bit else 1e-4)


def test_a_forgotten_short_window_is_not_blamed_on_a_cap():
    register_family("granite_swa", "granite")
    with pytest.warns(SlowPathWarning, match="past a window"):
        optimize_model(tiny_model("granite_swa"), None)


def test_a_forgotten_cap_on_the_logits_leaves_the_head_to_transformers():
    register_changed("gemma2", {}, finish_logits=None)
    ours = optimize_model(tiny("gemma2", **GEMMA2, tie_word_embeddings=False), backend="torch")
    ours.model.norm.weight.mul_(1000)
    assert 29 < ours(IDS).logits.max() <= 30


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "bloom", "gpt_oss", "jamba"])
def test_right_descriptions_pass_the_probes(model_type, dtype):
    register_family(model_type, registry.FAMILIES[model_type])
    assert explain(optimize_model(tiny_model(model_type).to(dtype))).fused_layers > 0


def overflowing(model):
    for layer in model.get_decoder().layers:
        layer.post_feedforward_layernorm.weight.fill_(40_000)
    return model


def test_a_float16_residual_may_pass_its_largest_value(runs):
    model = overflowing(tiny("gemma3_text", head_dim=16)).half()
    assert model(IDS).logits.isnan().all()
    ours, stock = pair(model, "sym_int4")
    runs.clear()
    assert error(in_steps(ours, IDS, [39, 1]), stock.float()(IDS).logits) < 0.05
    assert runs.fused == ["cpu"] * 2


def test_also_under_a_vision_language_model(runs):
    model = overflowing(tiny_model("gemma3", auto=transformers.AutoModelForImageTextToText)).half()
    ours, stock = pair(model)
    runs.clear()
    logits = ours(IDS % 80).logits
    assert logits.dtype == torch.float16 and set(runs.fused) == {"cpu"}
    assert error(logits, stock.float()(IDS % 80).logits) < 0.02
