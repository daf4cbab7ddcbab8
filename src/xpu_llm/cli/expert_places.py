"""How a mixture is split between a GPU and the host, for `fit` and for loading alike."""

from typing import Any

from ..loading.expert_split import CACHE_TOKENS, Weights
from .cache_sizes import CacheSizes
from .scratch_sizes import scratch_bytes

# As in Transformers. The rest is for the driver, the desktop and the allocator's spare blocks.
_USABLE_SHARE = 0.9


def working_bytes(empty: Any, cache: CacheSizes, tokens: int) -> int:
    return cache.after(tokens) + scratch_bytes(empty, tokens)


def usual_context(limit: int | None) -> int:
    """The tokens to leave room for, where nobody has asked for a number."""
    return min(limit or CACHE_TOKENS, CACHE_TOKENS)


def host_experts(weights: Weights, memory: int, working: int) -> dict[str, int]:
    """The bytes of each module that a GPU has no room for, beside the `working` bytes."""
    return weights.beyond(_USABLE_SHARE * memory - working)
