"""Families whose MLPs, or some of them, are mixtures of experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ..backends.ops import Routing
from .llama import (
    COHERE,
    GLM4_NORMS,
    GRANITE,
    NORMS_AFTER,
    NORMS_FOLLOW_ROPE,
    LlamaLayer,
    cohere_layer,
    exaone_has_rope,
    granite_swa_layer,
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
