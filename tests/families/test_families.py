"""The fused families against stock Transformers, on every backend."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from census import tiny_model
from support import CACHE, EXACT, ROUNDED, error, greedy, in_steps, needs_sycl, pair
from support.native_models import LONGROPE, tiny_phi3small, tiny_qwen
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, explain, optimize_model
from xpu_llm.kv import CACHES
from xpu_llm.quant import CHOICES
from xpu_llm.runtime import runner

NAMED = [
    *("starcoder2", "mistral", "qwen2", "qwen3", "smollm3", "granite", "phi3", "gemma", "gemma2"),
    *("gemma3_text", "glm4", "olmo2", "olmo3", "cohere", "stablelm", "phi", "gpt_neox", "falcon"),
    *("gpt2", "gpt_bigcode", "bloom", "mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "opt"),
    *("qwen", "phi3small", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    *("apertus", "granite_swa", "afmoe", "hunyuan_v1_moe", "kolibri1", "lfm3", "olmo_hybrid"),
    *("nemotron_h", "granitemoehybrid", "falcon_h1", "deepseek_v2", "glm4_moe_lite"),
    *("kimi_linear", "bailing_hybrid", "gemma4_text", "llama4_text"),
]
COMPLETE = ["starcoder2", "opt", "qwen", "phi3small"]
native = pytest.mark.parametrize("backend", ["cpu", pytest.param("sycl", marks=needs_sycl)])

IDS = torch.randint(8, 80, (2, 27), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(27) >= torch.tensor([[5], [0]])).long()
STEPS = [21, 1, 1, 4]


def model_of(family, **config):
    if family in ("qwen", "phi3small"):
        return (tiny_qwen if family == "qwen" else tiny_phi3small)(**config)
    if family == "mistral4":
        config["auto"] = SimpleNamespace(from_config=transformers.Mistral4ForCausalLM._from_config)
    # SDPA would leave out a soft cap.
    return tiny_model(family, attn_implementation="eager", **config)


def calls_per_forward(model):
    """Each block that is left to the model's own module ends a native call."""
    return 1 + (model.config.num_hidden_layers if model.config.model_type == "apertus" else 0)


def token_errors(ours, stock, runs, backend, stock_cache=None):
    expected = in_steps(stock, IDS, STEPS, MASK, stock_cache)[MASK.bool()]
    runs.clear()
    actual = in_steps(ours, IDS, STEPS, MASK)[MASK.bool()]
    assert explain(ours).fused and runs.backends == {backend} and len(runs.fused) >= len(STEPS)
    assert torch.equal(actual.isinf(), expected.isinf())
    actual, expected = actual.nan_to_num(neginf=0), expected.nan_to_num(neginf=0)
    return (actual - expected).abs().amax(1) / expected.abs().max()


@pytest.mark.parametrize("family", NAMED)
def test_floats_match_stock(family, backend, runs):
    assert token_errors(*pair(model_of(family), backend=backend), runs, backend).max() < EXACT


@pytest.mark.parametrize("family", NAMED)
def test_4_bits_match_their_dequantized_weights(family, backend, runs):
    model = model_of(family)
    if backend != "torch" and family in ("qwen3_next", "qwen3_5_moe_text", "kimi_linear"):
        # Recurrent state would carry one tipped choice to every later token, so take all experts.
        groups = {"n_group": 1, "topk_group": 1} if family == "kimi_linear" else {}
        model = model_of(family, num_experts_per_tok=model.config.num_experts, **groups)
    errors = token_errors(*pair(model, "sym_int4", backend=backend), runs, backend)
    # Rounded activations can tip a token's choice of experts.
    assert errors.max() < EXACT if backend == "torch" else errors.median() < ROUNDED


@pytest.mark.parametrize("family", NAMED)
def test_16_bit_models_pass_the_self_check_and_generate(family, runs):
    model = optimize_model(model_of(family).bfloat16())
    runs.clear()
    assert greedy(model, IDS, 3, eos_token_id=None, pad_token_id=0).shape == (2, 30)
    # Of a prompt, Gemma 4's layers that share keys get only the last token, in a call of their own.
    assert runs.fused == ["cpu"] * (3 * calls_per_forward(model) + (family == "gemma4_text"))


@native
@pytest.mark.parametrize("format", CHOICES)
@pytest.mark.parametrize("family", COMPLETE)
def test_every_format(family, format, backend, runs):
    ours, stock = pair(model_of(family, num_hidden_layers=2), format, backend=backend)
    assert token_errors(ours, stock, runs, backend).max() < ROUNDED


@native
@pytest.mark.parametrize(("cache", "limit"), [("fp8", 0.05), ("fp8_e5m2", 0.1), ("int8", 0.02)])
@pytest.mark.parametrize("family", [*COMPLETE, "gemma2", "gpt_oss", "bloom"])
def test_every_cache(family, cache, limit, backend, runs):
    ours, stock = pair(model_of(family, num_hidden_layers=2), kv_cache=cache, backend=backend)
    assert type(ours(IDS)[CACHE]) is CACHES[cache]
    assert token_errors(ours, stock, runs, backend).median() > 0
    # Stock's own code on the same cache, so that the format's error is no part of the measure.
    same_codes = CACHES[cache](config=stock.config)
    assert token_errors(ours, stock, runs, backend, same_codes).median() < limit / 10


_GROWING = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 8}
_MULTIPLIERS = {"ssm_multipliers": [0.5, 2.0, 0.7, 1.5, 0.3], "mlp_multipliers": [0.4, 1.7]}
_MULTIPLIERS |= {
    f"{name}_multiplier": 0.6 for name in ("ssm_in", "ssm_out", "attention_in", "attention_out")
}
VARIANTS = [
    ("starcoder2", {"use_bias": False, "sliding_window": None}),
    ("starcoder2", {"layer_types": ["full_attention"] * 4}),
    ("mixtral", {"layer_types": ["full_attention"] * 4, "sliding_window": 5}),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    ("opt", {"_remove_final_layer_norm": True, "tie_word_embeddings": False}),
    ("qwen", {"rotary_pct": 0.5, "no_bias": False}),
    ("qwen", {"use_dynamic_ntk": False, "use_logn_attn": False}),
    ("phi3small", {"dummy_token_indices": [3, 4, 200], "rope_scaling": LONGROPE}),
    ("phi3small", {"blocksparse_homo_head_pattern": True, "gegelu_limit": None}),
    ("cohere", {"use_qk_norm": True}),
    ("stablelm", {"qk_layernorm": True, "use_parallel_residual": True, "use_qkv_bias": True}),
    ("phi", {"qk_layernorm": True}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 4}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt_bigcode", {"multi_query": False}),
    ("bloom", {"hidden_size": 96, "n_head": 6}),
    ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    ("apertus", {"attention_bias": True, "tie_word_embeddings": True}),
    ("apertus", {"hidden_act": "gelu"}),
    ("granite_swa", {"layer_rope_theta": [0, 1e4, 50.0, 1e4]}),
    ("granite_swa", {"layer_rope_theta": [0] * 4}),
    ("granite_swa", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ("deepseek_v2", {"topk_method": "group_limited_greedy", "q_lora_rank": None}),
    ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "qk_nope_head_dim": 24}),
    (
        "mistral4",
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, **_GROWING}},
    ),
    ("nemotron_h", {"moe_latent_size": 24, "use_conv_bias": False}),
    ("falcon_h1", {"mamba_rms_norm": True, "mamba_n_groups": 2, **_MULTIPLIERS}),
    ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
    ("granitemoehybrid", {"position_embedding_type": "rope", "num_local_experts": 0}),
    ("lfm3", {"use_attention_gate": True, "use_sandwich_norm": True}),
    ("bailing_hybrid", {"kda_safe_gate": False}),
    ("cohere2_moe", {"num_shared_experts": 1, "shared_expert_combination_strategy": "average"}),
    ("cohere2_moe", {"expert_selection_fn": "sigmoid"}),
    ("afmoe", {"mup_enabled": True}),
    ("gemma4_text", {"attention_k_eq_v": True, "use_double_wide_mlp": True}),
    ("gemma4_text", {"hidden_size_per_layer_input": 0, "enable_moe_block": False}),
    ("llama4_text", {"num_experts_per_tok": 1, "interleave_moe_layer_step": 2}),
    ("ministral3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **_GROWING}}),
]


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=lambda value: str(value)[:40])
def test_variants(family, config, backend, runs):
    ours, stock = pair(model_of(family, **config), backend=backend)
    assert token_errors(ours, stock, runs, backend).max() < EXACT


def test_falcon_with_groups_of_heads_is_fused_if_stock_caches_each_group_once(backend, runs):
    model = model_of("falcon", new_decoder_architecture=True, num_kv_heads=2)
    if model(IDS)[CACHE].layers[0].keys.shape[1] == 2:
        assert token_errors(*pair(model, backend=backend), runs, backend).max() < EXACT
        return
    with pytest.warns(SlowPathWarning, match="KV heads in the cache: upgrade"):
        ours, stock = pair(model, backend=backend)
    assert error(in_steps(ours, IDS, STEPS), stock(IDS).logits) < EXACT and not runs.fused


_SHORT = {"original_max_position_embeddings": 22}
ROPES = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "yarn": {"factor": 4.0, **_SHORT},
    "longrope": {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "factor": 2.0, **_SHORT},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORT},
    "proportional": {"partial_rotary_factor": 0.5},
}


@pytest.mark.parametrize("kind", transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS)
@pytest.mark.parametrize("family", ["llama", "cohere", "gemma3_text", "gpt_oss"])
def test_every_rope_type(family, kind, runs):
    rope = {"rope_type": kind, "rope_theta": 1e3} | ROPES[kind]
    if family == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": 50.0}
        rope = {"full_attention": rope, "sliding_attention": local}
    longest = 22 if kind == "dynamic" else 88
    model = model_of(family, rope_parameters=rope, max_position_embeddings=longest, head_dim=16)
    assert token_errors(*pair(model), runs, "cpu").max() < EXACT


@pytest.mark.parametrize(
    "family", ["opt", "qwen", "phi3small", "bloom", "gpt2", "qwen3_moe", "llama4_text"]
)
def test_a_mask_with_holes_and_no_positions_in_chunks(family, backend, runs, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK_TOKENS", 16)
    ours, stock = pair(model_of(family), backend=backend)
    shown = MASK.bool() & (torch.arange(27) % 7 != 6)
    runs.clear()
    actual, expected = (each(IDS, attention_mask=shown.long()).logits for each in (ours, stock))
    assert runs.fused == [backend] * 2
    assert error(actual[shown], expected[shown]) < EXACT


@pytest.mark.parametrize("family", NAMED)
def test_outputs_have_stock_classes_and_embeddings_can_be_given(family, runs):
    ours, stock = pair(model_of(family))
    embeds = stock.get_input_embeddings()(IDS)
    kept = embeds.clone()
    for a, b in ((ours, stock), (ours.base_model, stock.base_model)):
        runs.clear()
        actual, expected = (each(inputs_embeds=embeds, use_cache=True) for each in (a, b))
        assert runs.fused == ["cpu"] * calls_per_forward(ours) and type(actual) is type(expected)
        assert error(actual[0], expected[0]) < EXACT
    assert torch.equal(embeds, kept)


@pytest.mark.parametrize("family", ["opt", "gpt2", "qwen", "phi3small", "gemma3_text", "mixtral"])
def test_generation_matches_stock_and_the_model_copies(family, runs):
    ours, stock = pair(model_of(family))
    ours = copy.deepcopy(ours)
    for options in ({}, {"num_beams": 3}):
        options |= {"attention_mask": MASK, "eos_token_id": None, "pad_token_id": 0}
        runs.clear()
        assert torch.equal(greedy(ours, IDS, 6, **options), greedy(stock, IDS, 6, **options))
        assert len(runs.fused) >= 6


def test_opt_matches_at_right_padding_too(runs):
    ours, stock = pair(model_of("opt"))
    runs.clear()
    actual, expected = (each(IDS, attention_mask=MASK.flip(1)).logits for each in (ours, stock))
    assert error(actual, expected) < EXACT and runs.fused == ["cpu"]


@pytest.mark.parametrize("family", ["llama", "opt", "gpt2", "nemotron_h", "gemma4_text"])
def test_hidden_states_come_from_the_fused_tier(family, backend, runs, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK_TOKENS", 32)
    ours, stock = pair(model_of(family), backend=backend)
    runs.clear()
    options = {"output_hidden_states": True, "return_dict_in_generate": True, "eos_token_id": None}
    actual, expected = (greedy(each, IDS, 3, **options).hidden_states for each in (ours, stock))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert set(runs.fused) == {backend} and all(run.is_fused or run.samples for run in runs)


def test_a_second_head_keeps_its_output(runs):
    ours, stock = pair(transformers.GPT2DoubleHeadsModel(model_of("gpt2").config).eval())
    runs.clear()
    assert error(ours(IDS).mc_logits, stock(IDS).mc_logits) < EXACT and runs.fused == ["cpu"]


def test_an_edit_to_a_list_in_the_config_takes_effect(runs):
    ours, stock = pair(model_of("gemma2"))
    for model in (ours, stock):
        model.config.layer_types[0] = "full_attention"
    assert token_errors(ours, stock, runs, "cpu").max() < EXACT


def test_a_position_past_the_learned_table_raises_and_spares_the_cache():
    model = optimize_model(model_of("gpt2", n_positions=30))
    cache = model(IDS)[CACHE]
    # torch 2.8 has another class for it.
    with pytest.raises(RuntimeError if torch.__version__ < "2.9" else IndexError):
        model(IDS[:, :4], **{CACHE: cache})
    assert cache.get_seq_length() == 27


@pytest.mark.parametrize("prefix", ["model.decoder.", "decoder."])
def test_opt_checkpoints_with_either_prefix(prefix, tmp_path, runs):
    model = model_of("opt", word_embed_proj_dim=32, do_layer_norm_before=False)
    model.config.save_pretrained(tmp_path)
    tensors = {prefix + name: each for name, each in model.model.decoder.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)
    expected = optimize_model(model)(IDS).logits
    runs.clear()
    assert torch.equal(loaded(IDS).logits, expected) and runs.fused == ["cpu"]
