"""DeepSeek V2 and V3, and the other families with multi-head latent attention (MLA)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..backends.ops import LatentHeads, Routing
from .llama import LlamaLayer, mistral_query_scales
from .mixtures import either_mlp, sigmoid_experts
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
