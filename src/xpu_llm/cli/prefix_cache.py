"""Keeps the cache of one `generate` for the next, as far as their tokens agree."""

from typing import Any

from ..kv import SteppedCache
from ..kv.layer import NormalLayer


def _fixed_rope_length(config: Any) -> float:
    """Past this length, the rotation of every key depends on how long the prompt is."""
    if getattr(config, "use_dynamic_ntk", False):
        return config.seq_length
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return float("inf")


class PrefixCache:
    def __init__(self, config: Any) -> None:
        self._longest = _fixed_rope_length(config.get_text_config())
        self._cache: SteppedCache | None = None
        self._ids: list[int] = []

    def keep(self, cache: Any, ids: list[int]) -> None:
        """Only attention layers can go back to an earlier token. Recurrent state cannot."""
        is_ours = isinstance(cache, SteppedCache)
        if is_ours and all(isinstance(layer, NormalLayer) for layer in cache.layers):
            self._cache, self._ids = cache, ids[: cache.get_seq_length()]

    def take(self, ids: list[int]) -> SteppedCache | None:
        """The cache, cropped to what `ids` start with. None if they must all be read again."""
        cache, self._cache = self._cache, None
        if cache is None or max(len(ids), len(self._ids)) > self._longest:
            return None
        # The last token has to run, for its logits.
        same = [a == b for a, b in zip(self._ids, ids[:-1], strict=False)]
        shared = [*same, False].index(False)
        try:
            if surplus := len(self._ids) - shared:
                cache.crop(-surplus)
        except RuntimeError:
            # A sliding window has dropped keys that would be needed.
            return None
        return cache if shared else None
