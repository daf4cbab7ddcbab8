"""Llama 4: attention within chunks, layers without rope, and experts that weigh their inputs."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..backends.ops import BlockPattern, Routing
from .llama import LlamaLayer
from .mixtures import either_mlp
from .reading import attention_of, experts_of, first_of, norm_of, rope_of
from .spec import AttentionSpec, ExpertsSpec, Family

# No block is that far from the first, so none is seen from afar.
_NO_VERTICALS = 2**24 - 1


def _attention(layer: Any, decoder: Any, index: int) -> AttentionSpec:
    module, config = layer.self_attn, decoder.config
    # It follows the rope, but has no weights, so the order does not matter.
    norm = norm_of(first_of(module, "qk_norm"))
    spec = attention_of(
        module,
        rope=rope_of(decoder, index, interleaved=True) if module.use_rope else None,
        query_norm=norm,
        key_norm=norm,
        scales_queries=bool(module.attn_temperature_tuning) and not module.use_rope,
    )
    if config.layer_types[index] != "chunked_attention":
        return spec
    size = config.attention_chunk_size
    return replace(spec, window=size, blocks=BlockPattern(size, 1, _NO_VERTICALS, 0))


def _experts(block: Any) -> ExpertsSpec:
    return experts_of(block, Routing(block.top_k, "sigmoid", False), weighs_inputs=True)


def _temperatures(decoder: Any, places: Tensor) -> Tensor:
    config = decoder.config
    return ((places.float() + 1) / config.floor_scale).floor().log1p() * config.attn_scale + 1


_LAYER = LlamaLayer(read_mlp=either_mlp(_experts, "feed_forward"), read_mixer=_attention)

FAMILIES = {
    "llama4_text": Family(_LAYER, query_scales=_temperatures, places_are_cache_indices=True)
}
