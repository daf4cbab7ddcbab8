"""The 8-bit caches on keys with huge channels, as Qwen2 has."""

import pytest
import torch

from support import CACHE, cache_of, error, ids_of, pair, tiny
from xpu_llm.kv import CACHES, storage

each_8_bit = pytest.mark.parametrize("name", ["fp8", "int8"])
DIM, TOKENS = 64, 120
SLOWEST = [DIM // 2 - 1, DIM - 1]


def outliers(kind, queries, keys):
    queries, keys = queries.clone(), keys.clone()
    if kind == "constant":
        keys[..., [3, 40]] += torch.tensor([200.0, -90.0])
        queries[..., [3, 40]] *= 4
    elif kind == "varying":
        keys[..., [3, 35]] *= 80
        queries[..., [3, 35]] /= 80
    return queries, keys


def score_error(name, queries, keys, first):
    cache = CACHES[name]()
    for part in [keys[:, :, :first], *keys[:, :, first:].split(1, 2)]:
        held, _ = cache.update(part, part, 0)
    # The first tokens of a text are rounded before much is known of it.
    wrong = queries @ (held.dequantize() - keys)[:, :, 32:].mT
    return float(wrong.std())


@each_8_bit
@pytest.mark.parametrize("first", [1, 50])
@pytest.mark.parametrize("kind", ["constant", "varying"])
def test_scores_are_nearly_as_exact_as_without_them(name, kind, first):
    plain = torch.randn(2, 1, 2, TOKENS, DIM)
    usual = score_error("fp8", *plain, first)
    assert score_error(name, *outliers(kind, *plain), first) < 1.5 * usual


def with_huge_key_bias(family):
    model = tiny(family, hidden_size=2 * DIM, num_attention_heads=2, attention_bias=True)
    for each in model.model.layers:
        each.self_attn.k_proj.bias.view(2, DIM)[:, SLOWEST] = torch.tensor([200.0, -120.0])
    return model


def in_two_parts(model, ids, first):
    output = model(ids[:, :first])
    return torch.cat([output.logits, model(ids[:, first:], **{CACHE: cache_of(output)}).logits], 1)


@each_8_bit
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_model_with_a_huge_key_bias(name, family, backend, runs, monkeypatch):
    ours, stock = pair(with_huge_key_bias(family), kv_cache=name, backend=backend)
    ids = ids_of(2, 48)

    def relative_error():
        exact = stock(ids).logits
        return float((in_two_parts(ours, ids, 36) - exact)[:, 36:].norm() / exact[:, 36:].norm())

    profiled = relative_error()
    assert runs.backends == {backend}
    identity = torch.stack([torch.zeros(2, DIM), torch.ones(2, DIM)])
    monkeypatch.setattr(storage, "profile_of", lambda keys: identity)
    assert profiled < 0.1 and 4 * profiled < relative_error()


@each_8_bit
def test_both_tiers_make_the_same_profile(name):
    ours, stock = pair(with_huge_key_bias("llama"), kv_cache=name)
    ids = ids_of(2, 20)
    fused, modules = cache_of(ours(ids)), cache_of(stock(ids, **{CACHE: CACHES[name]()}))
    profiles = [each.layers[0].pages.key_profile for each in (fused, modules)]
    assert (profiles[0][1] > 1).sum() == 4 and error(*profiles) < 1e-5


@each_8_bit
@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_one_sequence_does_not_spoil_another(name, value):
    keys = torch.randn(2, 2, 5, DIM)
    keys[0] = value
    held, _ = CACHES[name]().update(keys, keys, 0)
    assert error(held.dequantize()[1], keys[1]) < 1 / 16
