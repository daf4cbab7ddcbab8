"""Tells modules and configs the sizes of their share, which Transformers' forwards go by."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..families.spec import AttentionSpec

# Lists of the layers that have something, where others have an entry for each layer.
_LAYER_INDICES = ("attn_layer_indices", "full_attn_idxs", "mlp_only_layers", "moe_layers")


def resize_linear(module: Any, inputs: int | None = None, outputs: int | None = None) -> None:
    names = ("nx", "nf") if isinstance(module, Conv1D) else ("in_features", "out_features")
    for name, size in zip(names, (inputs, outputs), strict=True):
        if size is not None:
            setattr(module, name, size)


def resize(module: nn.Module, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if hasattr(module, name):
            setattr(module, name, size)


def resize_config(config: Any, attention: AttentionSpec, heads: int) -> None:
    """For the few that ask their config, and not their module."""
    if config.model_type == "phi3":
        # Its rope would otherwise infer other heads.
        config.head_dim = attention.heads.dim
    if config.model_type == "phi3" or attention.shared_from is not None:
        config.num_attention_heads = heads


def renumber_layers(stack: nn.Module, decoder: Any, own: range) -> None:
    """A stage is a model of its own layers alone, whose cache starts at the first of them."""
    config, count = decoder.config, decoder.config.num_hidden_layers
    if len(own) == count:
        return
    for module in stack.modules():
        if isinstance(getattr(module, "layer_idx", None), int):
            vars(module)["layer_idx"] -= own.start
    by_layer = config.to_dict().get("per_layer_config")
    for name, value in list(vars(config).items()):
        if name in _LAYER_INDICES and value is not None:
            vars(config)[name] = [index - own.start for index in value if index in own]
        elif "layer" in name and isinstance(value, list) and len(value) == count:
            vars(config)[name] = value[own.start : own.stop]
    config.num_hidden_layers = len(own)
    if by_layer:
        kept = (index for index in by_layer if int(index) in own)
        config.per_layer_config = {int(index) - own.start: by_layer[index] for index in kept}
    if getattr(config, "num_kv_shared_layers", 0):
        config.num_kv_shared_layers *= own.stop == count
    # From there on, Gemma would drop tokens, for which the other stages then wait.
    resize(decoder, {"first_kv_shared_layer_idx": len(own)})
