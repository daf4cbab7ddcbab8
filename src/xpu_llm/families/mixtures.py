"""Families whose MLPs, or some of them, are mixtures of experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..backends.ops import Routing
from .llama import GRANITE, NORMS_AFTER, LlamaLayer, exaone_has_rope
from .reading import experts_of, first_of, mlp_of
from .spec import ExpertsSpec, Family, Gating, MlpSpec, NotFusable


def softmax_experts(block: Any) -> ExpertsSpec:
    router = first_of(block, "gate", "router")
    normalizes = bool(getattr(router, "norm_topk_prob", True))
    return experts_of(block, Routing(router.top_k, normalizes=normalizes))


def _sigmoid(block: Any) -> ExpertsSpec:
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


def granite_mlp(layer: Any) -> MlpSpec | ExpertsSpec:
    shared = first_of(layer, "shared_mlp")
    if not getattr(layer, "has_experts", True):
        return mlp_of(shared)
    spec = softmax_experts(layer.block_sparse_moe)
    return spec if shared is None else replace(spec, shared=mlp_of(shared))


def _mixture(read: Callable[[Any], ExpertsSpec], **options: Any) -> Family:
    def read_mlp(layer: Any) -> MlpSpec | ExpertsSpec:
        return read(layer.mlp) if hasattr(layer.mlp, "experts") else mlp_of(layer.mlp)

    return Family(LlamaLayer(read_mlp=read_mlp, **options))


FAMILIES = {
    **dict.fromkeys(["aria_text", "olmoe"], _mixture(softmax_experts)),
    "qwen3_vl_moe_text": replace(_mixture(softmax_experts), by_layer=True),
    **dict.fromkeys(["mixtral", "qwen3_moe"], _mixture(softmax_experts, windows="all")),
    **dict.fromkeys(["qwen2_moe", "mellum"], _mixture(softmax_experts, windows="by_type")),
    **dict.fromkeys(
        ["glm4_moe", "hy_v3", "minimax_m2", "param2moe", "sarvam_moe", "solar_open"],
        _mixture(_sigmoid),
    ),
    **dict.fromkeys(
        ["granitemoe", "granitemoeshared"],
        replace(GRANITE, read_layer=LlamaLayer(read_mlp=granite_mlp)),
    ),
    "dots1": _mixture(_sigmoid, windows="by_type"),
    "ernie4_5_moe": _mixture(_ernie, interleaved_rope=True),
    "exaone_moe": _mixture(_sigmoid, windows="by_type", has_rope=exaone_has_rope),
    "flex_olmo": _mixture(softmax_experts, norms=NORMS_AFTER),
    "gpt_oss": _mixture(_gpt_oss, windows="by_type"),
}
