"""The kinds of state that a layer can declare."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..backends.ops import Heads, LatentHeads, Norm
from ..backends.step import RecurrentState


@dataclass(frozen=True)
class KvSpec:
    heads: Heads | LatentHeads
    window: int | None = None


@dataclass(frozen=True)
class IndexSpec:
    """Each token's key and angles, for the indexer of sparse attention."""

    heads: LatentHeads
    group_size: int
    norm: Norm = field(compare=False)
    """Of the mean of a group's keys."""


@dataclass(frozen=True)
class RecurrentSpec:
    channels: int
    taps: int
    """Of its convolution."""
    matrices: tuple[int, int, int] | None
    dtype: torch.dtype | None = None
    """Of the inputs, if it is not the model's."""

    def zeros(self, slots: int, like: Tensor) -> RecurrentState:
        # A tensor made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            inputs = like.new_zeros(slots, self.channels, self.taps, dtype=self.dtype)
            if self.matrices is None:
                return RecurrentState(inputs, None)
            return RecurrentState(
                inputs, like.new_zeros(slots, *self.matrices, dtype=torch.float32)
            )


StateSpec = KvSpec | IndexSpec | RecurrentSpec
LayerState = tuple[StateSpec, ...]
"""Keys and values come first, and a recurrent block's own state last."""
