"""The families that run fused, by `model_type`."""

from torch import nn
from transformers import PreTrainedModel

from ..spec import Family
from .llama import LLAMA
from .starcoder2 import STARCODER2

FAMILIES: dict[str, Family] = {"llama": LLAMA, "starcoder2": STARCODER2}


def family_of(module: nn.Module) -> Family | None:
    """The family whose bare decoder `module` is, if any."""
    if isinstance(module, PreTrainedModel) and module.base_model is module:
        return FAMILIES.get(module.config.model_type)
    return None
