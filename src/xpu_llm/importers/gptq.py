"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it: each word holds codes of one output."""

import re
from typing import Literal

from torch import Tensor, nn

from ..checkpoints.repository import Entries
from .layout import INDICES, WORDS, Layout, column_order, count, group_size, unpacked
from .quantized import INTEGERS, Quantized, Reader
from .stored import FLOATS, Layer

Offset = Literal["words", "codes", "unknown"]
"""Version 1 stores one less than each zero point. This is what the writer subtracted from."""

# GPTQModel lays other widths out in planes.
_WIDTHS = (2, 3, 4, 8)
_ONE_IN_EACH_CODE = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
_LOST_ZEROS = (
    "some GPTQ zero points are 0, which AutoGPTQ's packing lets overwrite their neighbours: they "
    "are read as stored, and a gptq_v2 checkpoint may be more accurate"
)


def version_1(entries: Entries, is_autoround: bool = False) -> Offset:
    """From whole words, a 0 borrows from its neighbour."""
    version, bits = str(entries.values.get("autoround_version") or ""), entries.need(int, "bits")
    if is_autoround or version or entries.values.get("provider") == "auto-round":
        # Until 0.13, AutoRound packed as AutoGPTQ does.
        is_old = re.match(r"0\.(\d|1[0-2])\b", version)
        return "codes" if is_old or bits not in _ONE_IN_EACH_CODE else "words"
    writer = str(entries.child("meta").values.get("quantizer")).lower()
    if "gptqmodel" not in writer or bits != 3:
        return "words" if "gptqmodel" in writer else "codes"
    # Earlier versions subtracted other constants from words of 3-bit codes.
    found = re.search(r"gptqmodel:(\d+)\.(\d+)", writer)
    return "codes" if found and tuple(map(int, found.groups())) >= (7, 7) else "unknown"


def read_gptq(layer: Layer, entries: Entries, offset: Offset | None, notes: list[str]) -> Reader:
    if issubclass(layer.kind, nn.Embedding):
        raise layer.unsupported("is an embedding in GPTQ's layout")
    (rows, columns), is_symmetric = layer.shape, entries.get(bool, "sym")
    if offset == "unknown" and not is_symmetric:
        raise layer.unsupported("has 3-bit zero points from a GPTQModel before 7.7")
    bits, group = entries.need(int, "bits"), group_size(entries, "group_size") or columns
    groups = count(columns, group)
    words = layer.take("qweight", WORDS, (count(columns * bits, 32), rows))
    zero_words = layer.take("qzeros", WORDS, (groups, count(rows * bits, 32)))
    scales = layer.take("scales", FLOATS, (groups, rows))
    is_ordered = layer.peek("g_idx") is not None or (entries.get(bool, "desc_act") and groups > 1)
    g_idx = layer.take("g_idx", INDICES, (columns,)) if is_ordered else None

    def zeros() -> Tensor:
        added = _ONE_IN_EACH_CODE[bits] if offset == "words" else 0
        found = unpacked(zero_words + added, bits, rows)
        if offset == "codes":
            found = found + 1 & 2**bits - 1
            if bits != 3 and not found.all():
                notes.append(_LOST_ZEROS)
        # What a wrong version looks like, which would shift every weight by a step.
        if is_symmetric and 2 ** (bits - 1) != found.min() == found.max():
            raise layer.damaged(
                "qzeros",
                f"gives symmetric weights the zero point {int(found.min())}, so "
                f"{entries.file.name} may name the wrong GPTQ version",
            )
        return found.T

    return lambda: Quantized(
        INTEGERS,
        bits,
        lambda some: unpacked(words[:, some].T, bits, columns),
        (1, group),
        scales.T,
        None if offset == "unknown" else zeros(),
        None if g_idx is None else column_order(layer, "g_idx", g_idx, group),
    )


def _check_bits(entries: Entries) -> None:
    bits = entries.values.get("bits")
    if isinstance(bits, int | float) and bits not in _WIDTHS:
        raise entries.unsupported(f"{bits}-bit GPTQ", "a checkpoint of 2, 3, 4 or 8 bits")


class Gptq(Layout):
    markers = ("qweight",)
    keys = """
        bits group_size sym desc_act dynamic extra_config format checkpoint_format is_marlin_format
        pack_dtype
        """

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        layout = entries.get(str, "checkpoint_format", "format", default="gptq").lower()
        if entries.values.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise entries.unsupported(f"GPTQ's {layout} layout", "the gptq or gptq_v2 layout")
        if (words := entries.get(str, "pack_dtype", default="int32")) != "int32":
            raise entries.unsupported(f"codes packed into {words}", "pack_dtype int32")
        self._is_v1 = layout == "gptq"
        if not entries.child("dynamic").values:
            _check_bits(entries)

    def file_stems(self) -> list[str]:
        bits, group = self.entries.need(int, "bits"), self.entries.need(int, "group_size")
        named = self.entries.get(str, "model_file_base_name")
        return ["model", *([named] if named else []), f"gptq_model-{bits}bit-{group}g"]

    def read(self, layer: Layer) -> Reader:
        entries = self.entries_for(layer)
        _check_bits(entries)
        return read_gptq(layer, entries, version_1(entries) if self._is_v1 else None, self.notes)
