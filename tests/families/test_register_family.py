"""A user's own model type, with the example from docs/development/families.md."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from census import tiny_model
from support import EXACT, error, greedy, ids_of, in_steps, pair, randomized, tiny
from xpu_llm import SlowPathWarning, explain, register_family
from xpu_llm.families import (
    Block,
    BlockList,
    CallSpec,
    Family,
    attention_of,
    norm_of,
    registry,
    rope_of,
)

PAGE = Path(__file__).parents[2] / "docs" / "development" / "families.md"
IDS = ids_of(2, 12)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    monkeypatch.setattr(registry, "_from_users", set())


def test_the_documented_example(backend, runs):
    model = tiny("biogpt")
    assert not explain(pair(model)[0]).fused
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)[1], {})
    ours, stock = pair(model, backend=backend)
    runs.clear()
    assert error(in_steps(ours, IDS, [10, 1, 1]), stock(IDS).logits) < EXACT
    assert runs.fused == [backend] * 3


class RenamedConfig(transformers.LlamaConfig):
    model_type = "renamed"


class RenamedForCausalLM(transformers.LlamaForCausalLM):
    config_class = RenamedConfig


def _renamed():
    sizes = {name: value for name, value in tiny().config.to_dict().items() if name != "model_type"}
    return randomized(RenamedForCausalLM(RenamedConfig(**sizes)))


def test_a_new_name_for_a_family_with_classes_of_ones_own(runs):
    register_family("renamed", "llama")
    ours, stock = pair(_renamed())
    runs.clear()
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT and runs.fused == ["cpu"]


@pytest.mark.parametrize(("family", "reason"), [("gemma", "self-check"), ("olmo2", "attribute")])
def test_a_wrong_description_costs_only_speed(family, reason):
    register_family("renamed", family)
    with pytest.warns(SlowPathWarning, match=reason):
        ours, stock = pair(_renamed())
    assert torch.allclose(ours(IDS).logits, stock(IDS).logits, atol=1e-4)
    assert not explain(ours).fused


def test_bad_arguments():
    with pytest.raises(ValueError, match="llama"):
        register_family("renamed", "lama")
    with pytest.raises(TypeError, match="Family"):
        register_family("renamed", print)


def test_an_unknown_block_costs_only_itself(backend, runs):
    def read_layer(layer, decoder, index):
        attention = attention_of(layer.self_attn, rope=rope_of(decoder, index))
        first = Block(attention, norm_of(layer.attention_layernorm))
        return BlockList((first, Block(CallSpec(layer.mlp), norm_of(layer.feedforward_layernorm))))

    register_family("apertus", Family(read_layer))
    ours, stock = pair(tiny_model("apertus"), backend=backend)
    ids, expected = IDS % 80, greedy(stock, IDS % 80, eos_token_id=None, pad_token_id=0)
    runs.clear()
    assert error(in_steps(ours, ids, [10, 1, 1]), stock(ids).logits) < EXACT
    assert torch.equal(greedy(ours, ids, eos_token_id=None, pad_token_id=0), expected)
    assert explain(ours).fused and set(runs.fused) == {backend}


def test_a_registered_hybrid_passes_the_probes():
    register_family("qwen3_next", registry.FAMILIES["qwen3_next"])
    assert explain(pair(tiny_model("qwen3_next"), "sym_int4")[0]).fused
