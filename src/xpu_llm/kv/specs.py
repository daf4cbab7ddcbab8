"""The kinds of state that a layer can declare."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends.ops import DeltaHeads, Heads
from ..backends.step import RecurrentState


@dataclass(frozen=True)
class KvSpec:
    heads: Heads
    window: int | None = None


@dataclass(frozen=True)
class RecurrentSpec:
    heads: DeltaHeads
    taps: int

    def zeros(self, slots: int, like: Tensor) -> RecurrentState:
        heads = self.heads
        shape = slots, heads.values, heads.key_dim, heads.value_dim
        # A tensor made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            inputs = like.new_zeros(slots, heads.qkv_width, self.taps)
            return RecurrentState(inputs, like.new_zeros(shape, dtype=torch.float32))


StateSpec = KvSpec | RecurrentSpec
