"""Layers that are fused one at a time, inside the decoder's own forward."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn
from transformers.models.lfm2 import modeling_lfm2

from census import tiny_model
from support import CACHE, EXACT, error, in_steps, pair
from xpu_llm import SlowPathWarning, explain
from xpu_llm.families import registry


@pytest.fixture(autouse=True)
def _lfm2_as_if_its_convolutions_were_unknown(monkeypatch):
    family = registry.FAMILIES["lfm2"]

    def read_layer(layer, *rest):
        return family.read_layer(layer, *rest) if layer.is_attention_layer else None

    monkeypatch.setitem(registry.FAMILIES, "lfm2", replace(family, read_layer=read_layer))


IDS = torch.randint(8, 80, (2, 27), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(27) >= torch.tensor([[5], [0]])).long()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_hybrids_fuse_their_attention_layers(attention, backend, runs):
    ours, stock = pair(tiny_model("jamba", attn_implementation=attention), backend=backend)
    assert not explain(ours).fused and explain(ours).fused_layers == 2
    for mask in (MASK, torch.ones_like(MASK)):
        runs.clear()
        actual, expected = (in_steps(each, IDS, [25, 1, 1], mask) for each in (ours, stock))
        assert len(runs.fused) >= 6 and set(runs.fused) == {backend}
        assert error(actual[mask.bool()], expected[mask.bool()]) < EXACT


@pytest.mark.parametrize("family", ["mistral", "ministral3", "gpt_neox", "falcon", "opt"])
def test_one_changed_layer_leaves_the_others_fused(family, runs):
    ours, stock = pair(tiny_model(family))
    for model in (ours, stock):
        name = next(name for name, _ in model.named_modules() if ".2." in name and "norm" in name)
        model.get_submodule(name).forward = torch.tanh
    with pytest.warns(SlowPathWarning, match="some layers.*replaced"):
        assert error(in_steps(ours, IDS, [20, 1, 6]), stock(IDS).logits) < EXACT
    runs.clear()
    assert error(ours(IDS, use_cache=False).logits, stock(IDS).logits) < EXACT
    assert runs.fused == ["cpu"] * 3 and explain(ours).fused_layers == 3


@pytest.mark.parametrize("additive", [False, True])
def test_a_prefix_that_sees_itself(additive, backend, runs):
    ours, stock = pair(tiny_model("qwen3", use_sliding_window=False), backend=backend)
    mask = torch.ones(2, 1, 27, 27, dtype=torch.bool).tril()
    mask[..., :9, :9] = True
    mask = torch.where(mask, 0, torch.finfo().min) if additive else mask
    ours(IDS, attention_mask=mask)
    runs.clear()
    actual, expected = (each(IDS, attention_mask=mask) for each in (ours, stock))
    assert len(runs.fused) >= 4 and error(actual.logits, expected.logits) < EXACT

    # The whole plan goes on from that cache.
    runs.clear()
    after = ours(IDS[:, :1], **{CACHE: actual[CACHE]}).logits
    assert runs.fused == [backend]
    assert error(after, stock(IDS[:, :1], **{CACHE: expected[CACHE]}).logits) < EXACT


@pytest.mark.parametrize("family", ["llava", "gemma3", "paligemma", "mistral3", "idefics3"])
def test_vision_language_models_run_their_text_layers_fused(family, runs):
    ours, stock = pair(tiny_model(family, auto=transformers.AutoModelForImageTextToText))
    options = {"attention_mask": MASK, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    runs.clear()
    assert torch.equal(ours.generate(IDS, **options), stock.generate(IDS, **options))
    assert explain(ours).fused_layers == 4 and len(runs.fused) >= 4


def test_a_rope_that_changes_does_not_outdate_the_plans(runs):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    ours, stock = pair(tiny_model("lfm2", rope_parameters=rope, max_position_embeddings=16))
    runs.clear()
    actual, expected = (in_steps(each, IDS, [24, 1, 1, 1]) for each in (ours, stock))
    assert error(actual, expected) < EXACT and len(runs.fused) == 2 * 4


def test_a_cache_of_another_batch_is_refused():
    ours, _ = pair(tiny_model("llama"))
    cache, mask = ours(IDS)[CACHE], torch.ones(1, 1, 1, 28, dtype=torch.bool)
    with pytest.raises(ValueError, match="holds 2 sequences"):
        ours(IDS[:1, :1], attention_mask=mask, **{CACHE: cache})
    assert cache.get_seq_length() == 27


def test_attention_that_is_not_causal_is_left_alone():
    ours, stock = pair(tiny_model("lfm2"))
    with pytest.warns(SlowPathWarning, match="is_causal"):
        actual = ours(IDS, is_causal=False).logits
    assert error(actual, stock(IDS, is_causal=False).logits) < EXACT


def test_the_self_check_covers_lone_layers(monkeypatch, runs):
    forward = modeling_lfm2.Lfm2MLP.forward
    monkeypatch.setattr(modeling_lfm2.Lfm2MLP, "forward", lambda *args: 1.05 * forward(*args))
    with pytest.warns(SlowPathWarning, match="self-check"):
        ours, stock = pair(tiny_model("lfm2"))
    runs.clear()
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT and not runs.fused


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_and_changes(duplicate, runs):
    ours, stock = pair(tiny_model("lfm2"))
    ours = duplicate(ours)
    ours(IDS)
    for model in (ours, stock):
        layer = next(each for each in model.model.layers if each.is_attention_layer)
        layer.ffn_norm.weight = nn.Parameter(torch.ones(64))
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT
    runs.clear()
    ours(IDS)
    assert runs.fused == ["cpu"] * 2
