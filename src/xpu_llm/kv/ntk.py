"""Qwen's dynamic NTK: a long prompt stretches the rope, for itself and for all that follows it.

The factors belong with the keys that they rotated, so the cache holds them, as `ntk_factors`.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

_BATCH_OPERATIONS = ("reorder_cache", "batch_select_indices", "batch_repeat_interleave")


class _BatchOperation:
    """Stands in for a method of one cache, of any class, and moves the factors with their rows."""

    def __init__(self, cache: Any, name: str) -> None:
        # A cycle would keep the cache's memory until the next garbage collection.
        self.cache, self.name = weakref.ref(cache), name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cache(), self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        cache: Any = self.cache()
        getattr(type(cache), self.name)(cache, *args, **kwargs)
        (change,), factors = (*args, *kwargs.values()), cache.ntk_factors
        if factors is None or len(factors) == 1:
            return
        if self.name == "batch_repeat_interleave":
            cache.ntk_factors = factors.repeat_interleave(change)
        else:
            rows = change.to(factors.device) if isinstance(change, Tensor) else change
            cache.ntk_factors = factors[rows]


def _of_prompt(position_ids: Tensor, trained: int) -> Tensor | None:
    count = position_ids.shape[1]
    if count <= trained:
        return None
    lengths = (position_ids.amax(1) + 1).clamp(max=count)
    # ceil(log2(length / trained)) in integers, which cannot round the wrong way.
    steps = torch.arange((count // trained).bit_length(), device=lengths.device)
    doublings = (lengths[:, None] > trained * 2**steps).sum(1)
    return (2 ** (doublings + 1) - 1).float()


def _remember(cache: Any, factors: Tensor | None) -> None:
    cache.ntk_factors = factors
    if factors is not None and len(factors) > 1:
        vars(cache).update({name: _BatchOperation(cache, name) for name in _BATCH_OPERATIONS})


def carry_over(source: Any, converted: Any) -> None:
    if hasattr(source, "ntk_factors"):
        _remember(converted, source.ntk_factors)


def ntk_factors(position_ids: Tensor, cache: Any, trained: int) -> Tensor | None:
    """A factor for each row or one for all, or None if the prompt is within `trained` tokens."""
    if cache is None:
        return _of_prompt(position_ids, trained)
    past = cache.get_seq_length()
    if past == 0:
        _remember(cache, _of_prompt(position_ids, trained))
    elif not hasattr(cache, "ntk_factors"):
        if past > trained:
            raise ValueError(
                f"This cache holds more than seq_length={trained} tokens, and was rebuilt from "
                "keys and values, which loses the dynamic NTK factor that rotated them. Run the "
                "prompt again, passing an empty cache of the kind that you want."
            )
        cache.ntk_factors = None
    factors, rows = cache.ntk_factors, len(position_ids)
    if factors is not None and rows != 1 and len(factors) not in (1, rows):
        raise ValueError(
            f"This cache has dynamic NTK factors for {len(factors)} sequences, and got {rows}. "
            "Change its rows with batch_select_indices() or batch_repeat_interleave()."
        )
    return factors
