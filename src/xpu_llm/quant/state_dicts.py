"""The entry that says how to read a weight's packed bytes, and the checks when they are loaded.

It is a tensor, since a state dict's other metadata does not survive safetensors or a comprehension.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..encoded_tensor import EncodedTensor
from .dequantized import DequantizedWeight
from .formats import FORMATS
from .weight import PackedWeight

LABEL = ".format"
"""Follows the weight's own name."""
# The version of docs/checkpoint-format.md that the bytes follow.
_LAYOUT = 2


def _facts(weight: PackedWeight) -> dict[str, Any]:
    matrix = weight.matrix
    return {"format": matrix.format.name, "shape": list(matrix.sizes), "layout": _LAYOUT}


def _in_words(facts: dict[str, Any]) -> str:
    return f"{facts['format']} {facts['shape']} in layout {facts['layout']}"


def _is_its_own_values(weight: PackedWeight) -> bool:
    return weight.packed.shape == weight.shape and not weight.transposed


def label_for(name: str, weight: PackedWeight) -> dict[str, Tensor]:
    # Transformers takes the keys of an empty model's state dict for the tensors that it must load.
    if weight.is_meta or _is_its_own_values(weight):
        return {}
    text = bytearray(json.dumps(_facts(weight)).encode())
    return {name + LABEL: torch.tensor(text, dtype=torch.uint8, device="cpu")}


def without_labels(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: each
        for name, each in state.items()
        if not (name.endswith(LABEL) and name.removesuffix(LABEL) in state)
    }


def check_all(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> None:
    """Loading goes module by module, so a refusal halfway would leave a mixture of two models."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        if isinstance(weight, PackedWeight):
            _check(prefix + name, weight, state)


def _check(name: str, weight: PackedWeight, state: Mapping[str, Any]) -> None:
    given = state.get(name)
    if not isinstance(given, Tensor) or isinstance(given, EncodedTensor):
        return
    fits = weight.matrix.extras_of(given) is not None
    if name + LABEL in state:
        try:
            facts = json.loads(bytes(state[name + LABEL].tolist()))
            said, format = _in_words(facts), FORMATS.get(facts["format"])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"The state dict's {name}{LABEL} is damaged. Packed weights and their {LABEL} "
                "entries cannot be cast or computed with: leave the uint8 tensors as they are."
            ) from error
        if not fits and format is not None and given.dtype != format.stored_dtype:
            # Floats have been put in the place of the bytes that it describes.
            return
        if said != (held := _in_words(_facts(weight))):
            raise RuntimeError(
                f"The state dict's {name} is {said}, and the model's is {held}. Load it into a "
                "model that was optimized as its own was, or move whole models with save_low_bit "
                "and load_low_bit."
            )
    elif fits and len(readings := _readings(given, weight)) > 1 and not _holds(weight, given):
        raise RuntimeError(
            f"The state dict does not say what its {name} holds, which could be "
            f"{' or '.join(readings)}. Open a checkpoint with load_low_bit, and give float weights "
            f"as float32. If you know it to be packed {weight.matrix.format.name}, load "
            "model.state_dict() | state_dict, which adds the model's own formats."
        )


def _readings(data: Tensor, weight: PackedWeight) -> list[str]:
    if _is_its_own_values(weight):
        return []
    formats = [name for name, each in FORMATS.items() if weight.matrix.could_be(data, each)]
    return formats + ["plain floats"] * (data.shape == weight.shape)


def _holds(weight: PackedWeight, data: Tensor) -> bool:
    """As a frozen weight does when `Trainer` resumes."""
    return not weight.is_meta and torch.equal(weight.packed, data.to(weight.device))


def make_loadable(name: str, weight: PackedWeight, state: dict[str, Any], assigns: bool) -> None:
    """Replace a weight's entries with a tensor that PyTorch can copy or assign."""
    _check(name, weight, state)
    state.pop(name + LABEL, None)
    given = state.get(name)
    if isinstance(given, DequantizedWeight):
        given = state[name] = given.weight
    if not isinstance(given, Tensor):
        return
    if not isinstance(given, EncodedTensor) and weight.matrix.extras_of(given) is not None:
        state[name] = weight.with_data(given.detach())
    elif given.shape == weight.shape and not (assigns or weight.has_layout_of(given)):
        state[name] = weight.holding(given, is_edit=False)
