"""Models that no family describes keep their own forwards, on our linears, attention and cache."""

import pytest
import torch
import transformers
from torch import nn

from census import tiny_model
from support import (
    CACHE,
    EXACT,
    ROUNDED,
    VOCABULARY,
    cache_of,
    error,
    greedy,
    ids_of,
    left_padded,
    pair,
    randomized,
    tiny,
)
from xpu_llm import SlowPathWarning, explain, optimize_model
from xpu_llm.families import registry
from xpu_llm.kv import DynamicFp8Cache, states
from xpu_llm.quant import PackedWeight


@pytest.fixture(autouse=True)
def _no_families(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", {})
    monkeypatch.setattr("xpu_llm.patches.recognize", lambda *_: "it is not recognized")


DECODERS = {
    "mistral": {"sliding_window": 5},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "bloom": {},
    "gemma2": {"head_dim": 16, "sliding_window": 5},
}


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
def test_decoders_match_stock(family, low_bit, runs):
    ours, stock = pair(tiny(family, **DECODERS[family]), low_bit)
    ids, mask = left_padded([4, 9])
    first = ours(ids[:, :8], attention_mask=mask[:, :8])
    last = ours(ids[:, 8:], attention_mask=mask, **{CACHE: cache_of(first)})
    actual = torch.cat([first.logits, last.logits], 1)[mask.bool()]
    expected = stock(ids, attention_mask=mask).logits[mask.bool()]
    assert error(actual, expected) < (ROUNDED if low_bit else EXACT)
    assert not runs.fused and not explain(ours).fused
    if low_bit:
        assert runs.backends == {"cpu"}
        assert explain(ours).weight_bytes < 0.7 * explain(stock).weight_bytes
    else:
        assert torch.equal(*(greedy(each, ids, attention_mask=mask) for each in (ours, stock)))


def test_attention_reads_fp8_codes_directly(backend, runs, monkeypatch):
    ours, stock = pair(tiny("mistral"), kv_cache="fp8", backend=backend)
    expected = greedy(stock, ids_of(1, 6), 3, **{CACHE: DynamicFp8Cache()})
    monkeypatch.setattr(states.CachedStates, "dequantize", lambda self: pytest.fail("dequantized"))
    assert torch.equal(greedy(ours, ids_of(1, 6), 3), expected)
    assert [run.backend for run in runs] == [backend] * 6


@pytest.mark.parametrize("training", [False, True])
def test_a_soft_cap_on_scores_is_applied(training, runs):
    model = tiny("gemma2", head_dim=16, attn_logit_softcapping=0.5, attention_dropout=1e-9)
    ours, stock = pair(model.train(training))
    ours.config._attn_implementation = "xpu_llm_cpu"
    assert error(ours(ids_of(2, 9)).logits, stock(ids_of(2, 9)).logits) < EXACT
    assert len(runs) == (0 if training else 2)


@pytest.mark.parametrize("family", ["gemma4_text", "minimax_m3_vl_text", "deepseek_v32"])
def test_code_that_asks_whether_its_attention_is_sdpa(family):
    ours, stock = pair(tiny_model(family))
    ids = ids_of(1, 40) % 70 + 8
    actual, expected = (each(ids, logits_to_keep=4).logits for each in (ours, stock))
    assert error(actual, expected) < EXACT


def _t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4
    )
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config).eval(), {"input_ids": ids_of(2, 6)}


def _whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 96}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **dict.fromkeys(
            ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0
        ),
        vocab_size=VOCABULARY,
        d_model=64,
        num_mel_bins=8,
        max_source_positions=10,
    )
    model = randomized(transformers.WhisperForConditionalGeneration(config))
    return model, {"input_features": torch.randn(2, 8, 20)}


@pytest.mark.parametrize("make", [_t5, _whisper])
def test_encoder_decoders_that_read_weight_themselves(make, tmp_path, runs):
    model, inputs = make()
    ours, stock = pair(model, "sym_int4")
    call = inputs | {"decoder_input_ids": ids_of(2, 4)}
    logits = ours(**call).logits
    assert error(logits, stock(**call).logits) < ROUNDED and runs.backends == {"cpu"}
    ours.save_low_bit(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(**call).logits, logits)
    tokens = (each.generate(**inputs, max_new_tokens=5, num_beams=2) for each in pair(model))
    assert torch.equal(*tokens)


def test_multihead_attention():
    ours, stock = pair(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval(), "sym_int4")
    x = torch.randn(2, 5, 64)
    assert isinstance(ours.self_attn.out_proj.weight, PackedWeight)
    assert error(ours(x), stock(x)) < 0.02


def test_without_optimize_llm_only_the_linears_change(runs):
    model = optimize_model(tiny(), optimize_llm=False)
    assert type(cache_of(model(ids_of(1, 4)))) is transformers.DynamicCache
    assert not hasattr(model.model.layers[0].self_attn, "qkv_proj")
    assert runs.backends == {"cpu"} and not runs.fused
    assert explain(model).kv_cache is None


def test_a_cache_that_is_not_all_that_was_asked_for_says_so():
    model = optimize_model(tiny_model("deepseek_v32"), None, kv_cache="fp8")
    count = model.config.num_hidden_layers
    with pytest.warns(SlowPathWarning, match=f"fp8 cache holds floats in {count} layers"):
        greedy(model, ids_of(1, 4) % 70, 2)
    model = optimize_model(tiny("bloom"), kv_cache="int8")
    assert any("reads the 8-bit cache as floats" in note for note in explain(model).notes)
