"""A pool of pages for many sequences, which block tables index."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backends.pages import raw
from ..backends.step import KvPages, KvTable

# An Arc A770 refuses a larger one.
LARGEST_ALLOCATION = 4_000_000_000
_PARTS = ("keys", "values", "key_scales", "value_scales")


def _tensors(layer: KvPages) -> dict[str, Tensor]:
    return {name: tensor for name in _PARTS if (tensor := getattr(layer, name)) is not None}


def _changed(layer: KvPages, change: Callable[[Tensor], Tensor]) -> KvPages:
    # A tensor made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        parts = {name: change(raw(old)).view(old.dtype) for name, old in _tensors(layer).items()}
    return replace(layer, first=0, **parts)


def token_bytes(layer: KvPages) -> list[int]:
    """What one token takes in each of the layer's tensors."""
    return [
        tensor.shape[1] * tensor.shape[3:].numel() * tensor.itemsize
        for tensor in _tensors(layer).values()
    ]


class PagePool:
    """Each layer's keys are a tensor of their own, and so are its values."""

    def __init__(self, samples: Sequence[KvPages], count: int, page_size: int) -> None:
        """`samples` give each layer its heads, dtype, device and keys' profile."""

        def pages_like(sample: Tensor) -> Tensor:
            # Not zeroed: a CPU then gives a page memory only when it is first written.
            return sample.new_empty(count, sample.shape[1], page_size, *sample.shape[3:])

        self.count, self.page_size = count, page_size
        self.table = KvTable([_changed(sample, pages_like) for sample in samples])
        self._devices = [sample.keys.device for sample in samples]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for layer in self.table.layers:
            where, to = (
                torch.tensor(each, device=layer.keys.device) for each in (sources, targets)
            )
            for tensor in map(raw, _tensors(layer).values()):
                tensor[to] = tensor[where]

    def move_to_host(self) -> int:
        """Returns the bytes that this frees on other devices."""
        layers = self.table.layers
        self.table = KvTable([_changed(layer, Tensor.cpu) for layer in layers])
        moved = [sum(token_bytes(layer)) for layer in layers if not layer.keys.is_cpu]
        return sum(moved) * self.count * self.page_size

    def move_back(self) -> None:
        def moved(layer: KvPages, device: torch.device) -> KvPages:
            return _changed(layer, lambda tensor: tensor.to(device))

        self.table = KvTable(list(map(moved, self.table.layers, self._devices)))
