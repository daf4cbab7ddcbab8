"""Experts, the mixers other than plain attention, and stages that differ in their state."""

from functools import cache

import numpy as np
import pytest
import torch

from census_models import tiny_model
from support import EXACT, ROUNDED, error, rank_jobs
from support.local_ranks import LocalRanks
from support.rank_jobs import load, observe
from xpu_llm import optimize_model

SLIDING, FULL = "sliding_attention", "full_attention"
MODELS = {
    # Each has fewer KV heads, key heads or groups than four ranks.
    "qwen3_next": {"num_hidden_layers": 2, "moe_intermediate_size": 96},
    "qwen3_5_text": {"num_hidden_layers": 2},
    "kimi_linear": {"num_hidden_layers": 2},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", FULL]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", FULL]},
    "falcon_h1": {"num_hidden_layers": 2, "mamba_rms_norm": True, "mamba_n_groups": 2},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "mlp", FULL],
        "moe_latent_size": 32,
        "mlp_bias": True,
    },
    "bamba": {"attn_layer_indices": [3]},
    "gpt_oss": {"num_hidden_layers": 2},
    "olmoe": {"num_hidden_layers": 1},
    "cohere": {"num_hidden_layers": 1, "use_qk_norm": True},
    "llama4_text": {"num_hidden_layers": 2},
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": [FULL, SLIDING, SLIDING, FULL, SLIDING, FULL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
}


def model_of(name):
    return tiny_model(name, **MODELS[name])


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(2) as two, LocalRanks(4) as four:
        yield {2: two, 4: four}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def saved(name):
        model_of(name).save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder

    return saved


def assert_like_one_process(ranks, folder, tp, pp, tolerance=EXACT, **options):
    whole = observe(folder, **options)
    shares = ranks[tp * pp].run(observe, folder, tp, pp, **options)
    for share in shares:
        assert share.error_against(whole) < tolerance
        assert share.tokens == (whole if tolerance == EXACT else shares[0]).tokens
        assert share.fused_layers or options.get("backend") == "torch"


@pytest.mark.parametrize(
    ("name", "tp", "pp"),
    [
        *((name, 4, 1) for name in ("qwen3_next", "falcon_h1", "olmoe")),
        *((name, 2, 2) for name in ("qwen3_5_text", "kimi_linear", "lfm2_moe", "nemotron_h")),
        *((name, 2, 2) for name in ("falcon_h1", "llama4_text", "gemma4_text")),
        *((name, 2, 1) for name in ("granitemoehybrid", "gpt_oss", "cohere")),
        ("bamba", 1, 2),
    ],
)
def test_float_weights(name, tp, pp, ranks, folder_of):
    assert_like_one_process(ranks, folder_of(name), tp, pp)


@pytest.mark.parametrize(
    ("name", "tp", "low_bit"),
    [("qwen3_next", 2, "sym_int4"), ("gpt_oss", 2, "q4_k"), ("kimi_linear", 2, "asym_int4")],
)
def test_low_bit_checkpoints_keep_their_values(name, tp, low_bit, ranks, tmp_path):
    optimize_model(model_of(name), low_bit).save_low_bit(tmp_path)
    # This backend does not round activations.
    assert_like_one_process(ranks, tmp_path, tp, 1, backend="torch")


@pytest.mark.parametrize(
    ("name", "tp", "pp", "options"),
    [
        ("llama4_text", 2, 1, {"load_in_low_bit": "q4_k"}),
        # Rounded activations would tip these two's choices of experts.
        ("kimi_linear", 2, 1, {"backend": "torch"}),
        ("gemma4_text", 1, 2, {"load_in_low_bit": "sym_int8", "backend": "torch"}),
        ("nemotron_h", 1, 4, {"kv_cache": "int8"}),
    ],
    ids=str,
)
def test_quantizing_while_loading(name, tp, pp, options, ranks, folder_of):
    assert_like_one_process(ranks, folder_of(name), tp, pp, ROUNDED, load_in_4bit=True, **options)


def test_each_expert_is_rounded_as_the_whole_is(ranks, folder_of):
    folder, prefix = folder_of("qwen3_next"), "model.layers.0.mlp.experts"
    for name, dim, parts in (f"{prefix}.gate_up_proj", 1, 2), (f"{prefix}.down_proj", 2, 1):
        whole = rank_jobs.weight_of(folder, name, load_in_low_bit="sym_int4")
        shares = ranks[2].run(rank_jobs.weight_of, folder, name, 2, load_in_low_bit="sym_int4")
        pieces = [np.split(share, parts, dim) for share in shares]
        joined = np.concatenate([each for part in zip(*pieces, strict=True) for each in part], dim)
        # Sums in another order can tip the last bit of a 16-bit scale.
        assert np.isclose(joined, whole, rtol=2**-9, atol=0).mean() > 0.999


@pytest.mark.parametrize(
    ("name", "pp", "copied"),
    [
        ("kimi_linear", 1, ("_a_proj", "mlp.gate.")),
        ("nemotron_h", 1, ("latent_proj", "mixer.gate.")),
        ("lfm2_moe", 1, ("feed_forward.gate.",)),
        ("gemma4_text", 2, ()),
    ],
)
def test_a_rank_holds_only_its_share(name, pp, copied, ranks, folder_of):
    whole = rank_jobs.layer_sizes(folder_of(name))
    first, second = ranks[2].run(rank_jobs.layer_sizes, folder_of(name), 2 // pp, pp)
    for each, size in whole.items():
        copies = 2 if any(word in each for word in copied) else 1
        assert first.get(each, 0) + second.get(each, 0) == copies * size, each


@pytest.mark.parametrize(
    ("name", "eager"), [("qwen3_next", 4), ("nemotron_h", 4), ("falcon_h1", 6)]
)
def test_a_block_takes_one_all_reduce(name, eager, ranks, folder_of):
    assert ranks[2].run(rank_jobs.all_reduces, folder_of(name), 2) == [[4, eager]] * 2


@pytest.mark.parametrize(
    ("name", "pp"), [("nemotron_h", 2), ("nemotron_h", 4), ("qwen3_5_text", 2)]
)
def test_stages_without_attention_or_state(name, pp, ranks, folder_of):
    whole = rank_jobs.hybrid_uses(folder_of(name))
    for share in ranks[pp].run(rank_jobs.hybrid_uses, folder_of(name), 1, pp):
        for use, value in whole.items():
            assert error(*map(torch.as_tensor, (share[use], value))) < EXACT, use


def test_a_stage_takes_its_own_of_the_per_layer_inputs(ranks, folder_of):
    folder, random = folder_of("gemma4_text"), np.random.default_rng(0)
    given = [random.standard_normal(shape, np.float32) for shape in [(1, 3, 64), (1, 3, 6, 32)]]
    whole = rank_jobs.with_layer_inputs(folder, *given)
    for share in ranks[2].run(rank_jobs.with_layer_inputs, folder, *given, 2):
        assert error(*map(torch.from_numpy, (share, whole))) < EXACT
    for outcome in ranks[2].outcomes(rank_jobs.with_layer_inputs, folder, given[0], None, 2):
        assert "Pass input_ids, or per_layer_inputs" in str(outcome)


@pytest.mark.parametrize(
    ("name", "changes", "sizes", "message"),
    [
        ("gemma4_text", MODELS["gemma4_text"], (1, 4), "share keys and values.*work: 1 to 3"),
        ("mixtral", {"intermediate_size": 16}, (4, 1), "16 channels of an expert.*work: 1, 2\\."),
        ("mamba2", {}, (3, 1), "the 4 Mamba heads.*work: 1, 2, 4"),
        ("stablelm", {"qk_layernorm": True}, (2, 1), "a norm module of its own. Use pp_size"),
    ],
)
def test_refusals_come_before_loading(name, changes, sizes, message, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(sizes[0] * sizes[1]))
    tiny_model(name, **changes).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, *sizes)
