"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers."""

from functools import partial
from typing import Any

from .llama import LlamaLayer
from .mixtures import either_mlp, softmax_experts
from .reading import attention_of, rope_of
from .recurrent import delta_net_of
from .spec import Family, Mixer


def _mixer(layer: Any, decoder: Any, index: int, multimodal: bool) -> Mixer:
    if hasattr(layer, "linear_attn"):
        return delta_net_of(layer.linear_attn)
    rope = rope_of(decoder, index, multimodal=multimodal)
    return attention_of(layer.self_attn, weight_offset=1, rope=rope, gated=True)


def _family(multimodal: bool) -> Family:
    read_mixer = partial(_mixer, multimodal=multimodal)
    layer = LlamaLayer(weight_offset=1, read_mlp=either_mlp(softmax_experts), read_mixer=read_mixer)
    return Family(layer, norm_weight_offset=1, owner_adds_nothing=multimodal)


FAMILIES = {
    "qwen3_next": _family(multimodal=False),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], _family(multimodal=True)),
}
