"""Llama 4: attention within chunks, layers without rope, and experts that weigh their inputs."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..backends.ops import BlockPattern, Routing
from .gguf import Architecture, Keys, Options, mlp_names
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


def _gguf_options(keys: Keys) -> Options:
    """No key holds its chunks and temperatures, which are the config's defaults."""
    if keys.sets("attention.sliding_window") and not keys.window():
        keys.refuse("it is a llama4 without chunked attention")
    options = keys.decoder()
    return options | {
        **keys.experts("num_local_experts", "intermediate_size"),
        "intermediate_size_mlp": options["intermediate_size"],
        "interleave_moe_layer_step": keys.size("interleave_moe_layer_step"),
        "no_rope_layers": [*map(int, keys.pattern("attention.rope_pattern", 4))],
        # Only Ollama has this key. As in llama.cpp, the experts tell Maverick, which has none.
        "use_qk_norm": keys.flag("use_qk_norm", keys.size("expert_count") != 128),
    }


_NAMES = {
    "feed_forward.router": "ffn_gate_inp",
    **mlp_names("feed_forward.shared_expert", "_shexp"),
}

GGUF = {"llama4": Architecture("llama4_text", _gguf_options, _NAMES)}
