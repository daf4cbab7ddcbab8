"""Gives an optimized model float weights again."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import internals
from ..compiler.adapters import is_from_peft
from ..quant.convert import packed_weights
from ..quant.host_experts import HostExperts
from ..quant.modules import own_packed_weights, uninstall
from ..settings import Record, record_of, set_record
from .adapting import forget_merges


def _is_trainable(model: nn.Module) -> bool:
    """Packed weights are always frozen, so the rest of the model tells what was meant."""
    floats = [
        each
        for module in model.modules()
        for name, each in module.named_parameters(recurse=False)
        if name not in own_packed_weights(module)
    ]
    has_adapters = any(map(is_from_peft, model.modules()))
    return not has_adapters and any(each.requires_grad for each in floats)


def dequantize(model: Any, dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a float dtype, such as torch.float32, not {dtype!r}.")
    weights = dict(packed_weights(model))
    if absent := [name for name, each in weights.items() if each.is_meta]:
        raise ValueError(
            f"{absent[0]} is offloaded, so it cannot be dequantized in place. Load the model "
            "without a device_map first."
        )
    # All of them first, so that running out of memory leaves the model as it was.
    floats, is_trainable = {}, _is_trainable(model)
    with torch.inference_mode(False):
        for key, weight in {id(each): each for each in weights.values()}.items():
            values = weight.over(weight.matrix, dtype).dequantize().contiguous()
            floats[key] = nn.Parameter(values, is_trainable)
            internals.mark_initialized(floats[key])
    for module in model.modules():
        for name, weight in own_packed_weights(module).items():
            internals.parameters_of(module)[name] = floats[id(weight)]
        if not isinstance(module, HostExperts):
            uninstall(module)
        forget_merges(module)
        if (record := record_of(module)) is not None:
            off = {"mixed_precision": False, "cpu_embedding": False}
            settings = replace(record.settings, low_bit=None, modules_to_not_convert=[], **off)  # type: ignore[arg-type]
            notes = [each for each in record.notes if not each.startswith("left as they are")]
            set_record(module, Record(settings, notes))
    # Also without a dtype: this drops the plans, which hold the packed weights.
    model.to(dtype=dtype)
    if dtype is not None:
        model.config.dtype = dtype
