"""Packs rows of a GGUF file's tensors as one matrix or stack, a slab at a time."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ...quant.formats import FORMATS, Format
from ...quant.levels import Integers, Table
from ...quant.matrix import PackedMatrix
from ...quant.scalings import Fields
from ...quant.stack import ExpertStack
from ...quant.tiles import TileFormat
from .blocks import Array
from .header import Stored
from .tensors import decoded, finite, format_for, read_rows, repacked, slabs
from .views import Rows, View

_CPU = torch.device("cpu")
_FLOATS = {Type.F32, Type.F16, Type.BF16}
_COMMON = [FORMATS[name] for name in ("q4_k", "q5_k", "q6_k", "sym_int8")]


def _holds(wide: Format, narrow: Format) -> bool:
    """Whether `wide` has the same scales, and all of the levels."""
    if wide == narrow or not (isinstance(wide, TileFormat) and isinstance(narrow, TileFormat)):
        return wide == narrow
    return (
        type(wide.scaling) is type(narrow.scaling)
        and wide.scaling.fields == narrow.scaling.fields
        and isinstance(wide.levels, Integers)
        and isinstance(narrow.levels, Integers | Table)
        and wide.levels.low <= narrow.levels.low
        and wide.levels.high >= narrow.levels.high
    )


def _block_order(rows: Rows) -> Array | None:
    """The blocks that its columns are, if they are whole ones."""
    size = GGML_QUANT_SIZES[rows.parts[0].type][0]
    if rows.columns is None or len(rows.columns) % size:
        return None
    blocks = rows.columns[::size] // size
    is_whole = np.array_equal(rows.columns.reshape(-1, size), blocks[:, None] * size + range(size))
    return blocks if is_whole else None


def _is_a_choice(view: View) -> bool:
    """Whether it can be packed a slab at a time."""
    if not isinstance(view, Rows):
        return False
    is_permuted = view.columns is None or len(view.columns) == view.parts[0].shape[-1]
    return is_permuted or _block_order(view) is not None


def _has_own_factors(view: View) -> bool:
    """Whether its parts have factors that one column scale cannot stand for."""
    if not isinstance(view, Rows) or view.factors is None:
        return False
    return (view.factors != view.factors[0]).any() or any(p.type in _FLOATS for p in view.parts)


def format_of(view: View) -> Format:
    """A weight has one format. For parts of several types, it is one that holds them all.

    Failing that, it has two bits more than those it does not hold, so its rounding adds little.
    """
    kinds = sorted({each.type for each in view.parts})
    if _FLOATS.intersection(kinds):
        return format_for(kinds[0]) if len(kinds) == 1 else FORMATS["fp16"]
    if not _is_a_choice(view):
        return _COMMON[-1]
    own, is_scaled = [format_for(kind) for kind in kinds], _has_own_factors(view)

    def holds(wide: Format, narrow: Format) -> bool:
        return not is_scaled and _holds(wide, narrow)

    exact = [wide for wide in own + _COMMON if all(holds(wide, each) for each in own)]
    close = [w for w in _COMMON if all(holds(w, each) or w.bits >= each.bits + 2 for each in own)]
    return (exact or close or _COMMON[-1:])[0]


def is_exact(view: View) -> bool:
    """Apart from what `notes_on` says of a type."""
    format, kinds = format_of(view), {each.type for each in view.parts}
    if _has_own_factors(view) or not (_is_a_choice(view) or kinds <= _FLOATS):
        return False
    return all(kind != Type.F32 and _holds(format, format_for(kind)) for kind in kinds)


def _raw(stored: Stored, rows: Array) -> Array:
    with stored.path.open("rb") as file:
        return read_rows(file, stored, slice(0, len(rows)), rows)


def _in_format(stored: Stored, raw: Array, format: Format, factor: float | None) -> Fields:
    """The rows' codes and fields, or their values for a float format."""
    own, columns = format_for(stored.type), stored.shape[-1]
    if not isinstance(format, TileFormat):
        values = decoded(stored, raw) * (factor or 1)
        return {"codes": finite(stored, values.to(format.stored_dtype))}
    if isinstance(own, TileFormat) and _holds(format, own) and factor is None:
        codes, fields = own.unpack(repacked(stored, raw, own), columns)
        codes = codes if own == format else format.levels.codes_for(own.levels.of(codes))
    else:
        codes, fields = format.quantize(decoded(stored, raw) * (factor or 1))
    return {
        name: each[: len(raw)] for name, each in {"codes": codes[:, :columns], **fields}.items()
    }


def _slab(view: Rows, rows: Array, format: Format, factors: Array | None) -> Tensor:
    parts, blocks = view.parts, _block_order(view)
    starts = np.cumsum([0, *(each.rows for each in parts)])
    owners = np.searchsorted(starts, rows, "right") - 1
    read = {i: _raw(parts[i], rows[owners == i] - starts[i]) for i in np.unique(owners).tolist()}
    back = owners.argsort(kind="stable").argsort()
    if blocks is not None:
        weights, size = GGML_QUANT_SIZES[parts[0].type]
        parts = (replace(parts[0], shape=(parts[0].rows, len(blocks) * weights)),)
        read[0] = read[0].reshape(len(rows), -1, size).take(blocks, 1).reshape(len(rows), -1)
    first = parts[min(read)]
    is_of_one_type = all(parts[i].type == first.type != Type.F32 for i in read)
    if is_of_one_type and factors is None and format_for(first.type) == format:
        return repacked(first, np.concatenate([*read.values()])[back], format)
    converted = [
        _in_format(parts[i], raw, format, None if factors is None else float(factors[i, 0]))
        for i, raw in read.items()
    ]
    fields = {name: torch.cat([each[name] for each in converted])[back] for name in converted[0]}
    codes = fields.pop("codes")
    return format.pack(codes, fields) if isinstance(format, TileFormat) else codes


def _fill(matrix: PackedMatrix, view: Rows, is_scaled: bool) -> None:
    format, factors = matrix.format, view.factors if is_scaled else None
    if matrix.extras:
        scale = 1 if is_scaled or view.factors is None else float(view.factors[0, 0])
        matrix.extra("column_scale").fill_(scale)
    tiles = matrix.segment().data
    for where in slabs(replace(view.parts[0], shape=view.shape), format.group_rows):
        rows = np.arange(where.start, where.stop) if view.order is None else view.order[where]
        slab = _slab(view, rows, format, factors)
        tiles[where.start // format.group_rows :][: len(slab)] = slab


def _permutation(view: View) -> Array | None:
    """Columns that part the blocks of codes stay in the file's order, and the inputs follow."""
    if isinstance(view, Rows) and _is_a_choice(view) and _block_order(view) is None:
        return None if view.columns is None else view.columns.argsort()
    return None


def empty_for(view: View, device: torch.device) -> PackedMatrix | ExpertStack:
    """For a view with two axes, or for a stack, whose parts are not all F32."""
    extras = []
    if _permutation(view) is not None:
        extras = ["column_scale", "permutation"]
    elif isinstance(view, Rows) and view.factors is not None and not _has_own_factors(view):
        extras = ["column_scale"] * _is_a_choice(view)
    kind: Any = PackedMatrix if len(view.shape) == 2 else ExpertStack
    return kind.empty(format_of(view), *view.shape, "auto", device, extras)


def read_packed(view: View) -> PackedMatrix | ExpertStack:
    packed, is_scaled = empty_for(view, _CPU), _has_own_factors(view)
    if not (isinstance(view, Rows) and _is_a_choice(view)):
        packed.data.copy_(packed.format.encode(view.floats()))
    elif isinstance(packed, ExpertStack):
        for index in range(packed.count):
            _fill(packed.expert(index), view.entry(index), is_scaled)
    else:
        if (permutation := _permutation(view)) is not None:
            packed.extra("permutation").copy_(torch.from_numpy(permutation))
        _fill(packed, view, is_scaled)
    return packed
