"""Quantized formats, which store tiles of 16 rows. docs/checkpoint-format.md has the layouts."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.ops import BLOCK, TILE_ROWS
from ..backends.search import divided
from .levels import Floats, Levels
from .scalings import Fields, Scaling, Slot, reinterpreted

_LOW_NIBBLES = 0x0F0F0F0F
_LOWEST_BITS = 0x11111111
# A lookup copies a whole tile for each id, so it takes this many at a time.
_IDS_AT_ONCE = 64


@dataclass(frozen=True)
class TileFormat:
    name: str
    bits: int
    """Of a code. `bytes_per_weight` counts the scales too."""
    levels: Levels = field(compare=False, repr=False)
    scaling: Scaling = field(compare=False, repr=False)
    stored_dtype = torch.uint8
    group_rows = TILE_ROWS
    is_rotated = False

    @property
    def _block(self) -> tuple[Slot, ...]:
        return Slot(torch.int32, self.bits), *self.scaling.trailer

    def _row_bytes(self, blocks: int) -> int:
        headers = -(-blocks // self.scaling.super_block)
        return headers * _size(self.scaling.header) + blocks * _size(self._block)

    @property
    def bytes_per_weight(self) -> float:
        blocks = self.scaling.super_block
        return self._row_bytes(blocks) / (TILE_ROWS * BLOCK * blocks)

    @property
    def largest(self) -> float:
        if isinstance(self.levels, Floats):
            return torch.finfo(torch.float32).max / 2
        return self.scaling.largest * max(1, -self.levels.low)

    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        tiles, blocks = -(-rows // TILE_ROWS), -(-columns // BLOCK)
        if self.scaling.header:
            return tiles, 1, self._row_bytes(blocks)
        return tiles, blocks, self._row_bytes(1)

    def _padded_width(self, columns: int) -> int:
        return columns + -columns % (self.scaling.super_block * BLOCK)

    def _in_groups(self, weight: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor]:
        columns = weight.shape[1]
        padded, group = self._padded_width(columns), self.scaling.group

        def in_groups(matrix: Tensor) -> Tensor:
            return _padded(matrix.float(), len(matrix), padded).unflatten(1, (-1, group))

        importance = weight.new_ones(columns) if importance is None else importance
        return in_groups(weight), in_groups(importance[None])[0]

    def quantize(self, weight: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Fields]:
        """Codes and fields for `pack`. `importance` weighs each column's squared errors."""
        x, importance = self._in_groups(weight, importance)
        fields = self.scaling.fit(x, importance, self.levels)
        scale, minimum = self.scaling.terms(fields)
        x = divided(x if minimum is None else x - minimum[..., None], scale[..., None])
        return self.levels.codes_for(x).flatten(1)[:, : weight.shape[1]], fields

    def encode(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        return self.pack(*self.quantize(weight, importance))

    def pack(self, codes: Tensor, fields: Fields) -> Tensor:
        """Lay out uint8 [row, column] codes, and the fields that `scaling.fields` describes."""
        shape = self.stored_shape(*codes.shape)
        rows, columns = shape[0] * TILE_ROWS, self._padded_width(codes.shape[1])
        whole = {}
        for name, (dtype, group) in self.scaling.fields.items():
            given = fields[name]
            needed = -(-codes.shape[1] // group)
            if given.dtype != dtype or len(given) != len(codes) or given.shape[1] < needed:
                raise ValueError(
                    f"{self.name} needs its {name} as {dtype} {[len(codes), needed]}, not "
                    f"{given.dtype} {list(given.shape)}."
                )
            whole[name] = _padded(given, rows, columns // group)
        words, *slots = self._to_slots(_padded(codes, rows, columns), whole)
        in_header = len(self.scaling.header)
        data = torch.cat([_interleaved(each) for each in [words, *slots[in_header:]]], -1)
        if in_header:
            super_blocks = data.unflatten(1, (-1, self.scaling.super_block)).flatten(2)
            data = torch.cat([*map(_interleaved, slots[:in_header]), super_blocks], -1)
        return data.flatten(1)[:, : shape[1] * shape[2]].contiguous().view(shape)

    def unpack(
        self, data: Tensor, columns: int, lanes: Tensor | None = None
    ) -> tuple[Tensor, Fields]:
        """The inverse of `pack`, in whole super-blocks. `lanes` picks one row of each tile."""
        scaling = self.scaling
        blocks = self._padded_width(columns) // BLOCK
        super_blocks = _padded(data.flatten(1), len(data), self._row_bytes(blocks))
        super_blocks = super_blocks.unflatten(1, (blocks // scaling.super_block, -1))
        header_size = _size(scaling.header)
        header = _read_slots(super_blocks[..., :header_size], scaling.header, lanes)
        body = super_blocks[..., header_size:].unflatten(2, (scaling.super_block, -1)).flatten(1, 2)
        words, *trailer = _read_slots(body, self._block, lanes)
        return self._from_slots(words, [*header, *trailer])

    def _to_slots(self, codes: Tensor, fields: Fields) -> list[Tensor]:
        return [_pack_codes(codes, self.bits), *self.scaling.to_slots(fields)]

    def _from_slots(self, words: Tensor, slots: list[Tensor]) -> tuple[Tensor, Fields]:
        return _unpack_codes(words, self.bits), self.scaling.from_slots(slots)

    def _levels_of(self, codes: Tensor, fields: Fields) -> Tensor:
        return self.levels.of(codes)

    def _values(self, codes: Tensor, fields: Fields, columns: int) -> Tensor:
        scale, minimum = self.scaling.terms(fields)
        values = self._levels_of(codes, fields).unflatten(1, (-1, self.scaling.group))
        values *= scale[..., None]
        if minimum is not None:
            values += minimum[..., None]
        return values.flatten(1)[:, :columns]

    def decode(self, data: Tensor, columns: int) -> Tensor:
        return self._values(*self.unpack(data, columns), columns)

    def decode_rows(self, data: Tensor, rows: Tensor, columns: int) -> Tensor:
        parts = (
            self.unpack(data[some // TILE_ROWS], columns, some % TILE_ROWS)
            for some in rows.split(_IDS_AT_ONCE)
        )
        return torch.cat([self._values(*part, columns) for part in parts])


def _size(slots: tuple[Slot, ...]) -> int:
    return sum(TILE_ROWS * slot.count * slot.dtype.itemsize for slot in slots)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    if matrix.dtype == torch.float8_e4m3fn:
        return _padded(matrix.view(torch.uint8), rows, columns).view(matrix.dtype)
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix)))


def _interleaved(slot: Tensor) -> Tensor:
    """From [row, unit, count] values to [tile, unit, byte], where the 16 rows alternate."""
    lanes_last = slot.unflatten(0, (-1, TILE_ROWS)).permute(0, 2, 3, 1)
    return reinterpreted(lanes_last, torch.uint8).flatten(2)


def _read_slots(data: Tensor, slots: tuple[Slot, ...], lanes: Tensor | None) -> list[Tensor]:
    found = []
    for slot, part in zip(slots, data.split([_size((s,)) for s in slots], -1), strict=False):
        values = reinterpreted(part, slot.dtype)
        values = values.unflatten(2, (slot.count, TILE_ROWS)).permute(0, 3, 1, 2)
        if lanes is None:
            found.append(values.flatten(0, 1))
        else:
            found.append(values[torch.arange(len(lanes), device=lanes.device), lanes])
    return found


def _places(bits: int, device: torch.device) -> tuple[Tensor, int]:
    """For quads that share a word, with `bits` of each code: each one's shift, and their mask."""
    return torch.arange(0, 8, bits, dtype=torch.int32, device=device), (2**bits - 1) * 0x01010101


def _in_planes(quads: Tensor, bits: int) -> Tensor:
    shifts, mask = _places(bits, quads.device)
    return ((quads & mask).unflatten(2, (bits, -1)) << shifts).sum(-1, dtype=torch.int32)


def _from_planes(words: Tensor) -> Tensor:
    shifts, mask = _places(words.shape[2], words.device)
    return (words[..., None] >> shifts & mask).flatten(2)


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    """[row, block, bits] words. Four neighbouring codes, a quad, always move together."""
    quads = reinterpreted(codes, torch.int32).unflatten(1, (-1, BLOCK // 4))
    if bits == 8:
        return quads
    if bits == 2:
        return _in_planes(quads, 2)
    low = quads if bits <= 4 else quads & _LOW_NIBBLES
    words = low[..., 0::2] | low[..., 1::2] << 4
    if bits == 3:
        # The fourth word's codes go into the top bits of the other words' nibbles.
        spread = [words[..., i] | (words[..., 3] >> i & _LOWEST_BITS) << 3 for i in range(3)]
        return torch.stack(spread, -1)
    return words if bits == 4 else torch.cat([words, _in_planes(quads >> 4, bits - 4)], -1)


def _unpack_codes(words: Tensor, bits: int) -> Tensor:
    quads = _from_planes(words) if bits == 2 else words
    if bits == 3:
        a, b, c = (words >> 3 & _LOWEST_BITS).split(1, -1)
        words = torch.cat([words & 7 * _LOWEST_BITS, a | b << 1 | c << 2], -1)
    if 2 < bits < 8:
        quads = torch.stack([words[..., :4], words[..., :4] >> 4], -1).flatten(2) & _LOW_NIBBLES
    if 4 < bits < 8:
        quads |= _from_planes(words[..., 4:]) << 4
    return reinterpreted(quads, torch.uint8).flatten(1)
