from typing import Any

from ...backends.ops import Norm
from ..spec import DecoderSpec, Family, LayerSpec, activation_of
from .llama import QKV, attention_fields


def layer_norm(module: Any) -> Norm:
    weight, bias = (
        None if each is None else each.detach() for each in (module.weight, module.bias)
    )
    return Norm("layer", module.eps, weight, bias)


def _layer(layer: Any, window: int | None) -> LayerSpec:
    return LayerSpec(
        attention_norm=layer_norm(layer.input_layernorm),
        **attention_fields(layer.self_attn),
        window=window,
        mlp_norm=layer_norm(layer.post_attention_layernorm),
        mlp_input=(layer.mlp.c_fc,),
        activation=activation_of(layer.mlp.act),
        mlp_output=layer.mlp.c_proj,
    )


def _read(model: Any) -> DecoderSpec:
    layers = {layer: _layer(layer, model.config.sliding_window) for layer in model.layers}
    final_norm = model.norm, layer_norm(model.norm)
    return DecoderSpec(model.embed_tokens, model.rotary_emb, layers, final_norm)


STARCODER2 = Family(_read, QKV)
