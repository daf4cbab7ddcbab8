"""Gemma: (1 + w) norms, and from Gemma 2 on, norms after each block, windows and soft caps."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from .gguf import EVERY_NORM, Architecture, Keys, Options
from .llama import NORMS_AFTER, LlamaLayer, with_attention, with_local_rope
from .spec import Family, LayerSpec

_BEFORE = "input_layernorm", "pre_feedforward_layernorm"
_SANDWICH = LlamaLayer((*_BEFORE, *NORMS_AFTER[2:]), windows="by_type", weight_offset=1)


def capped(model: Any, logits: Tensor) -> Tensor:
    cap = model.config.get_text_config().final_logit_softcapping
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def _gemma3_layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    """Its attention has a cap from the config, and does not use it."""
    return with_attention(_SANDWICH(layer, decoder, index), softcap=None)


FAMILIES = {
    "gemma": Family(LlamaLayer(weight_offset=1), norm_weight_offset=1),
    "gemma2": Family(_SANDWICH, norm_weight_offset=1, finish_logits=capped),
    "gemma3_text": Family(_gemma3_layer, norm_weight_offset=1, finish_logits=capped),
    "vaultgemma": Family(
        replace(_SANDWICH, norms=_BEFORE), norm_weight_offset=1, finish_logits=capped
    ),
}


def soft_cap(keys: Keys, of: str = "final", default: float = 0.0) -> Options:
    return {f"{of}_logit_softcapping": keys.real(f"{of}_logit_softcapping", 1e6, default) or None}


def _later_gemma(keys: Keys, layers_of_27b: int) -> Options:
    # No key holds the scale of attention. As in llama.cpp, the depth tells the one exception.
    scalar = keys.width // keys.heads if keys.layers == layers_of_27b else keys.head_dim
    return keys.decoder(query_pre_attn_scalar=scalar)


def _gguf_gemma2(keys: Keys) -> Options:
    caps = soft_cap(keys, "attn", 50.0) | soft_cap(keys, "final", 30.0)
    return _later_gemma(keys, 46) | keys.windows(2, 4096) | caps


def _gguf_gemma3(keys: Keys) -> Options:
    return with_local_rope(keys, _later_gemma(keys, 62) | keys.windows(6) | soft_cap(keys), 1e4)


GGUF = {
    "gemma": Architecture("gemma", raised_norms=EVERY_NORM),
    "gemma2": Architecture("gemma2", _gguf_gemma2, raised_norms=EVERY_NORM),
    "gemma3": Architecture("gemma3_text", _gguf_gemma3, raised_norms=EVERY_NORM),
}
