"""KV caches that grow in steps, and that the kernels append to and read in place."""

import os
from typing import Any

import torch

from .cache import (
    DynamicFp8Cache,
    DynamicFp8E5m2Cache,
    DynamicInt8Cache,
    DynamicNormalCache,
    SteppedCache,
)

__all__ = [
    "CACHE_NAMES",
    "DynamicFp8Cache",
    "DynamicFp8E5m2Cache",
    "DynamicInt8Cache",
    "DynamicNormalCache",
    "SteppedCache",
    "cache_name",
    "needs_stock_cache",
]

CACHES: dict[str, type[SteppedCache]] = {
    "normal": DynamicNormalCache,
    "fp8": DynamicFp8Cache,
    "fp8_e5m2": DynamicFp8E5m2Cache,
    "int8": DynamicInt8Cache,
}
CACHE_NAMES = ("auto", *CACHES)

# From this many sequences on, a GPU's memory and bandwidth go more to the cache than to weights.
_FP8_SEQUENCES = 8


def cache_name(choice: str, device: torch.device, sequences: int) -> str:
    """Resolve "auto": FP8 for large batches on an Intel GPU, and normal everywhere else."""
    if choice != "auto":
        return choice
    if (switch := os.environ.get("IPEX_LLM_QUANTIZE_KV_CACHE")) is not None:
        return "fp8" if switch == "1" else "normal"
    return "fp8" if device.type == "xpu" and sequences >= _FP8_SEQUENCES else "normal"


def needs_stock_cache(config: Any) -> bool:
    """In this mode Dory adds layers that point into the others, and reads their stock fields."""
    return getattr(config, "recurrent_kv_cache_mode", None) == "last_loop"
