"""Families whose MLPs, or some of them, are mixtures of experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ..backends.ops import Routing
from .gguf import (
    EVERY_NORM,
    SIGMOID,
    SOFTMAX,
    Architecture,
    Keys,
    Options,
    Place,
    mlp_kinds,
    mlp_names,
)
from .llama import (
    COHERE,
    GLM4_NAMES,
    GLM4_NORMS,
    GRANITE,
    NORMS_AFTER,
    NORMS_FOLLOW_ROPE,
    LlamaLayer,
    as_qwen_vl,
    cohere_layer,
    cohere_options,
    exaone_has_rope,
    granite_swa_layer,
    with_local_rope,
)
from .reading import experts_of, first_of, mlp_of
from .spec import BlockList, ExpertsSpec, Family, Gating, MlpSpec, NotFusable, as_blocks


def softmax_experts(block: Any) -> ExpertsSpec:
    router = first_of(block, "gate", "router")
    normalizes = bool(getattr(router, "norm_topk_prob", True))
    return experts_of(block, Routing(router.top_k, normalizes=normalizes))


def sigmoid_experts(block: Any) -> ExpertsSpec:
    router = block.gate
    owner = router if hasattr(router, "e_score_correction_bias") else block
    scale = first_of(router, "routed_scaling_factor", "router_scaling_factor")
    routing = Routing(
        router.top_k,
        "sigmoid",
        normalizes=bool(getattr(router, "norm_topk_prob", True)),
        scale=1 if scale is None else scale,
        bias=owner.e_score_correction_bias.detach(),
        groups=first_of(router, "num_group", "n_group") or 1,
        open_groups=getattr(router, "topk_group", 1),
    )
    return experts_of(block, routing)


def _ernie(block: Any) -> ExpertsSpec:
    bias = block.gate.moe_statics.e_score_correction_bias.detach().view(-1)
    return experts_of(block, Routing(block.gate.top_k, bias=bias))


def _gpt_oss(block: Any) -> ExpertsSpec:
    if block.experts.alpha != 1.702:
        raise NotFusable("the kernels have no swiglu_alpha but 1.702")
    gating = Gating("quick_gelu", interleaved=True, limit=block.experts.limit, up_offset=1)
    return experts_of(block, Routing(block.router.top_k), gating=gating)


def _afmoe(block: Any) -> ExpertsSpec:
    router = block.router
    routing = Routing(router.top_k, "sigmoid", True, router.route_scale, block.expert_bias.detach())
    return experts_of(block, routing, router=router.gate)


def plain_sigmoid_experts(block: Any) -> ExpertsSpec:
    """Kolibri has a bias, which goes on the logits."""
    router, bias = block.gate, first_of(block.gate, "e_score_correction_bias")
    routing = Routing(
        router.top_k, "sigmoid", bool(router.norm_topk_prob), 1, bias, biases_logits=True
    )
    return experts_of(block, routing)


def _hunyuan(block: Any) -> ExpertsSpec:
    return experts_of(block, Routing(block.gate.top_k), router=block.gate.wg)


def _cohere_layer(layer: Any, decoder: Any, index: int) -> BlockList:
    def read(block: Any) -> ExpertsSpec:
        if block.gate.expert_selection_fn == "sigmoid":
            return plain_sigmoid_experts(block)
        return experts_of(block, Routing(block.gate.top_k))

    spec = as_blocks(cohere_layer(layer, decoder, index, read_mlp=either_mlp(read)))
    is_mean = (
        getattr(layer.mlp, "num_shared_experts", 0) > 0
        and layer.mlp.shared_expert_combination_strategy == "average"
    )
    return replace(
        spec, blocks=(spec.blocks[0], replace(spec.blocks[1], scale=0.5 if is_mean else 1))
    )


def _afmoe_states(decoder: Any, embeddings: Tensor, positions: Tensor) -> Tensor:
    config = decoder.config
    return embeddings * config.hidden_size**0.5 if config.mup_enabled else embeddings


def _slides(attention: Any) -> bool:
    return attention.sliding_window is not None


def granite_mlp(layer: Any) -> MlpSpec | ExpertsSpec:
    shared = first_of(layer, "shared_mlp")
    if not getattr(layer, "has_experts", True):
        return mlp_of(shared)
    spec = softmax_experts(layer.block_sparse_moe)
    return spec if shared is None else replace(spec, shared=mlp_of(shared))


def either_mlp(
    read: Callable[[Any], ExpertsSpec], name: str = "mlp"
) -> Callable[[Any], MlpSpec | ExpertsSpec]:
    """A `read_mlp` for layers of which only some have experts."""

    def read_mlp(layer: Any) -> MlpSpec | ExpertsSpec:
        block = getattr(layer, name)
        return read(block) if hasattr(block, "experts") else mlp_of(block)

    return read_mlp


def _mixture(read: Callable[[Any], ExpertsSpec], **options: Any) -> Family:
    return Family(LlamaLayer(read_mlp=either_mlp(read), **options))


_AFMOE_NORMS = (
    "input_layernorm",
    "pre_mlp_layernorm",
    "post_attention_layernorm",
    "post_mlp_layernorm",
)

FAMILIES = {
    **dict.fromkeys(["aria_text", "olmoe"], _mixture(softmax_experts)),
    "qwen3_vl_moe_text": replace(_mixture(softmax_experts), by_layer=True),
    **dict.fromkeys(["mixtral", "qwen3_moe"], _mixture(softmax_experts, windows="all")),
    **dict.fromkeys(["qwen2_moe", "mellum"], _mixture(softmax_experts, windows="by_type")),
    **dict.fromkeys(
        ["glm4_moe", "hy_v3", "minimax_m2", "param2moe", "sarvam_moe", "solar_open"],
        _mixture(sigmoid_experts),
    ),
    **dict.fromkeys(
        ["granitemoe", "granitemoeshared"],
        replace(GRANITE, read_layer=LlamaLayer(read_mlp=granite_mlp)),
    ),
    "afmoe": replace(
        _mixture(_afmoe, norms=_AFMOE_NORMS, windows="by_type", has_rope=_slides),
        first_states=_afmoe_states,
    ),
    "cohere2_moe": replace(COHERE, read_layer=_cohere_layer),
    "dots1": _mixture(sigmoid_experts, windows="by_type"),
    "ernie4_5_moe": _mixture(_ernie, interleaved_rope=True),
    "exaone_moe": _mixture(sigmoid_experts, windows="by_type", has_rope=exaone_has_rope),
    "flex_olmo": _mixture(softmax_experts, norms=NORMS_AFTER),
    "flint": _mixture(plain_sigmoid_experts, windows="by_type", has_rope=_slides),
    "gpt_oss": _mixture(_gpt_oss, windows="by_type"),
    "granitemoe_swa": replace(GRANITE, read_layer=partial(granite_swa_layer, read_mlp=granite_mlp)),
    "hunyuan_v1_moe": _mixture(_hunyuan, attention_fields=NORMS_FOLLOW_ROPE),
    "kolibri1": _mixture(
        plain_sigmoid_experts, norms=GLM4_NORMS, windows="by_type", has_rope=exaone_has_rope
    ),
    "minicpm5_moe": _mixture(sigmoid_experts, attention_fields=(("gated", True),)),
}


def qwen_experts(keys: Keys, normalizes: bool = True) -> Options:
    """Only Ollama's files tell whether the router `normalizes`."""
    options = keys.experts() | {"norm_topk_prob": keys.flag("norm_top_k_prob", normalizes)}
    if shared := keys.last("ffn_down_shexp.weight"):
        options["shared_expert_intermediate_size"] = shared.shape[-1]
    return options


def _gguf_qwen3(keys: Keys) -> Options:
    return keys.decoder() | qwen_experts(keys)


def shared_count(keys: Keys) -> int:
    shared, stack = (keys.last(f"ffn_down_{kind}.weight") for kind in ("shexp", "exps"))
    return shared.shape[-1] // stack.shape[-1] if shared and stack else 0


def deepseek_experts(keys: Keys, gating: int = SIGMOID) -> Options:
    return {
        **keys.experts("n_routed_experts"),
        **keys.routing(gating),
        "n_shared_experts": shared_count(keys),
        "first_k_dense_replace": keys.count("leading_dense_block_count"),
    }


def _gguf_glm(keys: Keys) -> Options:
    options = keys.decoder(is_partial=True, use_qk_norm=keys.has("attn_q_norm.weight"))
    return options | deepseek_experts(keys)


def _gguf_gpt_oss(keys: Keys) -> Options:
    options = keys.decoder(**keys.windows(2)) | keys.experts(width="intermediate_size")
    if (rope := options["rope_parameters"])["rope_type"] == "yarn":
        # As it was trained. Only late converters say so.
        rope["truncate"] = keys.flag("rope.scaling.yarn_truncate", False)
    return options


def _alternating(suffix: str) -> Callable[[Place], Any]:
    def read(place: Place) -> Any:
        both = place(f"ffn_gate_exps.{suffix}+ffn_up_exps.{suffix}")
        return both.reordered(lambda rows: rows.reshape(2, -1).T.ravel())

    return read


def _gguf_minimax(keys: Keys) -> Options:
    keys.require("expert_gating_func", SIGMOID)
    return keys.decoder(is_partial=True) | keys.experts(width="intermediate_size")


def _gguf_minimax3(keys: Keys) -> Options:
    keys.require("expert_weights_norm", True)
    options = _gguf_minimax(keys) | keys.routing(SIGMOID)
    indexers = (f"blk.{index}.indexer.k_proj.weight" for index in range(keys.layers))
    words = {
        "n_heads": "head_count",
        "head_dim": "key_length",
        "topk_blocks": "top_k",
        "block_size": "block_size",
    }
    dense = keys.last("ffn_down.weight")
    return options | {
        **{f"index_{own}": keys.size(f"attention.indexer.{key}") for own, key in words.items()},
        "index_local_blocks": keys.count("attention.indexer.local_blocks"),
        "layer_types": ["indexed_attention" if keys.has(x) else "full_attention" for x in indexers],
        "mlp_layer_types": mlp_kinds(keys),
        "rotary_dim": keys.size("rope.dimension_count", keys.head_dim),
        "dense_intermediate_size": dense.shape[-1] if dense else 1,
        "shared_intermediate_size": shared_count(keys) * options["intermediate_size"],
    }


def _gguf_phi(keys: Keys) -> Options:
    keys.require("expert_used_count", 2)
    options = keys.decoder(sliding_window=keys.window(), lm_head_bias=keys.has("output.bias"))
    rope = options["rope_parameters"]
    if rope["rope_type"] != "default":
        rope |= dict.fromkeys(("short_mscale", "long_mscale"), rope.get("attention_factor", 1.0))
    return options | keys.experts("num_local_experts", "intermediate_size")


def _gguf_ernie(keys: Keys) -> Options:
    return keys.decoder(use_bias=keys.has("attn_q.bias")) | {
        **keys.experts("moe_num_experts"),
        "moe_num_shared_experts": shared_count(keys),
        "moe_layer_start_index": keys.count("leading_dense_block_count"),
        "moe_layer_interval": keys.size("interleave_moe_layer_step"),
    }


def _sigmoid_mixture(keys: Keys) -> Options:
    return (
        keys.decoder(num_shared_experts=shared_count(keys)) | keys.experts() | keys.routing(SIGMOID)
    )


def _gguf_exaone(keys: Keys) -> Options:
    return _sigmoid_mixture(keys) | keys.windows(4) | {"mlp_layer_types": mlp_kinds(keys)}


def _gguf_afmoe(keys: Keys) -> Options:
    keys.require("expert_weights_norm", True)
    options = _sigmoid_mixture(keys) | keys.windows(4) | {"mup_enabled": True}
    dense = keys.count("leading_dense_block_count")
    return options | {"route_scale": options["routed_scaling_factor"], "num_dense_layers": dense}


def _gguf_hy3(keys: Keys) -> Options:
    keys.require("expert_weights_norm", True)
    options = _sigmoid_mixture(keys) | {"mlp_layer_types": mlp_kinds(keys)}
    return options | {"router_scaling_factor": options["routed_scaling_factor"]}


def _gguf_mellum(keys: Keys) -> Options:
    keys.require("expert_gating_func", SOFTMAX)
    options = keys.decoder(**keys.windows(4), mlp_layer_types=mlp_kinds(keys)) | keys.experts()
    options["norm_topk_prob"] = keys.flag("expert_weights_norm", True)
    if heads := keys.count("nextn_predict_layers"):
        slides = keys.listed("attention.sliding_window_pattern", bool, [])[keys.layers :][:1]
        kind = "sliding_attention" if any(slides) else "full_attention"
        options |= {"num_mtp_layers": heads, "mtp_layer_types": [kind] * heads}
    return with_local_rope(keys, options, keys.theta)


def _gguf_kolibri(keys: Keys) -> Options:
    keys.require("expert_gating_func", SIGMOID)
    options = keys.decoder(**keys.windows(4)) | qwen_experts(keys)
    return options | {"norm_topk_prob": keys.flag("expert_weights_norm", False)}


def _gguf_flint(keys: Keys) -> Options:
    keys.require("expert_weights_scale", 1.0)
    options = _gguf_kolibri(keys)
    slides = [kind == "sliding_attention" for kind in options["layer_types"]]
    if keys.pattern("attention.rope_pattern", 0) != slides:
        keys.refuse("it has rope in other layers than the sliding ones")
    return options | {"mlp_only_layers": [*range(keys.count("leading_dense_block_count"))]}


def _gguf_cohere(keys: Keys) -> Options:
    keys.require("expert_weights_scale", 1.0, 0.0)
    if not keys.sets("attention.sliding_window_pattern"):
        keys.doubt("it lacks cohere2moe.attention.sliding_window_pattern")
    options = cohere_options(keys) | keys.windows(4)
    is_softmax = keys.count("expert_gating_func", 0, SIGMOID) == SOFTMAX
    return options | {
        **keys.experts(width="intermediate_size"),
        "prefix_dense_intermediate_size": options.get("intermediate_size"),
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon", 1, 0.0) or None,
        "mlp_layer_types": mlp_kinds(keys),
        "num_shared_experts": shared_count(keys),
        "expert_selection_fn": "softmax" if is_softmax else "sigmoid",
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
    }


GGUF = {
    "afmoe": Architecture(
        "afmoe",
        _gguf_afmoe,
        {
            "self_attn.gate_proj": "attn_gate",
            "pre_mlp_layernorm": "ffn_norm",
            "post_mlp_layernorm": "post_ffw_norm",
            "mlp.router.gate": "ffn_gate_inp",
            "mlp.expert_bias": "exp_probs_b.bias",
        },
    ),
    "bailingmoe2": Architecture("glm4_moe", _gguf_glm),
    "cohere2moe": Architecture("cohere2_moe", _gguf_cohere),
    "dots1": Architecture(
        "dots1", lambda keys: keys.decoder(sliding_window=None) | deepseek_experts(keys)
    ),
    "ernie4_5-moe": Architecture(
        "ernie4_5_moe",
        _gguf_ernie,
        {"mlp.gate.moe_statics.e_score_correction_bias": "exp_probs_b.bias"},
    ),
    "exaone-moe": Architecture("exaone_moe", _gguf_exaone),
    "flint": Architecture("flint", _gguf_flint),
    "glm4moe": Architecture("glm4_moe", _gguf_glm, has_mtp=True),
    "gpt-oss": Architecture(
        "gpt_oss",
        _gguf_gpt_oss,
        {
            "mlp.experts.gate_up_proj": _alternating("weight"),
            "mlp.experts.gate_up_proj_bias": _alternating("bias"),
            "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        },
    ),
    "hunyuan-moe": Architecture(
        "hunyuan_v1_moe",
        lambda keys: keys.decoder() | keys.experts(width="intermediate_size"),
        {"mlp.gate.wg": "ffn_gate_inp", **mlp_names("mlp.shared_mlp", "_shexp")},
    ),
    "hy_v3": Architecture(
        "hy_v3", _gguf_hy3, {"mlp.e_score_correction_bias": "exp_probs_b|exp_probs_b.bias"}
    ),
    "kolibri1": Architecture("kolibri1", _gguf_kolibri, GLM4_NAMES),
    "mellum": Architecture("mellum", _gguf_mellum, has_mtp=True),
    "minimax-m2": Architecture("minimax_m2", _gguf_minimax),
    "minimax-m3": Architecture(
        "minimax_m3_vl_text",
        _gguf_minimax3,
        {
            "mlp.gate_up_proj": "ffn_gate+ffn_up",
            "mlp.shared_experts.gate_up_proj": "ffn_gate_shexp+ffn_up_shexp",
            **{
                f"self_attn.indexer.{x}": f"indexer.{x}"
                for x in ("q_proj", "k_proj", "q_norm", "k_norm")
            },
        },
        EVERY_NORM,
    ),
    "phimoe": Architecture("phimoe", _gguf_phi),
    "olmoe": Architecture(
        "olmoe", lambda keys: keys.decoder() | keys.experts(width="intermediate_size")
    ),
    "qwen2moe": Architecture("qwen2_moe", lambda keys: keys.decoder() | qwen_experts(keys, False)),
    "qwen3moe": Architecture("qwen3_moe", _gguf_qwen3),
    "qwen3vlmoe": Architecture(
        "qwen3_moe", lambda keys: as_qwen_vl(keys, _gguf_qwen3(keys), "qwen3_vl_moe_text")
    ),
}
