"""The kinds of state that a layer can declare."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends.ops import Heads, LatentHeads
from ..backends.step import RecurrentState


@dataclass(frozen=True)
class KvSpec:
    heads: Heads | LatentHeads
    window: int | None = None


@dataclass(frozen=True)
class RecurrentSpec:
    channels: int
    taps: int
    """Of its convolution."""
    matrices: tuple[int, int, int] | None

    def zeros(self, slots: int, like: Tensor) -> RecurrentState:
        # A tensor made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            inputs = like.new_zeros(slots, self.channels, self.taps)
            if self.matrices is None:
                return RecurrentState(inputs, None)
            return RecurrentState(
                inputs, like.new_zeros(slots, *self.matrices, dtype=torch.float32)
            )


StateSpec = KvSpec | RecurrentSpec
LayerState = tuple[StateSpec, ...]
"""A layer has no state, one of either kind, or keys and values and then recurrent state."""
