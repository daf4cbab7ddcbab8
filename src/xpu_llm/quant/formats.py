"""The table of weight formats. docs/checkpoint-format.md describes each layout."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.ops import BLOCK, TILE_ROWS
from ..errors import choose

_SCALE_BYTES = 2 * TILE_ROWS


@dataclass(frozen=True)
class FloatFormat:
    """A plain row-major matrix."""

    name: str
    stored_dtype: torch.dtype
    group_rows = 1

    @property
    def bits(self) -> int:
        return 8 * self.stored_dtype.itemsize

    @property
    def bytes_per_weight(self) -> float:
        return self.stored_dtype.itemsize

    @property
    def largest(self) -> float:
        return torch.finfo(self.stored_dtype).max

    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return rows, columns

    def encode(self, weight: Tensor) -> Tensor:
        return weight.to(self.stored_dtype)

    def decode(self, data: Tensor, columns: int) -> Tensor:
        return data.float()

    def decode_rows(self, data: Tensor, rows: Tensor, columns: int) -> Tensor:
        return data[rows].float()


@dataclass(frozen=True)
class SymmetricFormat:
    """Tiles of 16 rows by 32 columns. A weight is `scale * (code - zero)`."""

    name: str
    bits: int
    stored_dtype = torch.uint8
    group_rows = TILE_ROWS

    @property
    def zero(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def tile_bytes(self) -> int:
        return TILE_ROWS * BLOCK * self.bits // 8 + _SCALE_BYTES

    @property
    def bytes_per_weight(self) -> float:
        return self.tile_bytes / (TILE_ROWS * BLOCK)

    @property
    def largest(self) -> float:
        return torch.finfo(torch.float16).max * self.zero

    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return -(-rows // TILE_ROWS), -(-columns // BLOCK), self.tile_bytes

    def encode(self, weight: Tensor) -> Tensor:
        rows, columns = weight.shape
        padded = F.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % TILE_ROWS))
        blocks = padded.reshape(-1, TILE_ROWS, padded.shape[1] // BLOCK, BLOCK)
        # The codes reach one step further down than up, so a signed scale gives that step to the
        # weight of the largest magnitude.
        low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
        scales = (torch.where(-low >= high, low, high) / -self.zero).half()
        steps = scales.float().masked_fill_(scales == 0, 1)
        codes = (blocks / steps).round_().add_(self.zero).clamp_(0, 2 * self.zero - 1)
        return self._pack(codes.to(torch.uint8), scales)

    def _pack(self, codes: Tensor, scales: Tensor) -> Tensor:
        """From [tile, row, block, 32] codes and [tile, row, block, 1] scales."""
        # Four neighbouring codes always move together, so handle them as one word.
        words = codes.contiguous().view(torch.int32)
        if self.bits == 4:
            words = words[..., 0::2] | words[..., 1::2] << 4
        code_bytes = words.permute(0, 2, 3, 1).flatten(2).contiguous().view(torch.uint8)
        scale_bytes = scales[..., 0].mT.contiguous().view(torch.uint8)
        return torch.cat([code_bytes, scale_bytes], -1)

    def _split(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the bytes as [tile, row, block, group, 4] and [tile, row, block, 2]."""
        codes = data[..., :-_SCALE_BYTES].unflatten(-1, (-1, TILE_ROWS, 4))
        scales = data[..., -_SCALE_BYTES:].unflatten(-1, (TILE_ROWS, 2))
        return codes.permute(0, 3, 1, 2, 4), scales.permute(0, 2, 1, 3)

    def _values(self, codes: Tensor, scale_bytes: Tensor, columns: int) -> Tensor:
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], -1)
        scales = scale_bytes.contiguous().view(torch.float16).float()
        values = codes.flatten(-2).float().sub_(self.zero).mul_(scales)
        return values.flatten(-2)[..., :columns]

    def decode(self, data: Tensor, columns: int) -> Tensor:
        return self._values(*self._split(data), columns).flatten(0, 1)

    def decode_rows(self, data: Tensor, rows: Tensor, columns: int) -> Tensor:
        codes, scales = self._split(data)
        where = rows // TILE_ROWS, rows % TILE_ROWS
        return self._values(codes[where], scales[where], columns)


Format = FloatFormat | SymmetricFormat

_TABLE: tuple[Format, ...] = (
    SymmetricFormat("sym_int4", 4),
    SymmetricFormat("sym_int8", 8),
    FloatFormat("fp16", torch.float16),
    FloatFormat("bf16", torch.bfloat16),
)
FORMATS = {format.name: format for format in _TABLE}

# How the kernels read a weight that was left as an ordinary parameter.
PLAIN_FORMATS: dict[torch.dtype, Format] = {
    torch.float32: FloatFormat("fp32", torch.float32),
    torch.float16: FORMATS["fp16"],
    torch.bfloat16: FORMATS["bf16"],
}


def get_format(name: object) -> Format:
    return FORMATS[choose("low-bit format", name, FORMATS)]


def vocabulary_format(format: Format) -> Format:
    """The format for embeddings and heads, which lose too much below 8 bits."""
    return format if format.bits >= 8 else FORMATS["sym_int8"]
