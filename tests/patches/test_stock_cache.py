"""A plain `DynamicCache` stays on the fused tier."""

import copy

import pytest
import torch
from transformers import DynamicCache

from support import CACHE, EXACT, error, greedy, ids_of, pair, tiny
from support.stateful import model_of
from xpu_llm import SlowPathWarning
from xpu_llm.kv import DynamicNormalCache

IDS = ids_of(1, 20) % 70 + 8


@pytest.mark.parametrize("filler", ["ours", "stock"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3", "qwen3_5_text", "lfm2"])
def test_transformers_recipe_for_a_shared_prefix(family, filler, runs):
    ours, stock = pair(model_of(family), kv_cache="int8")
    prefix = DynamicCache(config=ours.config)
    output = {"ours": ours, "stock": stock}[filler](IDS[:, :12], **{CACHE: prefix})
    assert output[CACHE] is prefix
    options = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 4}
    for prompt in (IDS, IDS[:, :15]):
        cache = copy.deepcopy(prefix)
        runs.clear()
        actual = greedy(ours, prompt, 4, **{CACHE: cache}, **options)
        # Only our own loop samples with an op.
        assert runs.fused[-4:] == ["cpu"] * 4 and any(run.samples for run in runs)
        expected = greedy(stock, prompt, 4, **options)
        assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < EXACT
        assert actual[CACHE] is cache and type(cache) is DynamicNormalCache
        assert (cache.get_seq_length(), prefix.get_seq_length()) == (prompt.shape[1] + 3, 12)


def test_without_a_config_it_keeps_every_key_and_suits_a_stock_model(runs):
    ours, stock = pair(tiny("mistral", sliding_window=4))
    ids, cache = ids_of(1, 700), DynamicCache()
    ours(ids, **{CACHE: cache})
    assert runs.fused and cache.layers[0].keys.shape[2] == 700
    cache.crop(-690)
    assert (
        error(stock(ids[:, 10:12], **{CACHE: cache}).logits, stock(ids[:, :12]).logits[:, 10:])
        < EXACT
    )


@pytest.mark.grad
def test_keys_that_are_trained_keep_their_gradient():
    models, gradients = pair(tiny().requires_grad_(False)), []
    for model in models:
        torch.manual_seed(0)
        keys = torch.randn(1, 2, 3, 16, requires_grad=True)
        call = {CACHE: DynamicCache([(keys, keys)] * 2)}
        if model is models[0]:
            with pytest.warns(SlowPathWarning, match="has gradients"):
                logits = model(IDS, **call).logits
        else:
            logits = model(IDS, **call).logits
        gradients += torch.autograd.grad(logits.square().sum(), keys)
    assert error(*gradients) < EXACT
