"""Reads the tensors of a GGUF file, a slab of rows at a time.

The file is read rather than mapped, as mapped pages would count as the process's memory.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from io import BufferedReader

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ...quant.formats import FORMATS, Format
from ...quant.tiles import TileFormat
from .blocks import EXACT, REPACKED, Array
from .header import Stored, damaged, unsupported

_HALVES = {Type.F16: "fp16", Type.BF16: "bf16"}
_UNREMARKABLE_GROWTH = 1.05
# With fewer, calls cost more than moving the bytes. With more, freed temporaries swell the heap.
_SLAB_ELEMENTS = 1 << 19


@cache
def _can_decode(kind: Type) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def check_type(stored: Stored) -> None:
    if not _can_decode(stored.type):
        raise unsupported(
            stored.path,
            f"{stored.name} has the tensor type {stored.type.name}",
            "Use a file of another type, such as Q4_K_M",
        )


def _bytes_per_weight(kind: Type) -> float:
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return size / weights


def format_for(kind: Type) -> Format:
    if kind in REPACKED:
        return FORMATS[REPACKED[kind][0]]
    if kind in _HALVES:
        return FORMATS[_HALVES[kind]]
    # With two more bits, the second rounding adds little to the first.
    bits = 8 * _bytes_per_weight(kind)
    name = "q4_k" if bits < 3 else "q5_k" if bits < 4 else "q6_k" if bits < 5 else "sym_int8"
    return FORMATS[name]


def notes_on(packed: Iterable[Stored]) -> list[str]:
    notes = []
    for kind, count in Counter(each.type for each in packed).items():
        format, is_exact = format_for(kind), kind in EXACT or kind in _HALVES
        growth = format.bytes_per_weight / _bytes_per_weight(kind)
        if not is_exact or growth > _UNREMARKABLE_GROWTH:
            notes.append(
                f"{'widened' if is_exact else 'requantized'} from {kind.name} to {format.name}, "
                f"which takes {growth:.2f} times the memory and "
                f"{'keeps the values' if is_exact else 'changes the values slightly'}: {count} of "
                "the file's tensors"
            )
    return notes


def slabs(stored: Stored, group_rows: int = 1) -> list[slice]:
    step = max(1, _SLAB_ELEMENTS // (stored.shape[-1] * group_rows)) * group_rows
    return [slice(first, min(first + step, stored.rows)) for first in range(0, stored.rows, step)]


def read_rows(file: BufferedReader, stored: Stored, rows: slice, order: Array | None) -> Array:
    """uint8 [row, byte]. Blocks never cross rows, so rows can be reordered as they are."""
    if order is not None:
        first, last = int(order[rows].min()), int(order[rows].max())
        return read_rows(file, stored, slice(first, last + 1), None)[order[rows] - first]
    raw = np.empty((rows.stop - rows.start, stored.row_bytes), np.uint8)
    file.seek(stored.offset + rows.start * stored.row_bytes)
    if file.readinto(raw.data) != raw.size:
        raise damaged(stored.path, f"it ends within {stored.name}")
    return raw


def finite(stored: Stored, values: Tensor) -> Tensor:
    if values.is_floating_point() and not all(map(torch.isfinite, values.aminmax())):
        raise damaged(stored.path, f"{stored.name} holds NaN or infinity")
    return values


def decoded(stored: Stored, raw: Array) -> Tensor:
    with np.errstate(all="ignore"):
        return finite(stored, torch.from_numpy(gguf.dequantize(raw, stored.type)))


def repacked(stored: Stored, raw: Array, format: Format) -> Tensor:
    if not isinstance(format, TileFormat):
        return finite(stored, torch.from_numpy(raw).view(format.stored_dtype))
    if stored.type not in REPACKED:
        values = decoded(stored, raw)
        if values.abs().amax() > format.largest:
            raise damaged(stored.path, f"{stored.name} holds values above {format.largest:g}")
        return format.encode(values)
    blocks = raw.reshape(len(raw), -1, gguf.GGML_QUANT_SIZES[stored.type][1])
    with np.errstate(all="ignore"):
        codes, fields = REPACKED[stored.type][1](blocks)

    def by_row(part: Array) -> Tensor:
        return torch.from_numpy(part.reshape(len(raw), -1))

    layout = format.scaling.fields
    ours = {name: by_row(part).view(layout[name][0]) for name, part in fields.items()}
    scale, minimum = format.scaling.terms(ours)
    finite(stored, scale * format.levels.high + (0 if minimum is None else minimum))
    return format.pack(by_row(codes), ours)


def read_floats(stored: Stored) -> Tensor:
    """In float32, which holds the values of every type."""
    values = torch.empty(stored.rows, stored.shape[-1], dtype=torch.float32, device="cpu")
    with stored.path.open("rb") as file:
        for where in slabs(stored):
            values[where] = decoded(stored, read_rows(file, stored, where, None))
    return values.view(stored.shape)
