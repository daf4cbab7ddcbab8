"""Takes some rows and columns out of a packed matrix, with the very values that they have."""

from torch import Tensor

from ..backends.ops import BLOCK, TILE_ROWS
from .formats import Format
from .matrix import PackedMatrix
from .tiles import TileFormat


def column_unit(format: Format | None) -> int:
    """A cut between columns has to fall on a multiple of this."""
    return format.scaling.super_block * BLOCK if isinstance(format, TileFormat) else 1


def cut(matrix: PackedMatrix, rows: Tensor, columns: range) -> PackedMatrix:
    """`columns` start at a multiple of `column_unit`, and are all, if there is a permutation."""
    format, whole = matrix.format, matrix.segment()
    kept = slice(columns.start, columns.stop)
    part = PackedMatrix.empty(
        format, len(rows), len(columns), matrix.backend, matrix.data.device, matrix.extras
    )
    for name in matrix.extras:
        part.extra(name).copy_(matrix.extra(name)[kept])
    for where, slab in part.slabs():
        if not isinstance(format, TileFormat):
            slab.copy_(whole.data[:, kept][rows[where]])
            continue
        tiles, places = (rows[where] // TILE_ROWS).unique(return_inverse=True)
        codes, fields = format.unpack(whole.data[tiles], matrix.columns)
        picked = places * TILE_ROWS + rows[where] % TILE_ROWS
        for name, (_, group) in format.scaling.fields.items():
            fields[name] = fields[name][picked, kept.start // group : -(-kept.stop // group)]
        slab.copy_(format.pack(codes[picked, kept], fields))
    return part
