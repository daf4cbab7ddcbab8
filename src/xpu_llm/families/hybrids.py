"""Other families that mix attention with delta nets, or with Mamba-1, which stays eager."""

from typing import Any

from ..backends.ops import Routing
from .llama import NORMS_AFTER, LlamaLayer, with_attention
from .mixtures import either_mlp, softmax_experts
from .reading import experts_of, first_of, window_of
from .recurrent import delta_net_of
from .spec import ExpertsSpec, Family, LayerSpec, Mixer


def _delta_net(layer: Any, decoder: Any, index: int) -> Mixer | None:
    return delta_net_of(layer.linear_attn) if hasattr(layer, "linear_attn") else None


def _olmo_layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    norms = LlamaLayer.norms if hasattr(layer, "linear_attn") else NORMS_AFTER
    return LlamaLayer(norms, read_mixer=_delta_net)(layer, decoder, index)


def _lara_layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    read = LlamaLayer(
        windows="by_type", read_mlp=either_mlp(softmax_experts), read_mixer=_delta_net
    )
    spec, is_global = read(layer, decoder, index), window_of(decoder, index) is None
    return with_attention(spec, rope=None) if is_global and hasattr(layer, "self_attn") else spec


def _jamba_experts(block: Any) -> ExpertsSpec:
    top_k = first_of(block.router, "top_k") or block.top_k
    return experts_of(block, Routing(top_k, normalizes=False))


def _jamba_layer(layer: Any, decoder: Any, index: int) -> LayerSpec | None:
    norms, read_mlp = (
        ("input_layernorm", "pre_ff_layernorm"),
        either_mlp(_jamba_experts, "feed_forward"),
    )
    read = LlamaLayer(norms, read_mlp=read_mlp)
    return read(layer, decoder, index) if hasattr(layer, "self_attn") else None


FAMILIES = {
    "jamba": Family(_jamba_layer, final_norm="final_layernorm"),
    "lara_mini": Family(_lara_layer),
    "olmo_hybrid": Family(_olmo_layer),
}
