"""Families that mix attention layers, which fuse, with recurrent or convolutional ones."""

from dataclasses import replace
from typing import Any

from ..backends.ops import Routing
from .llama import GRANITE, NORMS_AFTER, LlamaLayer
from .mixtures import granite_mlp
from .reading import experts_of, first_of, mlp_of
from .spec import ExpertsSpec, Family, Gating, LayerSpec, MlpSpec


class _AttentionLayer(LlamaLayer):
    def read(self, layer: Any, decoder: Any, index: int) -> LayerSpec | None:
        return None if first_of(layer, "self_attn") is None else self(layer, decoder, index)


def _jamba_mlp(layer: Any) -> MlpSpec | ExpertsSpec:
    block = layer.feed_forward
    if not hasattr(block, "experts"):
        return mlp_of(block)
    top_k = first_of(block.router, "top_k") or block.top_k
    return experts_of(block, Routing(top_k, normalizes=False))


def _lfm2_mlp(layer: Any) -> MlpSpec | ExpertsSpec:
    block = layer.feed_forward
    if not hasattr(block, "experts"):
        return MlpSpec((block.w1, block.w3), "silu", block.w2)
    router, bias = block.gate, block.expert_bias.detach() if block.use_expert_bias else None
    rule = bool(router.norm_topk_prob), router.routed_scaling_factor, bias
    return experts_of(block, Routing(router.top_k, "sigmoid", *rule), gating=Gating("silu"))


_JAMBA = _AttentionLayer(("input_layernorm", "pre_ff_layernorm"), read_mlp=_jamba_mlp)
_LFM2 = _AttentionLayer(("operator_norm", "ffn_norm"), read_mlp=_lfm2_mlp)

FAMILIES = {
    **dict.fromkeys(["jamba", "bamba"], Family(_JAMBA.read, final_norm="final_layernorm")),
    "granitemoehybrid": replace(GRANITE, read_layer=_AttentionLayer(read_mlp=granite_mlp).read),
    **dict.fromkeys(["lfm2", "lfm2_moe"], Family(_LFM2.read, final_norm="embedding_norm")),
    "olmo_hybrid": Family(_AttentionLayer(NORMS_AFTER).read),
}
