"""Turns the arguments of ipex-llm's `from_pretrained` into ours."""

from typing import Any

import torch

from ..quant.recipe import AUTO, EVERY_OTHER

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_BITSANDBYTES = {"nf4": "nf4", "fp4": "fp4", "int4": "sym_int4", "bf16": "bf16"}
_RENAMED = {"optimize_model": "optimize_llm", "replace_embedding": "cpu_embedding"}
# The default of each argument that we lack, and what to do instead.
_ABSENT = {
    "model_hub": ("huggingface", "Download the model, and give its folder."),
    "imatrix": (None, 'Pass calibration="self", or token ids.'),
    "disk_embedding": (False, 'Pass cpu_embedding=True, or a device_map that names "disk".'),
}


def _from_bitsandbytes(config: Any, kwargs: dict[str, Any]) -> None:
    if config.load_in_8bit:
        kwargs["load_in_low_bit"] = "sym_int8"
    else:
        kwargs["load_in_low_bit"] = _BITSANDBYTES.get(kind := config.bnb_4bit_quant_type, kind)
        kwargs.setdefault("dtype", config.bnb_4bit_compute_dtype)
    kwargs.setdefault("modules_to_not_convert", config.llm_int8_skip_modules or ["lm_head"])


def translated(given: dict[str, Any]) -> dict[str, Any]:
    kwargs = {_RENAMED.get(name, name): value for name, value in given.items()}
    # It keeps ipex-llm from merging projections, and ours stay apart anyway.
    kwargs.pop("disable_optimize_pre", None)
    for name, (default, remedy) in _ABSENT.items():
        if (value := kwargs.pop(name, default)) != default:
            raise ValueError(f"xpu_llm does not support {name}={value!r}. {remedy}")
    if (dtype := kwargs.pop("torch_dtype", None)) is not None:
        kwargs.setdefault("dtype", dtype)
    if type(kwargs.get("quantization_config")).__name__ == "BitsAndBytesConfig":
        _from_bitsandbytes(kwargs.pop("quantization_config"), kwargs)
    low_bit = kwargs.get("load_in_low_bit") or (AUTO if kwargs.get("load_in_4bit") else None)
    if isinstance(low_bit, str) and low_bit.lower() in _DTYPES:
        kwargs.setdefault("dtype", _DTYPES[low_bit.lower()])
    if embedding := kwargs.pop("embedding_qtype", None):
        others = low_bit if isinstance(low_bit, dict) else {EVERY_OTHER: low_bit}
        kwargs["load_in_low_bit"] = {"embed_tokens": embedding} | others
    return kwargs
