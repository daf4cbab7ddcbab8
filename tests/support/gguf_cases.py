"""A tiny model for each kind of GGUF file."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Case:
    model_type: str
    options: dict = field(default_factory=dict)
    """For `tiny_model`."""
    published: dict = field(default_factory=dict)
    """What published configs say besides, which the converter reads."""
    as_published: Callable | None = None
    """Changes the tensors, where Transformers saves them otherwise than the converter knows."""
    converter: dict = field(default_factory=dict)
    has_head: bool = False
    has_tower: bool = False
    is_fused: bool = True
    length: int = 40
    """Of the prompt, which is longer than every window."""
    differs: str = ""
    """Why llama.cpp computes something else than Transformers, and so than we do."""


def rope(kind="default", theta=5000.0, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta} | more}


def yarn(**more):
    return rope("yarn", factor=16.0, original_max_position_embeddings=16, **more)


def llama3(high):
    turns = {"low_freq_factor": 1.0, "high_freq_factor": high}
    options = rope("llama3", 5e5, factor=8.0, original_max_position_embeddings=8192, **turns)
    return options | {"max_position_embeddings": 1 << 16}


def kinds(letters):
    names = {"s": "sliding_attention", "f": "full_attention", "l": "linear_attention"}
    return {"layer_types": [names[each] for each in letters], "num_hidden_layers": len(letters)}


def renamed(own, theirs):
    return lambda tensors: {name.replace(own, theirs): each for name, each in tensors.items()}


def with_unused_keys(tensors):
    """Gemma 3n's checkpoints have them for the layers that share another's."""
    parts = [f"model.layers.{{}}.self_attn.{x}.weight" for x in ("k_proj", "v_proj", "k_norm")]
    return tensors | {x.format(i): tensors[x.format(0)] for x in parts for i in range(20, 25)}


def with_stacked_norms(tensors):
    """The converter means to do this, and drops its result."""
    stacked = {name: each for name, each in tensors.items() if ".norms." not in name}
    for path in {name.partition(".norms.")[0] for name in tensors.keys() - stacked}:
        heads = sorted(name for name in tensors if name.startswith(f"{path}.norms."))
        stacked[f"{path}.weight"] = torch.stack([tensors[name] for name in heads])
    return stacked


def as_minimax_has_them(tensors):
    found = {}
    for name, tensor in tensors.items():
        name = name.replace("layers.1.mlp", "layers.1.block_sparse_moe")
        name = name.replace("gate.e_score", "e_score").replace("indexer.", "index_")
        path, _, leaf = name.removesuffix(".weight").rpartition(".")
        if path.endswith(".experts"):
            parts = ["w2"] if leaf == "down_proj" else ["w1", "w3"]
            for index, expert in enumerate(tensor):
                names = [f"{path}.{index}.{part}.weight" for part in parts]
                found |= zip(names, expert.chunk(len(parts)), strict=True)
        elif leaf == "gate_up_proj":
            names = [f"{path}.{part}_proj.weight" for part in ("gate", "up")]
            found |= zip(names, tensor.chunk(2), strict=True)
        else:
            found[name] = tensor
    return found


def with_inputs_first(tensors):
    return {name: each.mT if ".experts." in name else each for name, each in tensors.items()}


# For the cases that are also fixtures.
NARROW = {"intermediate_size": 32}
FEW = {"num_experts": 4}
SIGMOID = {"scoring_func": "sigmoid"}
NORMALIZED = {"norm_topk_prob": True}
MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
AXES = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
QWEN35 = kinds("lf") | rope(**AXES)
# K-quants need rows of 256 weights. A head of 128 is then half of a block.
WIDE = {"hidden_size": 256, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
VL_AXES = {"mrope_section": [3, 3, 2]}
# llama.cpp does not read its epsilon.
QWEN2_VL = rope(**VL_AXES) | {"use_sliding_window": False, "rms_norm_eps": 1e-12}
QWEN3_VL = {"head_dim": 16} | rope(**VL_AXES, mrope_interleaved=True)
QWEN_TOWER = {"hidden_size": 32, "num_heads": 2, "num_position_embeddings": 16}
QWEN_IDS = {
    "image_token_id": 3,
    "video_token_id": 4,
    "vision_start_token_id": 5,
    "vision_end_token_id": 6,
}
DEEPSTACK = {"vision_config": QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 2]}}
LATENT = {"num_hidden_layers": 2, "qk_nope_head_dim": 32, "n_group": 2}
GEMMA = {"query_pre_attn_scalar": 32}
GEMMA3 = GEMMA | NARROW | kinds("sssssf") | {"attn_logit_softcapping": None}
GEMMA4 = kinds("sfsf") | {"head_dim": 16, "final_logit_softcapping": 2.0}
GEMMA4_LARGE = (
    GEMMA4
    | FEW
    | NARROW
    | kinds("sf")
    | {
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    }
)
GEMMA4_SMALL = GEMMA4 | {"enable_moe_block": False, "use_double_wide_mlp": True}
GEMMA4_IDS = {"image_token_id": 13, "video_token_id": 16, "audio_token_id": 17}
MINISTRAL = (
    yarn(**MSCALE, llama_4_scaling_beta=0.3)
    | NARROW
    | {"num_hidden_layers": 2, "sliding_window": None}
)
GRANITE_LAYERS = {"layer_types": ["mamba", "attention"] * 2, "mamba_d_head": 32}
QWEN4 = kinds("lf") | rope(**AXES) | {"ple_layer_ids": [1], "output_gate_type": "sigmoid"}
# With few heads, many of an indexer's scores are 0, and each tool breaks those ties its own way.
QWEN4 |= FEW | {"hc_count": 2, "indexer_n_heads": 16, "indexer_head_dim": 8}
QWEN4 |= {"heads_per_ngram": 1, "split_ngram_parts": 2, "eos_token_id": 2, "indexer_budget": 16}
FOUR_TIMES = {"intermediate_size": 256, "num_key_value_heads": 4}
BAILING = {
    "architectures": ["BailingMoeV3ForCausalLM"],
    "no_kda_lora": True,
    "head_dim": 16,
    "num_experts": 8,
    "moe_shared_expert_intermediate_size": 32,
    "gated_attention_proj_granularity_type": "head_wise",
    "n_group": 2,
    "norm_topk_prob": True,
}
MINIMAX = {
    "layer_types": ["full_attention", "indexed_attention"],
    "num_hidden_layers": 2,
    "mlp_layer_types": ["dense", "sparse"],
    "swiglu_limit": 7.0,
    "shared_intermediate_size": 96,
    "index_n_heads": 2,
    "index_block_size": 4,
    "index_topk_blocks": 3,
} | rope(partial_rotary_factor=0.25)
INDEXER = {
    "num_index_heads": 2,
    "index_dim": 16,
    "topk_blocks": 3,
    "block_size": 4,
    "local_block": 1,
    "attention_freq": [0, 1],
}
MINIMAX_PUBLISHED = {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "n_shared_experts": 1,
    "moe_layer_freq": [0, 1],
    "sparse_attention_config": {f"sparse_{key}": value for key, value in INDEXER.items()},
}
# llama.cpp has these sizes built in.
LLAMA4 = llama3(1.0) | {
    "attention_chunk_size": 8192,
    "floor_scale": 8192,
    "no_rope_layer_interval": 4,
}
LLAMA4 |= {"layer_types": ["chunked_attention"] * 3 + ["full_attention"]}
LLAMA4 |= {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1}

CASES = {
    "qwen35": Case("qwen3_5_text", QWEN35, has_head=True),
    "qwen35-k": Case("qwen3_5_text", QWEN35 | WIDE | NARROW),
    "qwen35moe": Case("qwen3_5_moe_text", QWEN35 | FEW, has_head=True),
    "qwen35moe-joined": Case(
        "qwen3_5_moe_text", QWEN35, converter={"fuse_gate_up_exps": True, "fuse_qkv": True}
    ),
    "qwen3moe": Case("qwen3_moe", NORMALIZED | {"use_sliding_window": False}),
    "qwen3next": Case("qwen3_next", kinds("lf") | FEW),
    "qwen3next-mtp": Case("qwen3_next", kinds("lf"), has_head=True),
    "qwen3next-k": Case("qwen3_next", kinds("lf") | WIDE),
    "qwen4exp": Case("qwen4_exp_text", QWEN4, kinds("lf")),
    "gpt-oss": Case(
        "gpt_oss",
        yarn(truncate=True) | {"swiglu_limit": 7.0, "num_local_experts": 4} | NARROW | kinds("sf"),
    ),
    "gpt-oss-published": Case(
        "gpt_oss",
        yarn(truncate=False) | {"swiglu_limit": 7.0},
        differs="it rounds the ends of YaRN's ramp",
    ),
    "gemma": Case("gemma"),
    "gemma2": Case("gemma2", GEMMA),
    "gemma3": Case("gemma3_text", GEMMA3),
    "gemma3n": Case(
        "gemma3n_text",
        kinds("ssssf" * 5)
        | {"num_kv_shared_layers": 5, "intermediate_size": 512, "laurel_rank": 64}
        | {"hidden_size_per_layer_input": 256, "final_logit_softcapping": 30.0},
        as_published=with_unused_keys,
    ),
    "gemma4": Case("gemma4_text", GEMMA4_SMALL),
    "gemma4-moe": Case("gemma4_text", GEMMA4_LARGE),
    "llama": Case("llama", llama3(4.0) | {"attention_bias": True, "mlp_bias": True}),
    "llama-joined": Case("llama", {"attention_bias": True}, converter={"fuse_qkv": True}),
    "mixtral": Case(
        "mixtral", {"sliding_window": None, "num_hidden_layers": 2, "num_local_experts": 4} | NARROW
    ),
    "mistral3": Case("ministral3", MINISTRAL),
    "llama4": Case("llama4_text", LLAMA4),
    "llama4-long": Case(
        "llama4_text",
        LLAMA4 | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8},
        length=8300,
    ),
    "glm4": Case("glm4"),
    "chatglm": Case("glm", {"head_dim": 16, "rms_norm_eps": 1e-5}),
    "glm4moe": Case("glm4_moe", {"use_qk_norm": True, "attention_bias": True}, has_head=True),
    "glm4moelite": Case(
        "glm4_moe_lite",
        LATENT | NARROW | {"rms_norm_eps": 1e-6, "n_routed_experts": 4},
        {"first_k_dense_replace": 1} | SIGMOID,
        converter={"splitting": "glm4"},
        has_head=True,
    ),
    "deepseek-v3": Case("deepseek_v3", LATENT | yarn(**MSCALE), SIGMOID),
    "deepseek-v2": Case(
        "deepseek_v2", LATENT | {"n_group": 1} | yarn(mscale=0.707, mscale_all_dim=0.707)
    ),
    "youtu": Case("youtu"),
    "minicpm3": Case(
        "minicpm3", {"scale_emb": 12, "dim_model_base": 256, "v_head_dim": 16, "rms_norm_eps": 1e-6}
    ),
    "kimi-linear": Case(
        "kimi_linear",
        kinds("lf") | {"n_group": 1, "rms_norm_eps": 1e-6},
        SIGMOID
        | {"num_shared_experts": 1, "first_k_dense_replace": 1}
        | {
            "linear_attn_config": {
                "full_attn_layers": [2],
                "short_conv_kernel_size": 4,
                "head_dim": 16,
            }
        },
        renamed("layers.0.block_sparse_moe", "layers.0.mlp"),
    ),
    "minimax-m2": Case("minimax_m2", rope(partial_rotary_factor=0.5), SIGMOID | {"rotary_dim": 16}),
    "nemotron_h": Case(
        "nemotron_h",
        {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]},
        {
            "hybrid_override_pattern": "M-*-",
            "num_experts_per_tok": None,
            "n_routed_experts": None,
            "n_group": None,
            "topk_group": None,
        },
    ),
    "nemotron_h_moe": Case(
        "nemotron_h",
        {"layers_block_type": ["linear_attention", "moe", "full_attention"], "moe_latent_size": 32}
        | {"num_hidden_layers": 3},
    ),
    "mamba2": Case("mamba2"),
    "falcon-h1": Case(
        "falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}, {"head_dim": 16}
    ),
    "bamba": Case(
        "bamba",
        {},
        {"attn_rotary_emb": 8, "mamba_d_head": 32},
        differs="it pairs the channels of a whole head, of which only half turn",
    ),
    "granite": Case("granite"),
    "granitemoe": Case("granitemoe"),
    "granitemoeshared": Case("granitemoeshared"),
    "granitehybrid": Case("granitemoehybrid", {}, GRANITE_LAYERS),
    "granitehybrid-dense": Case(
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96},
        GRANITE_LAYERS,
    ),
    "granite_swa": Case("granite_swa"),
    "granitemoe_swa": Case("granitemoe_swa"),
    "lfm2": Case("lfm2"),
    "lfm2moe": Case("lfm2_moe", {"routed_scaling_factor": 1.0}),
    "lfm3": Case("lfm3", {"layer_types": ["conv", "sliding_attention", "full_attention", "conv"]}),
    "bailingmoe2": Case(
        "sarvam_moe",
        {"head_dim": 16},
        SIGMOID
        | {"architectures": ["SarvamMoEForCausalLM"], "num_experts": 8, "num_shared_experts": 1},
    ),
    "bailingmoe3": Case(
        "bailing_hybrid",
        kinds("lf") | {"head_dim": 16, "mlp_layer_types": ["dense", "sparse"]},
        SIGMOID | BAILING,
    ),
    "minimax-m3": Case(
        "minimax_m3_vl_text",
        MINIMAX,
        SIGMOID | MINIMAX_PUBLISHED,
        as_minimax_has_them,
        is_fused=False,
    ),
    "phimoe": Case(
        "phimoe",
        {"sliding_window": None, "attention_bias": True, "lm_head_bias": True},
        {"architectures": ["PhiMoEForCausalLM"], "original_max_position_embeddings": 256},
        differs="it has RMS norms, and a plain softmax in the router",
    ),
    "qwen": Case("qwen", {"seq_length": 256, "intermediate_size": 128}, {"rms_norm_eps": 1e-6}),
    "qwen2": Case("qwen2", {"use_sliding_window": False}),
    "qwen2moe": Case("qwen2_moe", {"use_sliding_window": False}),
    "qwen3": Case("qwen3", yarn() | {"use_sliding_window": False}),
    "afmoe": Case("afmoe", kinds("sssf") | {"mup_enabled": True}, {"route_norm": True}),
    "apertus": Case("apertus", rope()),
    "arcee": Case("arcee"),
    "bloom": Case("bloom"),
    "command-r": Case("cohere"),
    "cohere2": Case("cohere2", kinds("sssf"), {"rotary_pct": 1.0}),
    "cohere2moe": Case("cohere2_moe", kinds("sssf") | {"num_shared_experts": 1}),
    "dots1": Case(
        "dots1", {"num_hidden_layers": 2, "max_window_layers": 2, "num_key_value_heads": 4}, SIGMOID
    ),
    "ernie4_5": Case("ernie4_5"),
    "ernie4_5-moe": Case("ernie4_5_moe", {"intermediate_size": 128}),
    "exaone": Case(
        "exaone", {}, {"architectures": ["ExaoneForCausalLM"], "activation_function": "silu"}
    ),
    "exaone4": Case("exaone4", kinds("ffff") | {"sliding_window": None}),
    "exaone4-32b": Case("exaone4", kinds("sssf" * 16)),
    "exaone-moe": Case(
        "exaone_moe", kinds("sssf") | {"mlp_layer_types": ["dense"] + ["sparse"] * 3}, SIGMOID
    ),
    "falcon": Case("falcon", {}, {"num_kv_heads": 1}),
    "falcon-40b": Case("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "flint": Case(
        "flint", kinds("sssf") | {"mlp_only_layers": [0]}, SIGMOID | {"no_rope_layer_indices": [3]}
    ),
    "gpt2": Case("gpt2", {}, {"n_ctx": 256}),
    "gptneox": Case("gpt_neox", {}, {"rotary_pct": 0.25}),
    "hunyuan-dense": Case("hunyuan_v1_dense"),
    "hunyuan-moe": Case(
        "hunyuan_v1_moe",
        {},
        {"moe_intermediate_size": [96], "moe_topk": [2], "num_shared_expert": [1]},
    ),
    "hy_v3": Case("hy_v3", {"num_hidden_layers": 2}),
    "jais2": Case("jais2", {"num_key_value_heads": 4}),
    "kolibri1": Case("kolibri1", kinds("sssf")),
    "mellum": Case("mellum", has_head=True),
    "nemotron": Case("nemotron"),
    "olmo": Case("olmo", {"clip_qkv": None}),
    "olmo2": Case("olmo2"),
    "olmo3": Case("olmo3", kinds("sssf")),
    "olmoe": Case("olmoe", {"clip_qkv": None, "num_key_value_heads": 4}),
    "phi2": Case("phi", FOUR_TIMES),
    "phi3": Case("phi3", {"sliding_window": None}),
    "seed_oss": Case("seed_oss"),
    "smollm3": Case("smollm3", {"no_rope_layer_interval": 4, "use_sliding_window": False}),
    "stablelm": Case("stablelm", {"use_qkv_bias": True}),
    "stablelm-12b": Case(
        "stablelm",
        {"qk_layernorm": True, "use_parallel_residual": True},
        as_published=with_stacked_norms,
    ),
    "starcoder": Case("gpt_bigcode"),
    "starcoder2": Case("starcoder2", {"sliding_window": None}),
}
_TOWERS = {
    "qwen35": ("qwen3_5", QWEN35, QWEN_IDS | {"vision_config": QWEN_TOWER}),
    "qwen35moe": ("qwen3_5_moe", QWEN35, QWEN_IDS | {"vision_config": QWEN_TOWER}),
    "qwen3vl": ("qwen3_vl", QWEN3_VL, QWEN_IDS | DEEPSTACK),
    "qwen3vlmoe": ("qwen3_vl_moe", QWEN3_VL, QWEN_IDS | DEEPSTACK),
    "qwen2vl": (
        "qwen2_vl",
        QWEN2_VL,
        QWEN_IDS | {"vision_config": {"depth": 3}},
    ),
    "qwen25vl": (
        "qwen2_5_vl",
        QWEN2_VL,
        QWEN_IDS
        | {"vision_config": {"depth": 3, "fullatt_block_indexes": [1], "window_size": 112}},
    ),
    "gemma3": (
        "gemma3",
        GEMMA3,
        {
            "image_token_index": 10,
            "mm_tokens_per_image": 4,
            "vision_config": {"vision_use_head": False},
        },
    ),
    "gemma4": (
        "gemma4",
        GEMMA4_SMALL,
        GEMMA4_IDS | {"vision_config": {"use_clipped_linears": True}},
    ),
    "gemma4-moe": (
        "gemma4",
        GEMMA4_LARGE | {"use_bidirectional_attention": "vision"},
        GEMMA4_IDS | {"vision_config": {"standardize": True}},
    ),
    "mistral3": (
        "mistral3",
        MINISTRAL | {"model_type": "ministral3"},
        {
            "image_token_index": 7,
            "vision_config": {
                "hidden_act": "silu",
                "image_size": 32,
                "num_hidden_layers": 3,
                "hidden_size": 32,
                "num_attention_heads": 2,
                "intermediate_size": 64,
            },
        },
    ),
    "mistral4": (
        "mistral3",
        LATENT
        | yarn(**MSCALE, llama_4_scaling_beta=0.0)
        | {"model_type": "mistral4", "n_group": 1},
        {
            "image_token_index": 7,
            "vision_config": {
                "hidden_act": "silu",
                "image_size": 32,
                "num_hidden_layers": 3,
                "hidden_size": 32,
                "num_attention_heads": 2,
                "intermediate_size": 64,
            },
        },
    ),
}
_AS_PUBLISHED = {
    "gemma3": renamed("vision_tower.", "vision_tower.vision_model."),
    "qwen3vlmoe": with_inputs_first,
}
CASES |= {
    f"{name}-vision": Case(
        model_type, {"text_config": text} | options, {}, _AS_PUBLISHED.get(name), has_tower=True
    )
    for name, (model_type, text, options) in _TOWERS.items()
}
