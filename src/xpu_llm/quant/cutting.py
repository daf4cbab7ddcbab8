"""Takes some rows and columns out of a packed matrix, with the very values that they have."""

import math
from typing import Any

import torch
from torch import Tensor

from ..backends.ops import BLOCK, TILE_ROWS
from .formats import Format
from .matrix import PackedMatrix
from .packed_data import PackedData
from .stack import ExpertStack
from .tiles import TileFormat


def column_unit(format: Format | None) -> int:
    """A cut between columns has to fall on a multiple of this."""
    return format.scaling.super_block * BLOCK if isinstance(format, TileFormat) else 1


def held_columns(own: range, columns: int, format: Format | None) -> range:
    """The whole blocks that `own` touches."""
    unit = column_unit(format)
    return range(own.start // unit * unit, min(-(-own.stop // unit) * unit, columns))


def cut(whole: PackedMatrix | ExpertStack, rows: Tensor, columns: range) -> PackedData:
    """`columns` start at a multiple of `column_unit`, and are all, if there is a permutation.

    A row below 0 becomes zeros.
    """
    sizes = *whole.sizes[:-2], len(rows), len(columns)
    kind: Any = type(whole)
    part = kind.empty(whole.format, *sizes, whole.backend, whole.data.device, whole.extras)
    if isinstance(whole, PackedMatrix):
        _fill(part, whole, rows, columns)
    else:
        for index in range(whole.count):
            _fill(part.expert(index), whole.expert(index), rows, columns)
    return part


def _fill(part: PackedMatrix, matrix: PackedMatrix, rows: Tensor, columns: range) -> None:
    format, whole = matrix.format, matrix.segment()
    kept = slice(columns.start, columns.stop)
    for name in matrix.extras:
        part.extra(name).copy_(matrix.extra(name)[kept])
    if isinstance(format, TileFormat) and (tiles := _whole_tiles(rows)) is not None:
        # A tile's bytes are in the order of its columns, so nothing has to be unpacked.
        target = part.segment().data.flatten(1)
        start = math.prod(format.stored_shape(1, columns.start))
        target.copy_(whole.data.flatten(1)[:, start : start + target.shape[1]][tiles])
        return
    for where, slab in part.slabs():
        some, is_blank = rows[where].clamp_min(0), (rows[where] < 0)[:, None].to(slab.device)
        if not isinstance(format, TileFormat):
            slab.copy_(whole.data[:, kept][some].masked_fill_(is_blank, 0))
            continue
        tiles, places = (some // TILE_ROWS).unique(return_inverse=True)
        codes, fields = format.unpack(whole.data[tiles], matrix.columns)
        picked = places * TILE_ROWS + some % TILE_ROWS
        for name, (_, group) in format.scaling.fields.items():
            field = fields[name][picked, kept.start // group : -(-kept.stop // group)]
            fields[name] = torch.where(is_blank, torch.zeros_like(field), field)
        # A rotated block's codes reach past the last column.
        stop = kept.stop + -kept.stop % BLOCK * format.is_rotated
        slab.copy_(format.pack(codes[picked, kept.start : stop], fields))


def _whole_tiles(rows: Tensor) -> Tensor | None:
    tiles = rows[::TILE_ROWS] // TILE_ROWS
    theirs = tiles[:, None] * TILE_ROWS + torch.arange(TILE_ROWS, device=rows.device)
    return tiles if rows.equal(theirs.flatten()) and rows.min() >= 0 else None
