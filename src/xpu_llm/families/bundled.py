"""Qwen-1 and Phi-3-small, whose modules are in `xpu_llm.models`."""

from typing import Any

import torch
from torch import Tensor

from ..backends.ops import BlockPattern
from .gguf import Architecture, Keys, Options, by_module
from .llama import multiplied_embeddings
from .reading import attention_of, norm_of, rope_of
from .spec import Family, Gating, LayerSpec, MlpSpec


def _qwen_layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    attention = attention_of(layer.attn, rope=rope_of(decoder, index, takes_cache=True))
    mlp = MlpSpec((layer.mlp.w2, layer.mlp.w1), "silu", layer.mlp.c_proj)
    return LayerSpec(attention, mlp, norm_of(layer.ln_1), norm_of(layer.ln_2))


def _log_n(decoder: Any, positions: Tensor) -> Tensor:
    is_on = decoder.config.use_logn_attn
    return decoder.query_scale(positions) if is_on else torch.ones_like(positions)


def _phi3small_layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    module, mlp, blocks = layer.self_attn, layer.mlp, None
    if module.is_sparse:
        sizes = module.block_size, module.local_blocks, module.vertical_stride
        blocks = BlockPattern(*sizes, module.head_step, module.first_head)
    gegelu = Gating("quick_gelu", interleaved=True, limit=mlp.gegelu_limit, up_offset=1)
    return LayerSpec(
        attention_of(module, grouped=True, rope=rope_of(decoder, index), blocks=blocks),
        MlpSpec((mlp.up_proj,), gegelu, mlp.down_proj),
        norm_of(layer.input_layernorm),
        norm_of(layer.post_attention_layernorm),
    )


FAMILIES = {
    "qwen": Family(_qwen_layer, "h", "ln_f", query_scales=_log_n, positions_follow_mask=True),
    "phi3small": Family(
        _phi3small_layer,
        final_norm="final_layernorm",
        first_states=multiplied_embeddings,
        finish_logits=lambda model, logits: model.finish_logits(logits),
        positions_follow_mask=True,
    ),
}


def _gguf_qwen(keys: Keys) -> Options:
    """No key holds the length beyond which it would rescale, so as in llama.cpp it never does."""
    options = keys.decoder("layer_norm_epsilon", use_dynamic_ntk=False, use_logn_attn=False)
    if (rope := options.pop("rope_parameters"))["rope_type"] != "default":
        keys.refuse("its rope is scaled")
    del options["num_key_value_heads"]
    head_dim = options.pop("head_dim")
    return options | {
        "kv_channels": head_dim,
        "seq_length": keys.context,
        "rotary_emb_base": rope["rope_theta"],
    }


_QWEN_NAMES = by_module(
    {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.w1",
        "ffn_gate": "mlp.w2",
    }
)

GGUF = {"qwen": Architecture("qwen", _gguf_qwen, _QWEN_NAMES)}
