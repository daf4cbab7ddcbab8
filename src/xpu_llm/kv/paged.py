"""A pool of pages for many sequences, which block tables index."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.pages import raw
from ..backends.step import KvPages, KvTable
from .storage import map_pages

# An Arc A770 refuses a larger one.
LARGEST_ALLOCATION = 4_000_000_000


def _tensors(layer: KvPages) -> list[Tensor]:
    return [tensor for tensor in layer.parts if tensor is not None]


def token_bytes(layer: KvPages) -> list[int]:
    """What one token takes in each of the layer's tensors."""
    return [each.shape[1] * each.shape[3:].numel() * each.itemsize for each in _tensors(layer)]


class PagePool:
    """Each layer's keys are a tensor of their own, and so are its values."""

    def __init__(self, samples: Sequence[KvPages], count: int, page_size: int, slots: int) -> None:
        """`samples` give each layer its heads, dtype, device and keys' profile."""

        def pages_like(sample: Tensor) -> Tensor:
            # Not zeroed: a CPU then gives a page memory only when it is first written.
            return sample.new_empty(count, sample.shape[1], page_size, *sample.shape[3:])

        self.count, self.page_size, self.slots = count, page_size, slots
        self._states: list[Tensor] = []
        """Those of the recurrent layers, each with a row for every slot."""
        self.table = KvTable([map_pages(sample, pages_like, first=0) for sample in samples])
        self._devices = [sample.keys.device for sample in samples]

    @property
    def has_recurrent_state(self) -> bool:
        return bool(self._states)

    def clear_slot(self, slot: int) -> None:
        for state in self._states:
            state[slot] = 0

    def copy_slot(self, source: int, target: int) -> None:
        for state in self._states:
            state[target] = state[source]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for layer in self.table.layers:
            where, to = (
                torch.tensor(each, device=layer.keys.device) for each in (sources, targets)
            )
            for tensor in map(raw, _tensors(layer)):
                tensor[to] = tensor[where]

    def move_to_host(self) -> int:
        """Returns the bytes that this frees on other devices."""
        layers = self.table.layers
        self.table = KvTable([map_pages(layer, Tensor.cpu, first=0) for layer in layers])
        moved = [sum(token_bytes(layer)) for layer in layers if not layer.keys.is_cpu]
        return sum(moved) * self.count * self.page_size

    def move_back(self) -> None:
        def moved(layer: KvPages, device: torch.device) -> KvPages:
            return map_pages(layer, lambda tensor: tensor.to(device), first=0)

        self.table = KvTable(list(map(moved, self.table.layers, self._devices)))
