"""The keys and values of an encoder's states, which all beams of a sequence have in common."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer


class CrossLayer(DynamicLayer):
    """Beam search reorders it at each step, which copies nothing if equal rows change places."""

    def __init__(self, keys: Tensor, values: Tensor, origins: list[int]) -> None:
        """Rows with one origin are equal."""
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys, values
        self._origins: list[int] | None = origins

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("keys", "values"):
            self._origins = None
        super().__setattr__(name, value)

    def reorder_cache(self, beam_idx: Any) -> None:
        origins = self._origins
        if origins is None or [origins[row] for row in beam_idx.tolist()] != origins:
            super().reorder_cache(beam_idx)
