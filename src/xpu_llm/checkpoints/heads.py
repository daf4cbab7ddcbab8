"""Tells a model's task head from its body. Only the head may be new, or be left behind."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .. import internals

_GENERATION = "generation"


def _task_of(class_name: str) -> str | None:
    if re.search("ForCausalLM|ForConditionalGeneration|LMHeadModel", class_name):
        return _GENERATION
    found = re.search(r"For[A-Z]\w*", class_name)
    return found[0] if found else None


def _is_bare(model: Any) -> bool:
    return model.base_model is model and _task_of(type(model).__name__) is None


def is_in_head(model: Any, name: str) -> bool:
    """A pooler counts too: it is in the base model, but only some tasks build one."""
    if not isinstance(model, PreTrainedModel):
        return False
    parts = name.split(".")
    if "pooler" in parts[:2]:
        return True
    child = internals.children_of(model).get(parts[0])
    if _is_bare(model) or child is model.base_model:
        return False
    body: tuple[type, ...] = PreTrainedModel, nn.Embedding
    if model.base_model is model:
        body += (nn.ModuleList,)
    return child is None or not any(isinstance(module, body) for module in child.modules())


def has_other_head(model: Any, architectures: Collection[str]) -> bool:
    """Whether weights that were saved from one of these classes may be for another task."""
    if not isinstance(model, PreTrainedModel):
        return False
    name = type(model).__name__
    if not architectures:
        return _task_of(name) != _GENERATION
    tasks = {_task_of(each) or each for each in architectures}
    return _is_bare(model) or (_task_of(name) or name) not in tasks


def initialize(model: Any, names: Iterable[str]) -> None:
    """Give first values to those of these tensors that have no data."""
    modules = {}
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if (old := getattr(module, attribute)).is_meta:
            new = torch.zeros(old.shape, dtype=old.dtype, device="cpu")
            setattr(module, attribute, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)
            modules[path] = module
    for module in modules.values():
        internals.initialize_module(model, module)


def untrained_note(names: Iterable[str]) -> list[str]:
    modules = sorted({name.rpartition(".")[0] or name for name in names})
    return [f"new and untrained, so left as floats: {', '.join(modules)}"] if modules else []
