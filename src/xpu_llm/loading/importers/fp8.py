"""Transformers' `fp8` method: a scale for each block, or AutoFP8's one for each matrix."""

from .layout import FLOATS_ONLY, Layout, Quantized, block_size, read_fp8
from .repository import Entries
from .stored import Layer


class Fp8(Layout):
    # Despite their names, both multiply the codes.
    markers = ("weight_scale_inv", "weight_scale")

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        has_blocks = entries.values.get("weight_block_size") is not None
        self._block = block_size(entries, "weight_block_size") if has_blocks else None
        self.notes.append(FLOATS_ONLY)

    def read(self, layer: Layer) -> Quantized:
        return read_fp8(layer, layer.marker, self._block or layer.shape)
