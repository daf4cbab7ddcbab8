"""What a cache would take, and what a device has free."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_bytes(device: torch.device) -> int:
    if device.type in ("xpu", "cuda"):
        # Not mem_get_info(), which some Intel drivers lack.
        module = torch.get_device_module(device)
        return module.get_device_properties(device).total_memory - module.memory_allocated(device)
    free = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return free


def layer_width(config: Any) -> int:
    """The keys and values of one token in one attention layer."""
    if latent := getattr(config, "kv_lora_rank", None):
        return latent + config.qk_rope_head_dim
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * heads * dim


def normal_bytes(model: Any, tokens: int) -> int:
    """What one sequence takes in the normal cache. 0 for a model that is not all on one GPU."""
    config = model.config.get_text_config(decoder=True)
    is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
    if model.device.type == "cpu" or is_spread or not hasattr(config, "num_attention_heads"):
        return 0
    kept = (
        min(tokens, getattr(layer, "sliding_window", tokens)) * layer_width(own)
        for layer, own in zip(
            DynamicCache(config=config).layers, config.per_layer_config, strict=False
        )
        if isinstance(layer, DynamicLayer)
    )
    return sum(kept) * model.dtype.itemsize
