"""The families that run fused, by `model_type`."""

from torch import nn
from transformers import PreTrainedModel

from .. import internals
from ..errors import choose
from . import (
    bundled,
    deepseek,
    gemma,
    gemma3n,
    gemma4,
    gpt,
    hybrids,
    lfm,
    llama,
    llama4,
    mamba,
    mixtures,
    opt,
    qwen3_5,
    qwen4,
)
from .gguf import Architecture
from .spec import Family

_FILES = (
    bundled,
    deepseek,
    gemma,
    gemma3n,
    gemma4,
    gpt,
    hybrids,
    lfm,
    llama,
    llama4,
    mamba,
    mixtures,
    opt,
    qwen3_5,
    qwen4,
)
FAMILIES: dict[str, Family] = {
    name: family for module in _FILES for name, family in module.FAMILIES.items()
}
ARCHITECTURES: dict[str, Architecture] = {
    name: each for module in _FILES for name, each in getattr(module, "GGUF", {}).items()
}
"""By `general.architecture` in a GGUF file."""
_from_users: set[str] = set()
_RECOGNIZED = "recognized_family"
_MODEL_PACKAGES = ("transformers.models.", "xpu_llm.models.")


def register_family(model_type: str, family: Family | str) -> None:
    """Fuse models of this `config.model_type` that are optimized from now on.

    `family` describes them, or names a type that they only rename. `xpu_llm.families` has the
    parts for a description. A later call for the same type replaces this one.
    """
    if not isinstance(model_type, str) or not isinstance(family, Family | str):
        raise TypeError(
            "register_family takes a config's model_type, and an xpu_llm.families.Family or the "
            "name of a fused type."
        )
    if isinstance(family, str):
        family = FAMILIES[choose("fused family", family, FAMILIES)]
    FAMILIES[model_type] = family
    _from_users.add(model_type)


def is_users(model_type: str) -> bool:
    return model_type in _from_users


def remember_family(decoder: nn.Module, family: Family | None) -> None:
    """For one decoder, whose blocks have been recognized."""
    if family is None:
        vars(decoder).pop(_RECOGNIZED, None)
    else:
        vars(decoder)[_RECOGNIZED] = family


def is_recognized(decoder: nn.Module) -> bool:
    return _RECOGNIZED in vars(decoder)


def family_of(module: nn.Module) -> Family | None:
    """The family whose bare decoder `module` is, if any."""
    if is_recognized(module):
        return vars(module)[_RECOGNIZED]
    name = module.config.model_type if isinstance(module, PreTrainedModel) else ""
    family = FAMILIES.get(name)
    if family is None or family.layers not in internals.children_of(module):
        return None
    # Remote code may share the name and nothing else, not even a kind of cache.
    is_known = any(each.__module__.startswith(_MODEL_PACKAGES) for each in type(module).__mro__)
    return family if is_known or is_users(name) else None
