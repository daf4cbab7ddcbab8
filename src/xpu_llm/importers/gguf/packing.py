"""Packs rows of a GGUF file's tensors as one matrix or stack, a slab at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ...quant.formats import FORMATS, Format
from ...quant.levels import Integers, Table
from ...quant.matrix import PackedMatrix
from ...quant.stack import ExpertStack
from ...quant.tiles import TileFormat
from .blocks import Array
from .header import Stored
from .tensors import _decoded, _finite, _packed, _read_rows, _slabs, format_for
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


def _keeps_codes(view: View) -> bool:
    if not isinstance(view, Rows):
        return False
    columns = view.columns
    is_permuted = columns is None or len(columns) == view.parts[0].shape[-1]
    return is_permuted or _block_order(view) is not None


def format_of(view: View) -> Format:
    """A weight has one format. For parts of several types, it is one that holds them all.

    Failing that, it has two bits more than those it does not hold, so its rounding adds little.
    """
    kinds = {each.type for each in view.parts}
    if len(kinds) == 1 and (_keeps_codes(view) or kinds <= _FLOATS):
        return format_for(kinds.pop())
    if kinds & _FLOATS:
        return FORMATS["fp16"]
    own = [format_for(kind) for kind in sorted(kinds)]
    if not _keeps_codes(view):
        return _COMMON[-1]
    exact = (wide for wide in own + _COMMON if all(_holds(wide, each) for each in own))
    close = (
        wide
        for wide in _COMMON
        if all(_holds(wide, each) or wide.bits >= each.bits + 2 for each in own)
    )
    return next(exact, None) or next(close, _COMMON[-1])


def is_exact(view: View) -> bool:
    """Apart from what `notes_on` says of a type."""
    format, kinds = format_of(view), {each.type for each in view.parts}
    if not _keeps_codes(view):
        return len(kinds) == 1 and kinds <= _FLOATS
    return all(kind != Type.F32 and _holds(format, format_for(kind)) for kind in kinds)


def _raw(stored: Stored, rows: Array) -> Array:
    with stored.path.open("rb") as file:
        return _read_rows(file, stored, slice(0, len(rows)), rows)


def _in_format(stored: Stored, raw: Array, format: Format) -> dict[str, Tensor]:
    """The rows' codes and fields, or their values for a float format."""
    if not isinstance(format, TileFormat):
        return {"codes": _finite(stored, _decoded(stored, raw).to(format.stored_dtype))}
    own, columns = format_for(stored.type), stored.shape[-1]
    if isinstance(own, TileFormat) and _holds(format, own):
        codes, fields = own.unpack(_packed(stored, raw, own), columns)
        codes = codes if own == format else format.levels.codes_for(own.levels.of(codes))
    else:
        codes, fields = format.quantize(_decoded(stored, raw))
    return {"codes": codes[:, :columns], **fields}


def _slab(parts: Sequence[Stored], rows: Array, blocks: Array | None, format: Format) -> Tensor:
    starts = np.cumsum([0, *(each.rows for each in parts)])
    owners = np.searchsorted(starts, rows, "right") - 1
    read = [(parts[i], _raw(parts[i], rows[owners == i] - starts[i])) for i in np.unique(owners)]
    back = owners.argsort(kind="stable").argsort()
    first, raw = read[0]
    if all(each.type != Type.F32 and format_for(each.type) == format for each, _ in read) and (
        len({each.type for each, _ in read}) == 1
    ):
        raw = raw if len(read) == 1 else np.concatenate([each for _, each in read])[back]
        if blocks is not None:
            weights, size = GGML_QUANT_SIZES[first.type]
            raw = raw.reshape(len(raw), -1, size).take(blocks, 1).reshape(len(raw), -1)
            first = replace(first, shape=(first.rows, len(blocks) * weights))
        return _packed(first, raw, format)
    converted = [(_in_format(each, raw, format), len(raw)) for each, raw in read]
    fields = {
        name: torch.cat([each[name][:count] for each, count in converted])[torch.from_numpy(back)]
        for name in converted[0][0]
    }
    codes = fields.pop("codes")
    return format.pack(codes, fields) if isinstance(format, TileFormat) else codes


def _fill(matrix: PackedMatrix, view: Rows) -> None:
    format, blocks = matrix.format, _block_order(view)
    # Not `segment`, which would check a permutation that is yet to come.
    shape = format.stored_shape(matrix.rows, matrix.columns)
    tiles = matrix.data.view(-1)[: int(np.prod(shape))].view(shape)
    for where in _slabs(replace(view.parts[0], shape=view.shape), format.group_rows):
        rows = np.arange(where.start, where.stop) if view.order is None else view.order[where]
        slab = _slab(view.parts, rows, blocks, format)
        tiles[where.start // format.group_rows :][: len(slab)] = slab


def read_packed(view: View) -> PackedMatrix | ExpertStack:
    """For a view with two axes, or for a stack, whose parts are not all F32."""
    format = format_of(view)
    if not (isinstance(view, Rows) and _keeps_codes(view)):
        rows, columns = view.shape
        return PackedMatrix(format.encode(view.floats()), format, rows, columns, "auto")
    if view.is_stack:
        count, rows, columns = view.shape
        stack = ExpertStack.empty(format, count, rows, columns, "auto", _CPU)
        for index in range(count):
            _fill(stack.expert(index), view.entry(index))
        return stack
    # Columns that part the blocks of codes stay in the file's order, and the inputs follow them.
    order = view.columns if _block_order(view) is None else None
    extras = () if order is None else ("column_scale", "permutation")
    rows, columns = view.shape
    matrix = PackedMatrix.empty(format, rows, columns, "auto", _CPU, extras)
    if order is not None:
        matrix.extra("column_scale").fill_(1)
        matrix.extra("permutation").copy_(torch.from_numpy(order.argsort()))
    _fill(matrix, view)
    return matrix
