"""Qwen4: Qwen3.5's blocks between hyper-connections, with sparse attention and n-grams."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from torch import Tensor

from .gguf import Architecture, Keys, Names, Options, Place
from .mixtures import either_mlp, softmax_experts
from .qwen3_5 import DELTA_NET_NAMES, RAISED_NORMS, delta_net_options
from .reading import attention_of, norm_of, rope_of
from .recurrent import delta_net_of
from .spec import (
    Block,
    BlockList,
    Family,
    HyperConnection,
    Mixer,
    NGramSpec,
    NotFusable,
    SparseAttentionSpec,
    Streams,
)


def _norm(module: Any) -> Any:
    return norm_of(module, weight_offset=1)


def _connection(module: Any) -> HyperConnection:
    linears = module.input_mix_weight_down, module.input_mix_weight_up, module.block_inject_weight
    return HyperConnection(_norm(module.hc_norm), *linears)


def _mixer(layer: Any, decoder: Any, index: int) -> Mixer:
    if hasattr(layer, "linear_attn"):
        return delta_net_of(layer.linear_attn)
    rope, indexer = rope_of(decoder, index, multimodal=True), layer.self_attn.indexer
    return SparseAttentionSpec(
        attention_of(layer.self_attn, weight_offset=1, rope=rope, gated=True),
        indexer.index_qk_proj,
        indexer.index_head_dim,
        _norm(indexer.q_layernorm),
        _norm(indexer.k_layernorm),
        indexer.compress_ratio,
        indexer.token_budget // indexer.compress_ratio,
    )


def _ngrams(module: Any) -> NGramSpec:
    embedding, conv = module.ple_embedding, module.conv1d
    if conv.bias is not None or embedding.unigram_vocab_size > 2**24:
        raise NotFusable("its n-grams have a bias, or more ids than a float can tell apart")
    return NGramSpec(
        embedding,
        embedding.context_len,
        embedding.eos_token_id,
        module.key_proj,
        module.value_proj,
        _norm(module.norm_key),
        _norm(module.norm_query),
        _norm(module.norm_conv),
        conv.weight.detach()[:, 0],
        conv.dilation[0],
    )


def _layer(layer: Any, decoder: Any, index: int) -> BlockList:
    blocks = (
        Block(_mixer(layer, decoder, index), connection=_connection(layer.attn_hyper_connection)),
        Block(
            either_mlp(softmax_experts)(layer), connection=_connection(layer.mlp_hyper_connection)
        ),
    )
    ngrams = getattr(layer, "ple", None)
    return BlockList(blocks if ngrams is None else (Block(_ngrams(ngrams)), *blocks))


def _ids(decoder: Any, ids: Tensor | None, embeddings: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        given = decoder.reverse_embedding(embeddings) if ids is None else ids
    return given[..., None]


def _streams(decoder: Any) -> Streams:
    return Streams(decoder.config.hc_count, _connection(decoder.hyper_connection_mixer))


FAMILIES = dict.fromkeys(
    ["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"],
    Family(
        _layer,
        final_norm="",
        owner_adds_nothing=True,
        layer_inputs=_ids,
        layer_inputs_argument="ple_input_ids",
        streams=_streams,
    ),
)


def _ngram_options(keys: Keys) -> Options:
    if not (layers := keys.listed("ple.layers", int, [])):
        return {}
    size, heads = keys.size("ple.ngram_size"), keys.size("ple.heads_per_ngram")
    primes = keys.listed("ple.head_vocab_sizes", int)
    if len(layers) > 1 or not 0 < len(primes) == (size - 1) * heads <= 256:
        keys.doubt(f"it claims n-grams in the layers {layers[:4]}, with {len(primes)} heads")
    rows = keys.rows("per_layer_token_embd.weight")
    starts = keys.listed("ple.head_offsets", int)
    if min(primes) < 2 or sum(primes) > rows or starts != [0, *accumulate(primes[:-1])]:
        keys.doubt("its n-gram heads do not fit their table")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": size,
        "heads_per_ngram": heads,
        "ple_conv_kernel_size": keys.size("ple.conv_kernel"),
        "ple_embed_dim": keys.size("embedding_length_per_layer_input") * len(primes),
        "eos_token_id": keys.count("ple.eos_token_id", 0, keys.rows("token_embd.weight") - 1),
        # These two give the file's primes and rows again.
        "ngram_vocab_size_base": primes[0],
        "make_ngram_vocab_size_divisible_by": rows,
    }


def _gguf_options(keys: Keys) -> Options:
    return (
        delta_net_options(keys)
        | _ngram_options(keys)
        | {
            "output_gate_type": "sigmoid",
            "hc_count": keys.size("hyper_connection.count"),
            "hc_lowrank": keys.size("hyper_connection.low_rank"),
            "indexer_n_heads": keys.size("attention.indexer.head_count"),
            "indexer_kv_heads": 1,
            "indexer_head_dim": keys.size("attention.indexer.key_length"),
            "indexer_budget": keys.size("attention.indexer.top_k"),
            "indexer_compress_ratio": keys.in_all_layers("attention.compress_ratios"),
        }
    )


def _connection_names(module: str, name: str) -> Names:
    return {
        f"{module}.hc_norm": f"{name}_norm",
        f"{module}.input_mix_weight_down": f"{name}_down",
        f"{module}.input_mix_weight_up": f"{name}_up",
        f"{module}.block_inject_weight": f"{name}_inject",
    }


def _listed(key: str) -> Callable[[Place], Any]:
    return lambda place: place.given(place.keys.listed(f"ple.{key}", int))


_NAMES: Names = {
    **DELTA_NET_NAMES,
    **_connection_names("attn_hyper_connection", "hc_attn"),
    **_connection_names("mlp_hyper_connection", "hc_ffn"),
    **_connection_names("hyper_connection_mixer", "output_hc"),
    "self_attn.indexer.index_qk_proj": "indexer.q_proj+indexer.k_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "ple.ple_embedding.ngram_embedding": "/per_layer_token_embd",
    "ple.ple_embedding.layer_multipliers": _listed("layer_multipliers"),
    "ple.ple_embedding.ngram_heads_offsets": _listed("head_offsets"),
    "ple.ple_embedding.ngram_heads_vocab_sizes": _listed("head_vocab_sizes"),
}

GGUF = {"qwen4exp": Architecture("qwen4_exp_text", _gguf_options, _NAMES, RAISED_NORMS)}
