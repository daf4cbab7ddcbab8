"""Lets accelerate's offload hooks bring a packed weight in for each call."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from .dequantized import DequantizedWeight
from .weight import PackedWeight


class PackedWeightsMap(Mapping[str, Tensor]):
    """A hook's `weights_map`, made of a state dict, with the packed data as weights again."""

    def __init__(self, stored: Mapping[str, Tensor], outlines: dict[str, PackedWeight]) -> None:
        self._stored, self._outlines = stored, outlines

    def __getitem__(self, name: str) -> Tensor:
        value, outline = self._stored[name], self._outlines.get(name)
        if isinstance(value, DequantizedWeight):
            return value.weight
        if outline is None or isinstance(value, PackedWeight):
            return value
        is_floats = value.shape == outline.shape and outline.matrix.extras_of(value) is None
        return value if is_floats else outline.with_data(value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
