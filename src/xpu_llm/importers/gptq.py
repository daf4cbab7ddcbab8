"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it: each word holds codes of one output."""

import re

from torch import Tensor, nn

from ..checkpoints.repository import Entries
from .layout import (
    WORDS,
    Layout,
    Quantized,
    column_order,
    count,
    group_size,
    unpacked,
)
from .stored import FLOATS, Layer

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}
_LOST_ZEROS = (
    "some GPTQ zero points are 0, which AutoGPTQ's packing lets overwrite their neighbours: they "
    "are read as stored, and a gptq_v2 checkpoint may be more accurate"
)


class Gptq(Layout):
    markers = ("qweight",)
    keys = """
        bits group_size sym desc_act dynamic format checkpoint_format is_marlin_format pack_dtype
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
        self._borrows = _borrows(entries)
        if not entries.child("dynamic").values:
            _bits(entries)

    def file_stems(self) -> list[str]:
        bits, group = self.entries.need(int, "bits"), self.entries.need(int, "group_size")
        named = self.entries.get(str, "model_file_base_name")
        return ["model", *([named] if named else []), f"gptq_model-{bits}bit-{group}g"]

    def _zeros(self, words: Tensor, bits: int, rows: int) -> Tensor:
        """Version 1 stores one less than each zero point, and its writers differ at 0."""
        if not self._is_v1:
            return unpacked(words, bits, rows)
        if self._borrows:
            return unpacked(words + _ONE_IN_EACH_CODE[bits], bits, rows)
        zeros = unpacked(words, bits, rows) + 1 & 2**bits - 1
        if not zeros.all():
            self.notes.append(_LOST_ZEROS)
        return zeros

    def read(self, layer: Layer) -> Quantized:
        if isinstance(layer.module, nn.Embedding):
            raise layer.unsupported("is an embedding in GPTQ's layout")
        entries, (rows, columns) = self.entries_for(layer), layer.shape
        bits, group = _bits(entries), group_size(entries, "group_size") or columns
        groups, per_word = count(columns, group), 32 // bits
        words = layer.take("qweight", WORDS, (count(columns, per_word), rows))
        zero_words = layer.take("qzeros", WORDS, (groups, count(rows, per_word)))
        scales = layer.take("scales", FLOATS, (groups, rows))
        is_ordered = layer.peek("g_idx") is not None or (
            entries.get(bool, "desc_act") and groups > 1
        )

        def zeros() -> Tensor:
            found = self._zeros(zero_words, bits, rows).T
            # What a wrong version looks like, which would shift every weight by a step.
            if entries.get(bool, "sym") and 2 ** (bits - 1) != found.min() == found.max():
                raise layer.damaged(
                    "qzeros",
                    f"gives symmetric weights the zero point {int(found.min())}, so "
                    f"checkpoint_format in {entries.file.name} may name the wrong GPTQ version",
                )
            return found

        return Quantized(
            f"sym_int{bits}",
            lambda some: unpacked(words[:, some].T, bits, columns),
            (1, group),
            scales.T,
            zeros,
            column_order(layer, "g_idx", group) if is_ordered else None,
        )


def _borrows(entries: Entries) -> bool:
    """Whether the writer subtracted from whole words, so that a 0 borrowed from its neighbour."""
    version = str(entries.values.get("autoround_version") or "")
    if version or entries.values.get("provider") == "auto-round":
        # Until 0.13, AutoRound packed as AutoGPTQ does.
        return not re.match(r"0\.(\d|1[0-2])\b", version)
    return "gptqmodel" in str(entries.child("meta").values.get("quantizer")).lower()


def _bits(entries: Entries) -> int:
    bits = entries.values.get("bits")
    if isinstance(bits, int | float) and bits not in (4, 8):
        raise entries.unsupported(f"{bits}-bit GPTQ", "a 4-bit or 8-bit checkpoint")
    return int(entries.need(int, "bits"))
