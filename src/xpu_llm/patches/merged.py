"""Linears that share an input, seen as one: `qkv_proj` and `gate_up_proj`."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .. import internals

_MERGES = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class MergedLinear(nn.Module):
    """The rows of several sibling linears, which the fused tier runs as one op.

    The siblings keep the weights, so checkpoints, adapters and parallel plans see the usual names.
    """

    def __init__(self, parent: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.names = names
        # A strong reference would be a cycle, which keeps weights alive after `del model`.
        self._parent = weakref.ref(parent)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_parent": self._parent()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_parent": weakref.ref(state["_parent"])})

    @property
    def parts(self) -> list[Any]:
        return [getattr(self._parent(), name) for name in self.names]

    @property
    def in_features(self) -> int:
        return self.parts[0].in_features

    @property
    def out_features(self) -> int:
        return sum(part.out_features for part in self.parts)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], -1)

    def extra_repr(self) -> str:
        return " | ".join(self.names)


def merge_linears(model: nn.Module) -> None:
    for parent in list(model.modules()):
        children = internals.children_of(parent)
        for merged, names in _MERGES.items():
            if merged not in children and all(name in children for name in names):
                # Not a child, so that PEFT's patterns and other walks find what stock has.
                vars(parent)[merged] = MergedLinear(parent, names)
