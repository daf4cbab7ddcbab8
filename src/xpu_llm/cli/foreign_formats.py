"""Foresees, from its config alone, the formats that another tool's checkpoint will load in."""

import re
from typing import Any

from torch import nn

from ..checkpoints.repository import Entries
from ..quant.convert import Target
from ..quant.recipe import matches

_EXCLUSIONS = ("modules_to_not_convert", "ignore", "ignored_layers")


def _names(patterns: Any, name: str) -> bool:
    return any(
        re.match(each[3:], name) if each.startswith("re:") else matches(name, [each])
        for each in patterns or ()
    )


def _integers(bits: int, is_symmetric: bool) -> str:
    return "sym_int8" if bits == 8 else "sym_int4" if is_symmetric else "zp_int4"


def _of_gptq(entries: Entries, name: str) -> str | None:
    values = entries.values
    for pattern, overrides in entries.child("dynamic").values.items():
        if re.match(pattern.removeprefix("+:").removeprefix("-:"), name):
            if pattern.startswith("-:"):
                return None
            values = values | overrides
            break
    return _integers(values["bits"], values.get("sym", True))


def _of_compressed_tensors(entries: Entries, name: str) -> str | None:
    groups = [each for each in entries.child("config_groups").values.values() if each["weights"]]
    named = [each for each in groups if _names(each["targets"], name)]
    for group in named or [each for each in groups if "Linear" in each["targets"]]:
        weights = group["weights"]
        if weights.get("type") == "float":
            return "fp8_e4m3"
        return _integers(weights.get("num_bits", 8), weights.get("symmetric", True))
    return None


def foreign_format(entries: Entries | None, model: Any, target: Target) -> str | None:
    """None for a weight that stays float. Without `entries`, the checkpoint is ipex-llm's."""
    if any(isinstance(module, nn.Embedding) for module in target.modules.values()):
        return None
    if entries is None:
        return "sym_int4"
    name, is_head = next(iter(target.modules)), target.module is model.get_output_embeddings()
    if any(_names(entries.values.get(key), name) for key in _EXCLUSIONS):
        return None
    match entries.need(str, "quant_method").lower():
        case "compressed-tensors":
            return _of_compressed_tensors(entries, name)
        case "gptq" if not is_head or entries.values.get("lm_head"):
            return _of_gptq(entries, name)
        case "awq" if not is_head:
            return "zp_int4"
        case "fp8" | "modelopt" if not is_head:
            return "fp8_e4m3"
    return None
