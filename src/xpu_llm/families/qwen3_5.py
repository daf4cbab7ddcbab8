"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers."""

from dataclasses import dataclass
from typing import Any

from ..backends.ops import DeltaHeads
from .mixtures import softmax_experts
from .reading import attention_of, mlp_of, norm_of, rope_of
from .spec import Block, BlockList, DeltaNetSpec, Family, Mixer, NotFusable


def _delta_net(module: Any) -> DeltaNetSpec:
    norm = norm_of(module.norm)
    if module.activation not in ("silu", "swish") or module.conv1d.bias is not None or not norm:
        raise NotFusable("its delta net has another convolution than the kernels")
    grouped = hasattr(module, "in_proj_qkvz")
    return DeltaNetSpec(
        (module.in_proj_qkvz,) if grouped else (module.in_proj_qkv, module.in_proj_z),
        (module.in_proj_ba,) if grouped else (module.in_proj_b, module.in_proj_a),
        module.out_proj,
        DeltaHeads(module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim),
        module.conv1d.weight.detach()[:, 0],
        "silu",
        module.A_log.detach(),
        module.dt_bias.detach(),
        norm,
        grouped,
    )


@dataclass(frozen=True)
class _Layer:
    multimodal: bool

    def __call__(self, layer: Any, decoder: Any, index: int) -> BlockList:
        mixer: Mixer
        if hasattr(layer, "linear_attn"):
            mixer = _delta_net(layer.linear_attn)
        else:
            rope = rope_of(decoder, index, multimodal=self.multimodal)
            mixer = attention_of(layer.self_attn, weight_offset=1, rope=rope, gated=True)
        mlp = softmax_experts(layer.mlp) if hasattr(layer.mlp, "experts") else mlp_of(layer.mlp)
        first, second = (
            norm_of(layer.input_layernorm, 1),
            norm_of(layer.post_attention_layernorm, 1),
        )
        return BlockList((Block(mixer, first), Block(mlp, second)))


FAMILIES = {
    "qwen3_next": Family(_Layer(multimodal=False), norm_weight_offset=1),
    **dict.fromkeys(
        ["qwen3_5_text", "qwen3_5_moe_text"],
        Family(_Layer(multimodal=True), norm_weight_offset=1, owner_adds_nothing=True),
    ),
}
