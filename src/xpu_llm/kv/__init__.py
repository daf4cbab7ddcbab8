"""KV caches that grow in steps, and that the kernels append to and read in place."""

import os
import warnings
from typing import Any

import torch

from .cache import (
    DynamicFp8Cache,
    DynamicFp8E5m2Cache,
    DynamicInt8Cache,
    DynamicNormalCache,
    SteppedCache,
)
from .memory import free_bytes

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


def cache_name(choice: str, device: torch.device, sequences: int, bytes_each: int = 0) -> str:
    """Resolve "auto": normal, unless sequences of `bytes_each` would not fit in a GPU that way."""
    if choice != "auto":
        return choice
    if (switch := os.environ.get("IPEX_LLM_QUANTIZE_KV_CACHE")) is not None:
        return "fp8" if switch == "1" else "normal"
    if device.type == "cpu" or not bytes_each or sequences * bytes_each <= free_bytes(device):
        return "normal"
    warnings.warn(
        f'The prompts need more than {device} has free, so kv_cache="auto" gives the int8 cache. '
        "Name a kv_cache to choose for yourself.",
        stacklevel=2,
    )
    return "int8"


def needs_stock_cache(config: Any) -> bool:
    """In this mode Dory adds layers that point into the others, and reads their stock fields."""
    return getattr(config, "recurrent_kv_cache_mode", None) == "last_loop"
