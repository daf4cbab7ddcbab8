"""DeepSeek V2 and V3, and the other families with multi-head latent attention (MLA)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..backends.ops import LatentHeads, Routing
from .gguf import SIGMOID, SOFTMAX, Architecture, Keys, Names, Options, Place, log_decay, mlp_kinds
from .llama import LlamaLayer, mistral_query_scales, query_scaling
from .mixtures import deepseek_experts, either_mlp, shared_count, sigmoid_experts
from .reading import experts_of, first_of, norm_of, required_norm, rope_of
from .recurrent import kda_of
from .spec import ExpertsSpec, Family, LatentAttentionSpec, LayerSpec, Mixer, NotFusable, Rope


def latent_attention_of(
    module: Any, rope: Rope | None, separates_pairs: bool = False
) -> LatentAttentionSpec:
    return LatentAttentionSpec(
        first_of(module, "q_proj", "q_b_proj"),
        module.kv_a_proj_with_mqa,
        required_norm(module.kv_a_layernorm),
        module.kv_b_proj,
        module.o_proj,
        LatentHeads(module.num_heads, module.kv_lora_rank, module.qk_rope_head_dim),
        module.scaling,
        rope,
        separates_pairs,
        first_of(module, "q_a_proj"),
        norm_of(first_of(module, "q_a_layernorm")),
        first_of(module, "g_proj"),
    )


def _mixer(
    layer: Any, decoder: Any, index: int, interleaved: bool | None = None, separates: bool = True
) -> Mixer:
    """By default, the config says whether the rope is `interleaved`."""
    module = layer.self_attn
    if hasattr(module, "forget_gate"):
        return kda_of(module)
    if interleaved is None:
        interleaved = bool(getattr(decoder.config, "rope_interleave", False))
    return latent_attention_of(module, rope_of(decoder, index, interleaved=interleaved), separates)


def softmax_group_experts(block: Any) -> ExpertsSpec:
    """DeepSeek V2 has a `topk_method`, and ranks a group by its best expert."""
    router, method = block.gate, first_of(block.gate, "topk_method")
    groups: tuple[int, int] = (
        (1, 1) if method == "greedy" else (router.num_group, router.topk_group)
    )
    rule = bool(getattr(router, "norm_topk_prob", False)), router.routed_scaling_factor, None
    return experts_of(block, Routing(router.top_k, "softmax", *rule, *groups, method is not None))


def _unlimited(block: Any) -> ExpertsSpec:
    if first_of(block.experts, "limit") or first_of(block.shared_experts, "limit"):
        raise NotFusable("the kernels have no limit after an activation")
    return sigmoid_experts(block)


def _layer(read: Callable[[Any], ExpertsSpec] = sigmoid_experts, **options: bool) -> LlamaLayer:
    return LlamaLayer(read_mlp=either_mlp(read), read_mixer=partial(_mixer, **options))


def _axk1_layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    norm = norm_of(first_of(layer.mlp, "post_mlp_layernorm"))
    return replace(_layer()(layer, decoder, index), mlp_output_norm=norm)


FAMILIES = {
    **dict.fromkeys(
        ["deepseek_v3", "glm4_moe_lite", "kimi_linear", "sarvam_mla", "youtu"], Family(_layer())
    ),
    "axk1": Family(_axk1_layer),
    "bailing_hybrid": Family(_layer(_unlimited, interleaved=True)),
    "deepseek_v2": Family(_layer(softmax_group_experts, interleaved=True, separates=False)),
    "minicpm3": Family(
        _layer(), finish_logits=lambda model, logits: logits.div_(model.config.logits_scaling)
    ),
    "mistral4": Family(_layer(softmax_group_experts), query_scales=mistral_query_scales),
}


def _latent_options(keys: Keys) -> Options:
    rotated = keys.size("rope.dimension_count")
    # Where `kv_b` is in two tensors, the plain lengths are the latent's.
    key_dim = keys.size("attention.key_length_mla", keys.head_dim)
    value_dim = keys.size("attention.value_length", keys.width // keys.heads)
    if rotated % 2 or rotated >= key_dim:
        keys.doubt(f"it rotates {rotated} of a head's {key_dim} channels")
    return {
        "hidden_size": keys.width,
        "intermediate_size": keys.in_all_layers("feed_forward_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.heads,
        "num_key_value_heads": keys.heads,
        "max_position_embeddings": keys.context,
        "rms_norm_eps": keys.epsilon,
        "q_lora_rank": keys.count("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_dim - rotated,
        "v_head_dim": keys.size("attention.value_length_mla", value_dim),
    }


def _gguf_deepseek(keys: Keys) -> Options:
    options = _latent_options(keys)
    options["rope_parameters"] = rope = keys.rope(options["qk_rope_head_dim"])
    multiplier = keys.real("rope.scaling.yarn_log_multiplier", 100, 0.0)
    if rope["rope_type"] == "yarn" and multiplier:
        # It scales all of a head's channels, and then the rope scales none.
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
        rope["attention_factor"] = keys.real("rope.scaling.attn_factor", 100, 1.0)
    if not keys.count("expert_count"):
        return options | {"model_type": "deepseek_v3", "first_k_dense_replace": keys.layers}
    is_glm = keys.header.values.get("tokenizer.ggml.pre") == "glm4"
    # The first files of GLM-4.7-Flash do not name their gating.
    gating = keys.count("expert_gating_func", 0, SIGMOID) or (SIGMOID if is_glm else SOFTMAX)
    options |= deepseek_experts(keys, gating)
    if gating == SOFTMAX and options["norm_topk_prob"]:
        span = keys.count("attention.temperature_length", 0, 1 << 28)
        return options | {
            "model_type": "mistral4",
            "rope_parameters": query_scaling(keys, rope, span),
        }
    keys.require("attention.temperature_scale", 0.0)
    if gating == SOFTMAX:
        method = "group_limited_greedy" if options["n_group"] > 1 else "greedy"
        return options | {"model_type": "deepseek_v2", "topk_method": method}
    if is_glm:
        return options | {"model_type": "glm4_moe_lite", "mlp_layer_types": mlp_kinds(keys)}
    return options | {"model_type": "deepseek_v3"}


def _gguf_kimi(keys: Keys) -> Options:
    attends = keys.by_layer("attention.head_count_kv")
    return _latent_options(keys) | {
        **keys.experts("num_local_experts"),
        **keys.routing(SIGMOID, normalizes=True),
        "n_shared_experts": shared_count(keys),
        "mlp_layer_types": mlp_kinds(keys),
        "layer_types": ["full_attention" if each else "linear_attention" for each in attends],
        "linear_head_dim": keys.size("kda.head_dim"),
        "linear_num_heads": keys.heads,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
    }


def _gguf_bailing(keys: Keys) -> Options:
    keys.require("kda.safe_gate", True)
    options = _gguf_kimi(keys) | keys.routing(SIGMOID)
    limits = {
        name: keys.listed(f"swiglu_clamp_{key}", float, [])[: keys.layers] or None
        for name, key in [
            ("expert_swiglu_limit_list", "exp"),
            ("share_expert_swiglu_limit_list", "shexp"),
        ]
    }
    return (
        options
        | limits
        | {
            "head_dim": options.pop("linear_head_dim"),
            "short_conv_kernel_size": options["linear_conv_kernel_dim"],
            "kda_lower_bound": keys.header.number(
                f"{keys.prefix}.kda.gate_lower_bound", float, -1e3, 0
            ),
            "rope_parameters": keys.rope(options["qk_rope_head_dim"]),
        }
    )


def _gguf_minicpm3(keys: Keys) -> Options:
    options = _latent_options(keys)
    # No key holds its multipliers.
    scales = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}
    return options | scales | {"rope_parameters": keys.rope(options["qk_rope_head_dim"])}


def _expansion(place: Place) -> Any:
    """Later converters split it by head, and transpose the part for the keys."""
    if not place.has("attn_k_b"):
        return place("attn_kv_b")
    # Some files have it both ways.
    if place.has("attn_kv_b"):
        place("attn_k_b"), place("attn_v_b")
        return place("attn_kv_b")
    return place("attn_k_b").map(
        lambda keys, values: torch.cat([keys.mT, values], 1).flatten(0, 1), place("attn_v_b")
    )


def _convolutions(place: Place) -> Any:
    queries, *others = (place(f"ssm_conv1d_{part}") for part in "qkv")
    return queries.map(lambda *parts: torch.cat([each.flatten(0, -2) for each in parts]), *others)


_NAMES: Names = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": _expansion,
}
_KIMI_NAMES: Names = {
    **_NAMES,
    "self_attn.conv1d": _convolutions,
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    "self_attn.forget_gate.A_log": lambda place: log_decay(place("ssm_a")),
    **{f"self_attn.forget_gate.f_{part}_proj": f"ssm_f_{part}" for part in "ab"},
    **{f"self_attn.g_{part}_proj": f"ssm_g_{part}" for part in "ab"},
    "self_attn.b_proj": "ssm_beta",
    "self_attn.o_norm": "ssm_norm",
}
_BAILING_NAMES: Names = {
    **_KIMI_NAMES,
    "self_attn.forget_gate.A_log": lambda place: place("ssm_a").map(torch.log),
    "self_attn.forget_gate.f_proj": "ssm_f_a",
    "self_attn.g_proj": "ssm_g_a|attn_gate",
}

GGUF = {
    "bailingmoe3": Architecture("bailing_hybrid", _gguf_bailing, _BAILING_NAMES),
    "deepseek2": Architecture("deepseek_v3", _gguf_deepseek, _NAMES, has_mtp=True),
    "kimi-linear": Architecture("kimi_linear", _gguf_kimi, _KIMI_NAMES),
    "minicpm3": Architecture("minicpm3", _gguf_minicpm3, _NAMES),
    "mistral4": Architecture("mistral4", _gguf_deepseek, _NAMES),
}
