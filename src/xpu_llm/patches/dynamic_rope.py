"""Ropes whose frequencies follow the length, which Transformers keeps as state of the model."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from ..mixins import Mixin, extend

_lock = threading.Lock()


class StatelessRope(Mixin, nn.Module):
    """A call's angles depend on its own positions, and not on another thread or an earlier call."""

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(x, position_ids, *args, **kwargs)
        with _lock:
            if _has_grown(self):
                # Only a short sequence makes it forget the longest one.
                super().forward(x, torch.zeros_like(position_ids[..., :1]), *args, **kwargs)
            return super().forward(x, position_ids, *args, **kwargs)


def _has_grown(rope: Any) -> bool:
    lengths = (value for name, value in vars(rope).items() if name.endswith("max_seq_len_cached"))
    # A grown length is a tensor, which on a GPU could be compared only after a wait.
    return any(isinstance(length, Tensor) for length in lengths)


def make_stateless(module: nn.Module) -> None:
    kinds = vars(module).get("rope_type", {})
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    if {"dynamic", "longrope"}.intersection(kinds) and hasattr(module, "original_max_seq_len"):
        extend(module, StatelessRope)
