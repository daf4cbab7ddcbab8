"""Lets the fused tier run on a `DynamicCache` that the caller has made."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

from .. import internals
from ..kv import DynamicNormalCache, SteppedCache, needs_stock_cache


def _has_gradients(cache: DynamicCache) -> bool:
    """As in prefix tuning, where the keys are all that is trained."""
    held = internals.leaves([vars(layer) for layer in cache.layers])
    return any(isinstance(each, Tensor) and each.requires_grad for each in held)


def take_over(cache: Any, config: Any) -> str | None:
    """Make a plain `DynamicCache` ours, in place, since its owner expects it to grow.

    Returns why the kernels cannot use `cache`, if they cannot.
    """
    if cache is None or isinstance(cache, SteppedCache):
        return None
    if type(cache) is not DynamicCache or needs_stock_cache(config):
        return f"the cache is a {type(cache).__name__}; pass one from xpu_llm.kv, or none"
    if cache.offloading or _has_gradients(cache):
        return "the cache is a DynamicCache that is offloaded, or has gradients"
    ours = DynamicNormalCache.from_legacy_cache(cache)
    # What others have put on it stays, such as methods that are bound to it.
    own = {name: getattr(ours, name) for name in ("layers", "layer_class_to_replicate")}
    cache.__dict__ = vars(ours) | vars(cache) | own | {"keeps_all_keys": True}
    cache.__class__ = DynamicNormalCache
    return None
