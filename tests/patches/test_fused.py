"""The fused tier against stock Transformers."""

import pytest
import torch
import transformers

from support import (
    CACHE,
    EXACT,
    FAMILIES,
    ROUNDED,
    VOCABULARY,
    cache_of,
    error,
    ids_of,
    in_steps,
    left_padded,
    pair,
    tiny,
)
from xpu_llm import explain
from xpu_llm.kv import CACHES, DynamicNormalCache
from xpu_llm.runtime import runner

each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
@pytest.mark.parametrize("low_bit", [None, "fp16", "bf16", "sym_int8", "sym_int4"])
def test_prefill_and_decode_match_stock(family, low_bit, backend, runs):
    ours, stock = pair(tiny(family), low_bit, backend=backend)
    ids = ids_of(2, 24)
    runs.clear()
    actual = in_steps(ours, ids, [7, 1, 1, 5, 1, 9])
    assert runs.fused == [backend] * 6 and len(runs) == 6
    rounds = backend != "torch" and str(low_bit).startswith("sym")
    assert error(actual, stock(ids).logits) < (ROUNDED if rounds else EXACT)


@each_family
def test_left_padded_rows_match_stock_and_their_solo_runs(family, backend, runs):
    ours, stock = pair(tiny(family), backend=backend)
    lengths = [4, 8, 43]
    ids, mask = left_padded(lengths)
    runs.clear()
    actual, expected = (in_steps(each, ids, [40, 1, 1, 1], mask) for each in (ours, stock))
    assert set(runs.fused) == runs.backends == {backend}
    assert actual.isfinite().all()
    assert error(actual[mask.bool()], expected[mask.bool()]) < EXACT
    for row, length in enumerate(lengths):
        assert error(actual[row, -length:], stock(ids[row : row + 1, -length:]).logits[0]) < EXACT


def test_a_fully_masked_row_leaves_the_others_alone(backend):
    ours, stock = pair(tiny(), backend=backend)
    ids, mask = left_padded([0, 6])
    logits = ours(ids, attention_mask=mask).logits
    assert logits.isfinite().all()
    assert error(logits[1], stock(ids[1:]).logits[0]) < EXACT


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


_SWITCH = {"original_max_position_embeddings": 16}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "one_kv_head": ("llama", {"num_key_value_heads": 1}),
    "no_groups": ("llama", {"num_key_value_heads": 6}),
    "wide_heads": ("llama", {"head_dim": 40}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "linear_rope": ("llama", _rope("linear", factor=4.0)),
    "yarn": ("llama", _rope("yarn", factor=128.0, **_SWITCH)),
    "llama3": (
        "llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SWITCH),
    ),
    "dynamic_ntk": ("llama", _rope("dynamic", factor=4.0) | {"max_position_embeddings": 16}),
    "longrope": (
        "llama",
        _rope("longrope", factor=128.0, short_factor=[1.0] * 8, long_factor=[3.0] * 8, **_SWITCH),
    ),
    "no_bias": ("starcoder2", {"use_bias": False}),
    "window": ("starcoder2", {"sliding_window": 6}),
}


@pytest.mark.parametrize(("family", "config"), VARIANTS.values(), ids=VARIANTS)
def test_config_variants(family, config, backend, runs):
    ours, stock = pair(tiny(family, **config), backend=backend)
    ids, sizes = ids_of(2, 30), [13, 1, 1, 1, 1, 1, 11, 1]
    runs.clear()
    assert error(in_steps(ours, ids, sizes), in_steps(stock, ids, sizes)) < EXACT
    assert runs.fused == [backend] * len(sizes)


@each_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models_are_as_close_to_float32_as_stock_is(family, dtype, backend, runs):
    ours, stock = pair(tiny(family).to(dtype), backend=backend)
    ids = ids_of(2, 12)
    runs.clear()
    actual, theirs = (in_steps(each, ids, [10, 1, 1]) for each in (ours, stock))
    assert actual.dtype == dtype and runs.fused == [backend] * 3
    exact = stock.float()(ids).logits
    assert error(actual, exact) < 1.2 * error(theirs, exact)


@each_family
@pytest.mark.parametrize(("name", "limit"), [("fp8", 0.15), ("fp8_e5m2", 0.3), ("int8", 0.04)])
def test_8_bit_caches_are_close_and_the_same_on_every_backend(name, limit, family, backend, runs):
    ours, stock = pair(tiny(family), kv_cache=name, backend=backend)
    ids = ids_of(2, 12)
    runs.clear()
    actual = in_steps(ours, ids, [10, 1, 1])
    # The first keys pause the plan once in each of the two layers.
    assert runs.fused == [backend] * (3 + 2)
    assert type(cache_of(ours(ids))) is CACHES[name]
    assert EXACT < error(actual, stock(ids).logits) < limit
    assert error(actual, stock(ids, **{CACHE: CACHES[name]()}).logits) < 2e-3


@pytest.mark.parametrize("config", [{}, {"sliding_window": 9}], ids=["full", "window"])
def test_long_prompts_run_in_chunks(config, backend, runs, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK_TOKENS", 160)
    ours, stock = pair(tiny("starcoder2", **config), backend=backend)
    ids, mask = left_padded([70, 203])
    runs.clear()
    actual, expected = (in_steps(each, ids, [202, 1], mask) for each in (ours, stock))
    assert len(runs.fused) >= 4 and runs.backends == {backend}
    assert error(actual[mask.bool()], expected[mask.bool()]) < EXACT


def _calls():
    ids = ids_of(2, 6)
    return {
        "embeddings": {"inputs_embeds": torch.randn(2, 6, 96)},
        "transposed_embeddings": {"inputs_embeds": torch.randn(6, 2, 96).transpose(0, 1)},
        "int32_ids": {"input_ids": ids.int()},
        "sliced_ids": {"input_ids": ids_of(2, 12)[:, ::2]},
        "shared_positions": {"input_ids": ids, "position_ids": torch.arange(9, 15)[None]},
        "holes": {"input_ids": ids, "attention_mask": torch.tensor([[1, 0, 1, 1, 0, 1]] * 2)},
        "last_logits": {"input_ids": ids, "logits_to_keep": 2},
        "chosen_logits": {"input_ids": ids, "logits_to_keep": torch.tensor([0, 3])},
        "labels": {"input_ids": ids, "labels": ids},
        "no_cache": {"input_ids": ids, "use_cache": False},
    }


@pytest.mark.parametrize("name", _calls())
def test_arguments_of_a_forward(name, runs):
    ours, stock = pair(tiny())
    call = _calls()[name]
    before = {key: value.clone() for key, value in call.items() if torch.is_tensor(value)}
    runs.clear()
    actual, expected = ours(**call), stock(**call)
    assert runs.fused == ["cpu"]
    assert actual.keys() == expected.keys()
    assert error(actual[0], expected[0]) < EXACT and error(actual.logits, expected.logits) < EXACT
    assert all(torch.equal(call[key], value) for key, value in before.items())


def test_tuple_output():
    ours, stock = pair(tiny())
    actual, expected = (each(ids_of(1, 3), return_dict=False) for each in (ours, stock))
    assert type(actual) is tuple and len(actual) == len(expected)
    assert error(actual[0], expected[0]) < EXACT and type(actual[1]) is DynamicNormalCache


@pytest.mark.parametrize(
    "auto", [transformers.AutoModel, transformers.AutoModelForSequenceClassification]
)
def test_other_heads_share_the_fused_decoder(auto, runs):
    ours, stock = pair(tiny(auto=auto))
    runs.clear()
    assert error(ours(ids_of(2, 5))[0], stock(ids_of(2, 5))[0]) < EXACT
    assert runs.fused == ["cpu"] and explain(ours).fused


def test_gate_and_up_in_different_formats(backend, runs):
    options = {"modules_to_not_convert": ["up_proj", "k_proj"], "backend": backend}
    ours, stock = pair(tiny(), "sym_int4", **options)
    runs.clear()
    assert error(ours(ids_of(1, 9)).logits, stock(ids_of(1, 9)).logits) < ROUNDED
    assert runs.fused == [backend]


@each_family
def test_merged_projections_are_the_rows_of_their_parts(family):
    ours, stock = pair(tiny(family))
    x, theirs = torch.randn(3, 96), stock.model.layers[0].self_attn
    expected = torch.cat([theirs.q_proj(x), theirs.k_proj(x), theirs.v_proj(x)], -1)
    assert torch.equal(ours.model.layers[0].self_attn.qkv_proj(x), expected)
    assert ours.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize("token", [-1, VOCABULARY, 2**40])
@pytest.mark.parametrize("length", [1, 5])
def test_an_id_outside_the_vocabulary_raises_and_spares_the_cache(token, length, backend):
    ours, _ = pair(tiny(), "sym_int4", backend=backend)
    cache = cache_of(ours(ids_of(1, 3)))
    with pytest.raises(IndexError, match=f"{token} is outside"):
        ours(torch.full((1, length), token), **{CACHE: cache})
    assert cache.get_seq_length() == 3
    assert ours(ids_of(1, 1), **{CACHE: cache}).logits.isfinite().all()


def test_prefill_after_decode_gives_the_same_logits(backend):
    ours, _ = pair(tiny(), "sym_int4", backend=backend)
    first = ours(ids_of(1, 20)).logits
    in_steps(ours, ids_of(3, 5), [3, 1, 1])
    assert torch.equal(ours(ids_of(1, 20)).logits, first)
