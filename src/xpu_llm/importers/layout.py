"""What the reader of each quantization method provides, and the pieces that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checkpoints.repository import Entries
from .known_keys import check_keys
from .quantized import Reader, indices
from .stored import Layer

WORDS = (torch.int32,)
INDICES = (torch.int32, torch.int64)
FLOATS_ONLY = "activations and the KV cache are not quantized as the checkpoint describes"
# A config can have more patterns than `re` keeps, and each meets every expert.
_compile = cache(re.compile)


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
        self._extra_patterns: list[re.Pattern[str]] | None = None

    def _extra_config(self, layer: Layer) -> dict[str, Any]:
        """AutoRound takes any key that is no module's name for a pattern."""
        extra, stored = self.entries.child("extra_config"), layer.stored.tensors
        if self._extra_patterns is None:
            modules = {key.rpartition(".")[0] for key in stored} if extra.values else set()
            self._extra_patterns = [_compiled(extra, k) for k in extra.values if k not in modules]
        names = layer.name, layer.name_in_model
        key = next((name for name in names if name in extra.values), None) or next(
            (p.pattern for p in self._extra_patterns if any(map(p.search, names))), None
        )
        overrides = extra.child(key).values if key else {}
        return {key: each for key, each in overrides.items() if each is not None}

    def entries_for(self, layer: Layer) -> Entries:
        """The first pattern that matches overrides the model's settings."""
        dynamic, overrides = self.entries.child("dynamic"), self._extra_config(layer)
        for pattern in dynamic.values:
            if matches(dynamic, pattern.removeprefix("+:").removeprefix("-:"), layer):
                if pattern.startswith("-:"):
                    raise dynamic.damaged(f"excludes {layer.name}, which is stored quantized")
                overrides = dynamic.child(pattern).values | overrides
                break
        return Entries(self.entries.values | overrides, self.entries.file)

    def file_stems(self) -> list[str]:
        return ["model"]

    @abstractmethod
    def read(self, layer: Layer) -> Reader:
        """Take the layer's tensors, and check their types and shapes. They may have no values."""


def count(total: int, each: int) -> int:
    return -(-total // each)


def take_per_block(
    layer: Layer, part: str, dtypes: Sequence[torch.dtype], block: tuple[int, int]
) -> Tensor:
    """A part with a value for each block. Writers leave out axes of length one, or add some."""
    rows, columns = map(count, layer.shape, block)
    others: list[tuple[int, ...]] = [(rows, 1, columns, 1), *[(rows,)] * (columns == 1)]
    return layer.take(part, dtypes, (rows, columns), *others, *[()] * (rows == columns == 1))


def unpacked(words: Tensor, bits: int, length: int) -> Tensor:
    """The first `length` codes of each row, which is a stream of bits from the low ones up."""
    data = words.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    data, mask = data.view(len(words), -1), 2**bits - 1
    if 8 % bits:
        # Eight codes fill `bits` bytes.
        data = F.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
        data = F.pad(data, (0, 8 - bits)).view(torch.int64)[..., 0]
    if bits < 8:
        shifts = range(0, 8 * bits if 8 % bits else 8, bits)
        data = torch.stack([(data >> each).to(torch.uint8) & mask for each in shifts], -1)
    return data.flatten(1)[:, :length]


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


def _compiled(entries: Entries, pattern: str) -> re.Pattern[str]:
    try:
        return _compile(pattern)
    except re.error as error:
        raise entries.damaged(f"has the invalid pattern {pattern!r} ({error})") from error


def matches(entries: Entries, pattern: str, layer: Layer) -> bool:
    return any(map(_compiled(entries, pattern).match, (layer.name, layer.name_in_model)))


def column_order(layer: Layer, part: str, groups: Tensor, group: int) -> Tensor | None:
    """From each column's group, as act-order stores it. None if the columns are in order."""
    columns = len(groups)
    plain, last = indices(columns) // min(group, columns), count(columns, group) - 1
    if torch.equal(groups.long(), plain):
        return None
    groups, order = groups.sort(stable=True)
    if groups[0] < 0 or groups[-1] > last:
        raise layer.damaged(part, f"names a group outside 0 to {last}")
    if not torch.equal(groups.long(), plain):
        raise layer.damaged(part, f"does not give each group {group} columns")
    return order
