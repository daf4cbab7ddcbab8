"""Keeps the cache of one `generate` for the next, as far as their tokens agree."""

import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..kv import SteppedCache
from ..kv.layer import NormalLayer
from ..kv.recurrent import RecurrentLayer


def shared_length(first: list[int], second: list[int]) -> int:
    return [*map(operator.eq, first, second), False].index(False)


def _fixed_rope_length(config: Any) -> float:
    """Past this length, the rotation of every key depends on how long the prompt is."""
    if getattr(config, "use_dynamic_ntk", False):
        return config.seq_length
    # Phi-3-small has only the second.
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return rope["original_max_position_embeddings"] if "long_factor" in rope else float("inf")


def _is_reusable(cache: Any) -> bool:
    return isinstance(cache, SteppedCache) and all(
        isinstance(layer, NormalLayer | RecurrentLayer) for layer in cache.parts
    )


class PrefixCache:
    def __init__(self, config: Any, prefill: Callable[[list[int], Any], Any]) -> None:
        """`prefill(ids, cache)` runs what the cache, or None, lacks of `ids`, and returns it."""
        self._longest, self._prefill = _fixed_rope_length(config.get_text_config()), prefill
        self._cache: SteppedCache | None = None
        self._ids: list[int] = []
        self._snapshot: tuple[int, Callable[[], None]] | None = None

    @cached_property
    def _croppable_length(self) -> float:
        """Past it, going back takes a snapshot. One token shows what the model's layers keep."""
        if not _is_reusable(sample := self._prefill([0], None)):
            return float("inf")
        return min(
            0 if isinstance(layer, RecurrentLayer) else layer.sliding_window or float("inf")
            for layer in sample.parts
        )

    def keep(self, cache: Any, ids: list[int]) -> None:
        if _is_reusable(cache):
            self._cache, self._ids = cache, ids[: cache.get_seq_length()]

    def take(self, ids: list[int]) -> SteppedCache | None:
        """The cache, cut back to what `ids` start with. None if they must all be read again."""
        cache, snapshot, self._cache, self._snapshot = self._cache, self._snapshot, None, None
        # The last token has to run, for its logits.
        shared = shared_length(self._ids, ids[:-1])
        if cache is None or not shared or max(len(ids), len(self._ids)) > self._longest:
            return None
        if snapshot is not None and snapshot[0] <= shared:
            self._snapshot = snapshot
        try:
            cache.crop(shared - len(self._ids))
        except RuntimeError:
            # Recurrent state has no past, or a window has dropped keys that would be needed.
            if self._snapshot is None:
                return None
            self._snapshot[1]()
        return cache

    def snapshot_at(self, length: int, ids: list[int], room: int, cache: Any) -> Any:
        """Fill `cache` with the first `length` of `ids`, if that point would be lost otherwise.

        `room` is the most tokens that will follow `ids`.
        """
        is_ahead = length > (0 if cache is None else cache.get_seq_length())
        if is_ahead and len(ids) <= self._longest and len(ids) + room > self._croppable_length:
            self._snapshot = None
            cache = self._prefill(ids[:length], cache)
            self._snapshot = cache.get_seq_length(), cache.snapshot()
        return cache
