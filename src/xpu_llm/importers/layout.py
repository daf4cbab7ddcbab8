"""What the reader of each quantization method provides, and the pieces that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..checkpoints.repository import Entries
from .known_keys import check_keys
from .stored import FLOATS, Layer

WORDS = (torch.int32,)
INDICES = (torch.int32, torch.int64)
FLOATS_ONLY = "activations and the KV cache are not quantized as the checkpoint describes"

_FP8_FORMATS = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}
# The bits that are all set in an infinity or a NaN.
_NOT_FINITE = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}
_SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu)


@dataclass
class Quantized:
    """A stored matrix, `scale * (code - zero)`. The callables put off reading the file."""

    format: str
    """Ours for these codes, if `zeros` are all in the middle of their range."""
    codes: Callable[[slice], Tensor]
    """uint8 [row, column], for a run of rows that starts at a multiple of 16."""
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    scales: Tensor
    """One for each block."""
    zeros: Callable[[], Tensor] | None = None
    """uint8, one for each block."""
    order: Tensor | None = None
    """The columns, in the order in which they form blocks."""
    input_divisors: Tensor | None = None


class Layout(ABC):
    """The constructor refuses a configuration that it cannot read, before any download."""

    markers: ClassVar[tuple[str, ...]]
    """A module that has one of these parts is quantized. Any other is stored as floats."""
    keys: ClassVar[str]
    """Those of the config that the reader acts on, or can do without, with spaces between."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries
        self.notes: list[str] = []
        check_keys(entries, self.keys)
        # GPTQModel's and AutoRound's settings for single modules.
        for overrides in map(entries.child, ("dynamic", "extra_config")):
            for pattern in overrides.values:
                check_keys(overrides.child(pattern), self.keys)
        if entries.values.get("activation") or entries.get(int, "act_bits", default=16) < 16:
            self.notes.append(FLOATS_ONLY)

    def entries_for(self, layer: Layer) -> Entries:
        """The first `dynamic` pattern that matches overrides the model's settings."""
        dynamic = self.entries.child("dynamic")
        for pattern in dynamic.values:
            if matches(dynamic, pattern.removeprefix("+:").removeprefix("-:"), layer):
                if pattern.startswith("-:"):
                    raise dynamic.damaged(f"excludes {layer.name}, which is stored quantized")
                return Entries(self.entries.values | dynamic.child(pattern).values, dynamic.file)
        return self.entries

    def file_stems(self) -> list[str]:
        return ["model"]

    @abstractmethod
    def read(self, layer: Layer) -> Quantized:
        """Take the layer's tensors, and check their types and shapes."""


def count(total: int, each: int) -> int:
    return -(-total // each)


def take_per_block(
    layer: Layer, part: str, dtypes: Sequence[torch.dtype], block: tuple[int, int]
) -> Tensor:
    """A part with a value for each block. Writers leave out the axes of length one."""
    rows, columns = map(count, layer.shape, block)
    shorter: list[tuple[int, ...]] = [(rows,)] if columns == 1 else []
    return layer.take(part, dtypes, (rows, columns), *shorter, *[()] * (rows == columns == 1))


def unpacked(words: Tensor, bits: int, length: int) -> Tensor:
    """The first `length` codes of each row, which int32 words hold from their low bits up."""
    codes = words.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    return codes.view(len(words), -1)[:, :length]


def group_size(entries: Entries, *keys: str) -> int | None:
    """None for whole rows."""
    size = entries.need(int, *keys)
    if size != -1 and size < 1:
        raise entries.damaged(f"has a group size of {size}")
    return None if size == -1 else size


def block_size(entries: Entries, key: str) -> tuple[int, int]:
    size = entries.need(list, key)
    if len(size) != 2 or not all(type(each) is int and each > 0 for each in size):
        raise entries.damaged(f"has {key}={size!r:.60}, and not two sizes")
    return size[0], size[1]


def matches(entries: Entries, pattern: str, layer: Layer) -> bool:
    try:
        return any(re.match(pattern, name) for name in (layer.name, layer.name_in_model))
    except re.error as error:
        raise entries.damaged(f"has the invalid pattern {pattern!r} ({error})") from error


def column_order(layer: Layer, part: str, group: int) -> Tensor | None:
    """From each column's group, as act-order stores it. None if the columns are in order."""
    columns = layer.shape[1]
    groups, order = layer.take(part, INDICES, (columns,)).sort(stable=True)
    last = count(columns, group) - 1
    if groups[0] < 0 or groups[-1] > last:
        raise layer.damaged(part, f"names a group outside 0 to {last}")
    plain = torch.arange(columns, device=order.device)
    if not torch.equal(groups.long(), plain // min(group, columns)):
        raise layer.damaged(part, f"does not give each group {group} columns")
    return None if torch.equal(order, plain) else order


def read_fp8(layer: Layer, scale_part: str, block: tuple[int, int]) -> Quantized:
    weight = layer.take("weight", tuple(_FP8_FORMATS), layer.shape)
    scales = take_per_block(layer, scale_part, _SCALE_DTYPES, block)
    mask = _NOT_FINITE[weight.dtype]

    def codes(rows: slice) -> Tensor:
        some = weight[rows].view(torch.uint8)
        if (some & mask).max() == mask:
            raise layer.damaged("weight", "holds a value that is not finite")
        return some

    return Quantized(_FP8_FORMATS[weight.dtype], codes, block, scales)
