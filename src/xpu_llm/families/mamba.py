"""Mamba-2, and the families that mix it with attention: Granite 4, Nemotron-H, Falcon-H1, Bamba."""

from dataclasses import replace
from typing import Any

from torch import nn

from .llama import GRANITE, LlamaLayer
from .mixtures import granite_mlp, sigmoid_experts
from .reading import attention_of, first_of, mlp_of, norm_of, rope_of
from .recurrent import mamba_of
from .spec import Block, BlockList, Family, Mixer, NotFusable, SumSpec


def _mamba(layer: Any, decoder: Any, index: int) -> Mixer | None:
    module = first_of(layer, "mamba")
    return None if module is None else mamba_of(module)


def _single_block(layer: Any, decoder: Any, index: int) -> BlockList:
    module = layer.mixer
    body: Any = None
    if hasattr(module, "conv1d"):
        body = mamba_of(module)
    elif hasattr(module, "q_proj"):
        body = attention_of(module)
    elif hasattr(module, "experts"):
        latent = module.fc1_latent_proj, module.fc2_latent_proj
        body = replace(
            sigmoid_experts(module), latent=None if isinstance(latent[0], nn.Identity) else latent
        )
    return BlockList((Block(body or mlp_of(module), norm_of(layer.norm)),))


def _falcon_layer(layer: Any, decoder: Any, index: int) -> BlockList:
    module, scale, norm = (
        layer.self_attn,
        layer.attention_in_multiplier,
        norm_of(layer.input_layernorm),
    )
    if scale != 1 and module.config.attention_bias:
        raise NotFusable("its attention has both biases and an attention_in_multiplier")
    scales = scale, scale * module.key_multiplier, scale
    attention = attention_of(module, rope=rope_of(decoder, index), qkv_scales=scales)
    mixers = (
        Block(attention, norm, scale=layer.attn_out_multiplier),
        Block(mamba_of(layer.mamba), norm, scale=layer.ssm_out_multiplier),
    )
    mlp = replace(mlp_of(layer.feed_forward), gate_scale=layer.feed_forward.gate_multiplier)
    last = Block(mlp, norm_of(layer.pre_ff_layernorm), scale=layer.feed_forward.down_multiplier)
    return BlockList((Block(SumSpec(mixers)), last))


_BAMBA = LlamaLayer(
    ("input_layernorm", "pre_ff_layernorm"),
    read_mlp=lambda layer: mlp_of(layer.feed_forward),
    read_mixer=_mamba,
)

FAMILIES = {
    **dict.fromkeys(
        ["mamba2", "nemotron_h"],
        Family(_single_block, final_norm="norm_f", owner_steps_plainly=True),
    ),
    "bamba": Family(_BAMBA, final_norm="final_layernorm", owner_steps_plainly=True),
    "falcon_h1": Family(
        _falcon_layer,
        final_norm="final_layernorm",
        owner_steps_plainly=True,
        scale_embeddings=lambda decoder, embeddings: embeddings * decoder.embedding_multiplier,
        finish_logits=lambda model, logits: logits.mul_(model.model.lm_head_multiplier),
    ),
    "granitemoehybrid": replace(
        GRANITE, read_layer=LlamaLayer(read_mlp=granite_mlp, read_mixer=_mamba)
    ),
}
