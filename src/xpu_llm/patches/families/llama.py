from typing import Any

from ...backends.ops import Heads, Norm
from ..spec import DecoderSpec, Family, LayerSpec, activation_of

QKV: dict[str, tuple[str, ...]] = {"qkv_proj": ("q_proj", "k_proj", "v_proj")}


def rms_norm(module: Any) -> Norm:
    return Norm("rms", module.variance_epsilon, module.weight.detach())


def attention_fields(attention: Any) -> dict[str, Any]:
    """The part of a `LayerSpec` that an attention module with Llama's names gives."""
    dim = attention.head_dim
    return {
        "qkv": (attention.q_proj, attention.k_proj, attention.v_proj),
        "heads": Heads(
            attention.q_proj.out_features // dim, attention.k_proj.out_features // dim, dim
        ),
        "scale": attention.scaling,
        "attention_output": attention.o_proj,
    }


def _layer(layer: Any) -> LayerSpec:
    return LayerSpec(
        attention_norm=rms_norm(layer.input_layernorm),
        **attention_fields(layer.self_attn),
        mlp_norm=rms_norm(layer.post_attention_layernorm),
        mlp_input=(layer.mlp.gate_proj, layer.mlp.up_proj),
        activation=activation_of(layer.mlp.act_fn),
        mlp_output=layer.mlp.down_proj,
    )


def _read(model: Any) -> DecoderSpec:
    layers = {layer: _layer(layer) for layer in model.layers}
    return DecoderSpec(
        model.embed_tokens, model.rotary_emb, layers, (model.norm, rms_norm(model.norm))
    )


LLAMA = Family(_read, QKV | {"gate_up_proj": ("gate_proj", "up_proj")})
