"""GPT-2 and its descendants: layer norms, plain MLPs, and mostly one linear for q, k and v."""

import math
from typing import Any

import torch
from torch import Tensor

from .gguf import Architecture, Keys, Names, Options, Place, by_module, dealt
from .reading import attention_of, first_of, mlp_of, norm_of, rope_of
from .spec import Family, LayerSpec, NotFusable


def _gpt2_layer(layer: Any, decoder: Any, index: int) -> LayerSpec | None:
    if hasattr(layer, "crossattention"):
        return None
    # GPT-BigCode, which has this attribute, groups its rows by KV head.
    attention = attention_of(layer.attn, grouped=hasattr(layer.attn, "multi_query"))
    return LayerSpec(attention, mlp_of(layer.mlp), norm_of(layer.ln_1), norm_of(layer.ln_2))


def _with_learned_positions(decoder: Any, embeddings: Tensor, positions: Tensor) -> Tensor:
    return embeddings + decoder.wpe(positions)


def _neox_layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    module = first_of(layer, "attention", "self_attn")
    return LayerSpec(
        attention_of(module, grouped=True, rope=rope_of(decoder, index)),
        mlp_of(layer.mlp),
        norm_of(layer.input_layernorm),
        norm_of(layer.post_attention_layernorm),
        parallel=getattr(layer, "use_parallel_residual", False),
    )


def _alibi_slopes(heads: int) -> Tensor:
    """A geometric series for a power of two. Further heads go between its terms."""
    whole = 2 ** int(math.log2(heads))
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return torch.tensor([2 ** (-4 * step / whole) for step in steps], dtype=torch.float32)


def _bloom_layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    module = layer.self_attention
    if layer.apply_residual_connection_post_layernorm:
        raise NotFusable("the kernels have no apply_residual_connection_post_layernorm")
    attention = attention_of(module, grouped=True, slopes=_alibi_slopes(module.num_heads))
    norms = norm_of(layer.input_layernorm), norm_of(layer.post_attention_layernorm)
    return LayerSpec(attention, mlp_of(layer.mlp), *norms)


def _falcon_layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    config = decoder.config
    if config.alibi:
        raise NotFusable("Falcon rounds its ALiBi terms to bfloat16, and the kernels do not")
    is_grouped = (
        config.new_decoder_architecture and config.num_kv_heads < config.num_attention_heads
    )
    if is_grouped and not hasattr(layer.self_attention, "num_key_value_groups"):
        raise NotFusable("this Transformers repeats Falcon's KV heads in the cache: upgrade it")
    attention = attention_of(layer.self_attention, grouped=True, rope=rope_of(decoder, index))
    first = first_of(layer, "ln_attn", "input_layernorm")
    second = first_of(layer, "ln_mlp", "post_attention_layernorm", "input_layernorm")
    parallel = config.parallel_attn or config.new_decoder_architecture
    return LayerSpec(
        attention, mlp_of(layer.mlp), norm_of(first), norm_of(second), parallel=parallel
    )


FAMILIES = {
    **dict.fromkeys(
        ["gpt2", "gpt-sw3", "gpt_bigcode"],
        Family(_gpt2_layer, "h", "ln_f", first_states=_with_learned_positions),
    ),
    "bloom": Family(
        _bloom_layer,
        "h",
        "ln_f",
        first_states=lambda decoder, embeddings, _: decoder.word_embeddings_layernorm(embeddings),
    ),
    "falcon": Family(_falcon_layer, "h", "ln_f"),
    "gpt_neox": Family(_neox_layer, final_norm="final_layer_norm"),
    "persimmon": Family(_neox_layer, final_norm="final_layernorm"),
}


def _gguf_gpt2(keys: Keys) -> Options:
    keys.require("attention.key_length", keys.width // keys.heads)
    return {
        "n_embd": keys.width,
        "n_inner": keys.in_all_layers("feed_forward_length"),
        "n_layer": keys.layers,
        "n_head": keys.heads,
        "n_positions": keys.context,
        "layer_norm_epsilon": keys.epsilon,
    }


def _gguf_bloom(keys: Keys) -> Options:
    sizes = {"hidden_size": keys.width, "n_layer": keys.layers, "n_head": keys.heads}
    return sizes | {"layer_norm_epsilon": keys.epsilon}


def _gguf_falcon(keys: Keys) -> Options:
    options = keys.decoder("layer_norm_epsilon")
    heads, has_two_norms = options.pop("num_key_value_heads"), keys.has("attn_norm_2.weight")
    del options["head_dim"]
    return options | {
        "ffn_hidden_size": options.pop("intermediate_size"),
        "num_kv_heads": heads,
        "new_decoder_architecture": heads > 1 or has_two_norms,
        "num_ln_in_parallel_attn": 1 + has_two_norms,
    }


def _gguf_neox(keys: Keys) -> Options:
    is_parallel = keys.flag("use_parallel_residual", True)
    return keys.decoder("layer_norm_eps", is_partial=True, use_parallel_residual=is_parallel)


def _by_kv_head(place: Place) -> Any:
    """The file has all queries, then all keys, then all values."""
    keys = place.keys
    groups = keys.in_all_layers("attention.head_count_kv", keys.heads)
    sizes = keys.heads * keys.head_dim, groups * keys.head_dim
    return place("attn_qkv").reordered(lambda rows: dealt(rows, groups, sizes))


_NAMES: Names = by_module(
    {
        "position_embd": "wpe",
        "token_embd_norm": "word_embeddings_layernorm",
        "attn_norm": "ln_1 ln_mlp",
        "attn_norm_2": "ln_attn",
        "ffn_norm": "ln_2",
        "attn_qkv": "attn.c_attn",
        _by_kv_head: "attention.query_key_value self_attention.query_key_value",
        "attn_output": "attn.c_proj attention.dense self_attention.dense",
        "output": "embed_out",
    }
)

GGUF = {
    "bloom": Architecture("bloom", _gguf_bloom, _NAMES),
    "falcon": Architecture("falcon", _gguf_falcon, _NAMES),
    "gpt2": Architecture("gpt2", _gguf_gpt2, _NAMES),
    "gptneox": Architecture("gpt_neox", _gguf_neox, _NAMES),
    "starcoder": Architecture("gpt_bigcode", _gguf_gpt2, _NAMES),
}
