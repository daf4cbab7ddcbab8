"""AutoRound's own export, which borrows the packings of other tools."""

import re

from ..checkpoints.repository import Entries
from .awq import awq_group, read_awq
from .gptq import read_gptq, version_1
from .layout import Layout, block_size
from .quantized import Reader
from .small_floats import MX_BLOCK, read_fp8, read_mxfp4, read_nvfp4
from .stored import Layer

# Early versions name a kernel after the packing.
_PACKINGS = {
    "gptq": r"auto|(auto_round:)?(auto_)?gptq(:\w+)?",
    "gptq_v2": r"auto_round(:(gptqmodel(:\w+)?|exllamav2|tritonv2|triton))?",
    "awq": r"(auto_round:)?(auto_)?awq(:\w+)?",
    "floats": r"auto_round:(llm_compressor|fp8|fp8_static)",
}
# For each kind of weight: its data types, and its widths.
_KINDS = {
    "int": (r"int(_sym|_asym)?", range(2, 9)),
    "mx": (r"mx_fp(4(e2m1)?|8(e4m3|e5m2)?)?(_rceil)?", (4, 8)),
    "nv": (r"nv_fp(4(_with_static_gs)?)?", (4,)),
    "fp8": (r"fp(8(_sym)?)?", (8,)),
}


def _kind(entries: Entries) -> str:
    name, bits = entries.get(str, "data_type", default="int"), entries.need(int, "bits")
    for kind, (names, widths) in _KINDS.items():
        if re.fullmatch(names, name) and bits in widths:
            return kind
    raise entries.unsupported(f"{bits}-bit {name} weights", "integers, FP8, MXFP4 or NVFP4")


def _fp8_block(entries: Entries, layer: Layer) -> tuple[int, int]:
    if isinstance(entries.values.get("group_size"), list):
        return block_size(entries, "group_size")
    size = entries.need(int, "group_size")
    return layer.shape if size == 0 else (1, size if size > 0 else layer.shape[1])


class AutoRound(Layout):
    markers = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
    keys = "bits group_size sym packing_format extra_config fmt weight_block_size"

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        name = entries.get(str, "packing_format", "backend", default="auto")
        self._packing = next((k for k, each in _PACKINGS.items() if re.fullmatch(each, name)), "")
        if not self._packing:
            raise entries.unsupported(f"the {name} packing", "AutoRound's default export")
        if entries.need(int, "bits") < 16 and _kind(entries) == "int" and self._packing == "awq":
            awq_group(entries)

    def read(self, layer: Layer) -> Reader:
        entries = self.entries_for(layer)
        match _kind(entries), self._packing:
            case "int", "awq":
                return read_awq(layer, entries)
            case "int", "gptq" | "gptq_v2" as packing:
                offset = version_1(entries, is_autoround=True) if packing == "gptq" else None
                return read_gptq(layer, entries, offset, self.notes)
            case "int", _:
                raise layer.unsupported("holds integers in a packing for floats")
            case "nv", _:
                return read_nvfp4(layer)
            case "mx", _ if entries.need(int, "bits") == 4:
                return read_mxfp4(layer)
            case kind, _:
                block = MX_BLOCK if kind == "mx" else _fp8_block(entries, layer)
        return read_fp8(layer, layer.marker, block)
