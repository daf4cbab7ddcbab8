"""Gemma 3n: AltUp's streams around each layer, with LAuReL, and Gemma 4's keys and inputs."""

import math
from typing import Any

import torch
from torch import Tensor

from .gemma import capped, soft_cap
from .gemma4 import LAYER_INPUT_NAMES, layer_input_options, shared_attention, shared_layers
from .gguf import Architecture, Keys, Names, Options
from .llama import with_local_rope
from .reading import activation_of, mlp_of, norm_of
from .spec import (
    AltUp,
    Block,
    BlockList,
    Family,
    LaurelSpec,
    LayerInputSpec,
    SparseMlpSpec,
    Streams,
    SumSpec,
    Tap,
)

_LEAST_MAGNITUDE = 1e-5**0.5


def _norm(module: Any) -> Any:
    return norm_of(module)


def _inner_blocks(layer: Any, decoder: Any, index: int) -> BlockList:
    before, laurel, mlp = _norm(layer.input_layernorm), layer.laurel, layer.mlp
    attention = shared_attention(layer.self_attn, decoder, index)
    low_rank = LaurelSpec(laurel.linear_left, laurel.linear_right, _norm(laurel.post_laurel_norm))
    both = Block(attention, before, _norm(layer.post_attention_layernorm)), Block(low_rank, before)
    is_sparse = mlp.activation_sparsity > 0
    body = SparseMlpSpec(mlp_of(mlp), float(mlp.std_multiplier)) if is_sparse else mlp_of(mlp)
    norms = _norm(layer.pre_feedforward_layernorm), _norm(layer.post_feedforward_layernorm)
    return BlockList((Block(SumSpec(both), sum_scale=0.5**0.5), Block(body, *norms)))


def _layer(layer: Any, decoder: Any, index: int) -> BlockList:
    config, module = decoder.config, layer.altup
    altup = AltUp(
        config.altup_active_idx,
        _norm(module.router_norm),
        module.modality_router,
        float(module.router_input_scale),
        module.prediction_coefs,
        module.correction_coefs,
    )
    scales = module.correct_output_scale.detach() if config.altup_correct_scale else None
    tap = Tap(altup.active, scales, range(1, config.altup_num_inputs))
    own = LayerInputSpec(
        layer.per_layer_input_gate,
        activation_of(layer.act_fn),
        layer.per_layer_projection,
        config.num_hidden_layers,
        index,
    )
    return BlockList(
        (
            Block(_inner_blocks(layer, decoder, index), connection=altup),
            Block(own, output_norm=_norm(layer.post_per_layer_input_norm), connection=tap),
        )
    )


def _layer_inputs(
    decoder: Any, ids: Tensor | None, embeddings: Tensor, given: Tensor | None
) -> Tensor:
    if ids is None:
        return decoder.project_per_layer_inputs(embeddings, given)
    return decoder.project_per_layer_inputs(embeddings, decoder.get_per_layer_inputs(ids))


def _streams(decoder: Any) -> Streams:
    return Streams(
        decoder.config.altup_num_inputs,
        projections=tuple(decoder.altup_projections),
        final_projections=tuple(decoder.altup_unembed_projections),
        least_magnitude=_LEAST_MAGNITUDE,
        stacked=True,
    )


def _with_hard_tokens(model: Any, ids: Tensor, embeddings: Tensor) -> Tensor:
    """The last ids of a multimodal model are its towers', which have tables of their own."""
    owner = model.base_model
    if not hasattr(owner, "embed_vision"):
        return embeddings
    towers = owner.embed_vision, owner.embed_audio
    if not (ids >= min(tower.vocab_offset for tower in towers)).any():
        return embeddings
    for tower, end in zip(towers, (owner.embed_audio.vocab_offset, torch.inf), strict=True):
        is_own = (ids >= tower.vocab_offset) & (ids < end)
        own = tower(input_ids=ids.where(is_own, tower.vocab_offset))
        embeddings = own.to(embeddings).where(is_own[..., None], embeddings)
    return embeddings


FAMILIES = {
    "gemma3n_text": Family(
        _layer,
        finish_logits=capped,
        owner_adds_nothing=True,
        layer_inputs=_layer_inputs,
        streams=_streams,
        owner_embeddings=_with_hard_tokens,
        ties_last_states=False,
    )
}


def _sparsities(keys: Keys) -> list[float]:
    """The file has their quantiles of a normal distribution."""
    usual = [1.6448536 if index < 10 else -math.inf for index in range(keys.layers)]
    quantiles = keys.listed("activation_sparsity_scale", float, usual)
    if len(quantiles) != keys.layers or not all(each < 5 for each in quantiles):
        keys.doubt("its activation_sparsity_scale is not a number for each layer")
    return [round((1 + math.erf(each / 2**0.5)) / 2, 6) for each in quantiles]


def _gguf_options(keys: Keys) -> Options:
    keys.require("rope.dimension_count", keys.head_dim)
    options = (
        keys.sizes()
        | keys.windows(5)
        | layer_input_options(keys)
        | {
            **soft_cap(keys, "final", 30.0),
            "rms_norm_eps": keys.epsilon,
            "rope_parameters": keys.rope(keys.head_dim),
            "intermediate_size": keys.by_layer("feed_forward_length"),
            "altup_num_inputs": keys.count("altup.num_inputs", 4, 64),
            "altup_active_idx": keys.count("altup.active_idx", 0, 3),
            "laurel_rank": keys.rows("blk.0.laurel_l.weight"),
            "num_kv_shared_layers": shared_layers(keys, max(keys.layers - 20, 0)),
            "activation_sparsity_pattern": _sparsities(keys),
        }
    )
    return with_local_rope(keys, options, 1e4)


_NAMES: Names = {
    **LAYER_INPUT_NAMES,
    "altup_projections.*": lambda place: place("altup_proj").entry(place.index),
    "altup_unembed_projections.*": lambda place: place("altup_unembd_proj").entry(place.index),
    "altup.correct_output_scale": "altup_correct_scale",
    "altup.correction_coefs": "altup_correct_coef",
    "altup.prediction_coefs": "altup_predict_coef",
    "altup.modality_router": "altup_router",
    "altup.router_norm": "altup_router_norm",
    "laurel.linear_left": "laurel_l",
    "laurel.linear_right": "laurel_r",
    "laurel.post_laurel_norm": "laurel_post_norm",
}

GGUF = {"gemma3n": Architecture("gemma3n_text", _gguf_options, _NAMES)}
