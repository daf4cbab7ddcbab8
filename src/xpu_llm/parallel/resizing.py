"""Tells modules and configs the sizes of their share, which Transformers' forwards go by."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from .cuts import HeadShare


def resize_linear(module: Any, inputs: int | None = None, outputs: int | None = None) -> None:
    names = ("nx", "nf") if isinstance(module, Conv1D) else ("in_features", "out_features")
    for name, size in zip(names, (inputs, outputs), strict=True):
        if size is not None:
            setattr(module, name, size)


def resize_attention(module: Any, share: HeadShare) -> None:
    """A name that is missing here makes the self-check fail."""
    heads = share.heads
    sizes = {
        **dict.fromkeys(["num_heads", "num_attention_heads"], heads.queries),
        **dict.fromkeys(["num_key_value_heads", "num_kv_heads", "kv_heads"], heads.keys),
        **dict.fromkeys(["embed_dim", "split_size"], heads.query_width),
        "kv_dim": heads.keys * heads.dim,
        "num_key_value_groups": heads.queries // heads.keys,
        "first_head": share.first_query,
    }
    for name, size in sizes.items():
        if hasattr(module, name):
            setattr(module, name, size)
    if module.config.model_type == "phi3":
        # It alone asks its config, from which its rope would then infer other heads.
        module.config.head_dim, module.config.num_attention_heads = heads.dim, heads.queries


def renumber_layers(stack: nn.Module, config: Any, own: range) -> None:
    """A stage is a model of its own layers alone, whose cache starts at the first of them."""
    for module in stack.modules():
        if isinstance(getattr(module, "layer_idx", None), int):
            vars(module)["layer_idx"] -= own.start
    for name, value in list(vars(config).items()):
        if "layer" in name and isinstance(value, list) and len(value) == config.num_hidden_layers:
            vars(config)[name] = value[own.start : own.stop]
    config.num_hidden_layers = len(own)
