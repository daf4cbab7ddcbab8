"""A pool of pages for many sequences, which block tables index."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.pages import raw
from ..backends.step import KvPages, KvTable, RecurrentState
from .storage import map_pages

# An Arc A770 refuses a larger one.
LARGEST_ALLOCATION = 4_000_000_000


def _tensors(layer: KvPages) -> list[Tensor]:
    return [tensor for tensor in layer.parts if tensor is not None]


def token_bytes(layer: KvPages) -> list[int]:
    """What one token takes in each of the layer's tensors."""
    return [each.shape[1] * each.shape[3:].numel() * each.itemsize for each in _tensors(layer)]


def _mapped(layer: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(layer, KvPages):
        return map_pages(layer, change, first=0)
    with torch.inference_mode(False):
        matrices = None if layer.matrices is None else change(layer.matrices)
        return RecurrentState(change(layer.inputs), matrices)


class PagePool:
    """Pages of keys and values, and slots of recurrent state. Each layer has tensors of its own."""

    def __init__(
        self,
        samples: Sequence[KvPages | RecurrentState],
        count: int,
        page_size: int,
        slots: int,
        snapshots: int,
    ) -> None:
        """`samples` give each layer its kind, heads, dtype, device and keys' profile.

        The slots for `snapshots` come after the others.
        """

        # Not zeroed: a CPU then gives a page or a slot memory only when it is first written.
        def pages_like(sample: Tensor) -> Tensor:
            return sample.new_empty(count, sample.shape[1], page_size, *sample.shape[3:])

        def slots_like(sample: Tensor) -> Tensor:
            return sample.new_empty(slots + snapshots, *sample.shape[1:])

        self.count, self.page_size, self.slots, self.snapshots = count, page_size, slots, snapshots
        self.table = KvTable(
            [
                _mapped(each, pages_like if isinstance(each, KvPages) else slots_like)
                for each in samples
            ]
        )
        self.has_recurrent_state = bool(self._tensors_of(RecurrentState))
        self._devices = [sample.parts[0].device for sample in samples]

    def _tensors_of(self, kind: Any) -> list[Tensor]:
        layers = (layer for layer in self.table.layers if isinstance(layer, kind))
        return [tensor for layer in layers for tensor in _tensors(layer)]

    def clear_slot(self, slot: int) -> None:
        for state in self._tensors_of(RecurrentState):
            state[slot] = 0

    def copy_slot(self, source: int, target: int) -> None:
        for state in self._tensors_of(RecurrentState):
            state[target] = state[source]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for tensor in map(raw, self._tensors_of(KvPages)):
            where, to = (torch.tensor(each, device=tensor.device) for each in (sources, targets))
            tensor[to] = tensor[where]

    def move_to_host(self) -> int:
        """Returns the bytes that this frees on other devices."""
        moved = sum(each.nbytes for each in self._tensors_of(object) if not each.is_cpu)
        self.table = KvTable([_mapped(layer, Tensor.cpu) for layer in self.table.layers])
        return moved

    def move_back(self) -> None:
        def moved(layer: Any, device: torch.device) -> Any:
            return _mapped(layer, lambda tensor: tensor.to(device))

        self.table = KvTable(list(map(moved, self.table.layers, self._devices)))
