"""Gemma: (1 + w) norms, and from Gemma 2 on, norms after each block, windows and soft caps."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from .llama import NORMS_AFTER, LlamaLayer, with_attention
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
