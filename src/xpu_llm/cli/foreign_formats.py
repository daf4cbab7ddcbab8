"""Foresees, from its config alone, the formats that another tool's checkpoint will load in."""

import re
from typing import Any

from torch import nn

from ..checkpoints.repository import Entries
from ..quant.convert import Target
from ..quant.recipe import matches

_EXCLUSIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules")


def _names(patterns: Any, name: str) -> bool:
    return any(
        re.match(each[3:], name) if each.startswith("re:") else matches(name, [each])
        for each in patterns or ()
    )


def _integers(bits: int, is_symmetric: bool, group: int | None) -> str:
    if bits > 4:
        return "sym_int8" if is_symmetric or bits < 8 else "fp16"
    if group in (None, -1) or group % 64 == 0:
        return "zp_int4_g64" if group == 64 else "zp_int4_g128"
    return "sym_int4" if is_symmetric else "zp_int4"


def _floats(bits: int, group: Any) -> str:
    if bits == 4:
        return "nvfp4" if group == 16 else "mxfp4"
    return "fp16" if group == 32 else "fp8_e4m3"


def _of_gptq(entries: Entries, name: str) -> str | None:
    values = entries.values
    for pattern, overrides in entries.child("dynamic").values.items():
        if re.match(pattern.removeprefix("+:").removeprefix("-:"), name):
            if pattern.startswith("-:"):
                return None
            values = values | overrides
            break
    values = values | entries.child("extra_config").child(name).values
    bits, group = values["bits"], values.get("group_size")
    if bits >= 16:
        return None
    if "fp" in values.get("data_type", ""):
        return _floats(bits, group)
    return _integers(bits, values.get("sym", True), group)


def _of_compressed_tensors(entries: Entries, name: str) -> str | None:
    groups = [each for each in entries.child("config_groups").values.values() if each["weights"]]
    named = [each for each in groups if _names(each["targets"], name)]
    for group in named or [each for each in groups if "Linear" in each["targets"]]:
        weights = group["weights"]
        bits, size = weights.get("num_bits", 8), weights.get("group_size")
        if weights.get("type") == "float":
            return _floats(bits, size)
        return _integers(bits, weights.get("symmetric", True), size)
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
    match entries.need(str, "quant_method").lower().removeprefix("intel/"):
        case "compressed-tensors":
            return _of_compressed_tensors(entries, name)
        case "gptq" | "auto-round" if not is_head or entries.values.get("lm_head"):
            return _of_gptq(entries, name)
        case "awq" if not is_head:
            return _integers(4, False, entries.get(int, "group_size", "q_group_size"))
        case "fp8" | "modelopt" if not is_head:
            return "nvfp4" if "NVFP4" in str(entries.values) else "fp8_e4m3"
        case "mxfp4" if target.attribute != "weight":
            return "mxfp4"
        case "bitsandbytes" if not is_head:
            return "sym_int8" if entries.values.get("load_in_8bit") else "nf4_g64"
    return None
