"""Qwen4: Qwen3.5's blocks between hyper-connections, with sparse attention and n-grams."""

from typing import Any

from torch import Tensor

from .mixtures import either_mlp, softmax_experts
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
