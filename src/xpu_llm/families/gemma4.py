"""Gemma 4: shared keys and values, an input for each layer, and experts beside the MLP."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backends.ops import Heads, Routing
from .gemma import capped
from .reading import (
    activation_of,
    attention_of,
    experts_of,
    first_of,
    mlp_of,
    norm_of,
    required_norm,
    rope_of,
)
from .spec import AttentionSpec, Block, BlockList, Family, LayerInputSpec, SumSpec


def shared_attention(module: Any, decoder: Any, index: int) -> AttentionSpec:
    config = decoder.config
    fields = {"rope": rope_of(decoder, index), "window": module.sliding_window}
    if not module.is_kv_shared_layer:
        # Some take their values from the keys' linear.
        qkv = module.q_proj, module.k_proj, first_of(module, "v_proj", "k_proj")
        return attention_of(module, qkv=qkv, **fields)
    layers = enumerate(zip(config.layer_types[:index], config.kv_sharing_modes, strict=False))
    source = max(i for i, kind in layers if kind == (module.layer_type, "store"))
    queries = config.num_attention_heads
    heads = Heads(queries, queries // module.num_key_value_groups, module.head_dim)
    return attention_of(module, qkv=(module.q_proj,), heads=heads, shared_from=source, **fields)


def _feed_forward(layer: Any) -> Block:
    mlp = Block(mlp_of(layer.mlp), norm_of(layer.pre_feedforward_layernorm))
    after = norm_of(layer.post_feedforward_layernorm)
    if not getattr(layer, "enable_moe_block", False):
        return replace(mlp, output_norm=after)
    router, norm = layer.router, required_norm(layer.router.norm)
    experts = experts_of(
        layer,
        Routing(router.config.top_k_experts, expert_scales=router.per_expert_scale.detach()),
        router=router.proj,
        router_norm=replace(norm, weight=router.scale.detach()),
        router_scale=router.scalar_root_size,
    )
    both = (
        replace(mlp, output_norm=norm_of(layer.post_feedforward_layernorm_1)),
        Block(
            experts,
            norm_of(layer.pre_feedforward_layernorm_2),
            norm_of(layer.post_feedforward_layernorm_2),
        ),
    )
    return Block(SumSpec(both), output_norm=after)


def _layer(layer: Any, decoder: Any, index: int) -> BlockList:
    norms = norm_of(layer.input_layernorm), norm_of(layer.post_attention_layernorm)
    blocks = [
        Block(shared_attention(layer.self_attn, decoder, index), *norms),
        _feed_forward(layer),
    ]
    if (gate := first_of(layer, "per_layer_input_gate")) is not None:
        place = decoder.config.num_hidden_layers, index
        own = LayerInputSpec(gate, activation_of(layer.act_fn), layer.per_layer_projection, *place)
        blocks.append(Block(own, output_norm=norm_of(layer.post_per_layer_input_norm)))
    return BlockList(tuple(blocks), output_scale=layer.layer_scalar)


def _layer_inputs(
    decoder: Any, ids: Tensor | None, embeddings: Tensor, given: Tensor | None
) -> Tensor:
    if given is None:
        given = decoder.get_per_layer_inputs(ids, embeddings)
    return decoder.project_per_layer_inputs(embeddings, given)


def _without_placeholders(model: Any, ids: Tensor) -> Tensor:
    """A multimodal model embeds padding in the place of an image's or a sound's token."""
    if not hasattr(model.config, "text_config"):
        return ids
    image, video, audio = model.base_model.get_placeholder_mask(ids)
    return torch.where(image | video | audio, model.config.text_config.pad_token_id, ids)


def _masks_are_causal(model: Any, call: dict[str, Any]) -> bool:
    if model.config.model_type not in ("gemma4", "gemma4_unified"):
        return False
    types = call.get("mm_token_type_ids")
    sees_images_whole = model.config.text_config.use_bidirectional_attention == "vision"
    return types is None or not sees_images_whole or not types.any()


_UNIFIED = Family(
    _layer,
    finish_logits=capped,
    owner_adds_nothing=True,
    owner_steps_plainly=True,
    keeps_last_states=True,
    owner_ids=_without_placeholders,
    owner_masks_are_causal=_masks_are_causal,
)

FAMILIES = {
    "gemma4_text": replace(_UNIFIED, layer_inputs=_layer_inputs),
    "gemma4_unified_text": _UNIFIED,
}
