"""Reads the header of a GGUF file, and checks every size in it before acting on it.

`gguf.GGUFReader` believes the counts that it reads, and takes seconds over a vocabulary.
"""

import math
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

from ...errors import CheckpointError

# Each is many times what the largest published models need. In a file of gigabytes, "it fits in
# the file" is no bound.
_MOST_BYTES = 128 << 20
_MOST_VALUES = 1 << 22
_MOST_ENTRIES = 1 << 16
_LONGEST_NAME = 1 << 10
_MOST_AXES = 4
# Each read is twice as long as the last, so a remote file takes few requests, and little excess.
_FIRST_READ, _LONGEST_READ = 1 << 14, 1 << 22

PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_LENGTH = struct.Struct("<Q")
_REQUIRED: Any = object()


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated or damaged: {cause}. Download or convert the file again."
    )


def unsupported(
    path: Path, cause: str, remedy: str = "Load the original checkpoint with from_pretrained"
) -> ValueError:
    return ValueError(f"{path} is not supported: {cause}. {remedy}.")


@dataclass(frozen=True)
class Stored:
    """Where a tensor is."""

    path: Path
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In PyTorch's order, which is the reverse of the file's."""
    offset: int

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class Header:
    """Its getters check a value's type and range, and raise for a missing one with no default."""

    def __init__(self, path: Path, values: dict[str, Any], tensors: dict[str, Stored]) -> None:
        self.path = path
        self.values = values
        self.tensors = tensors
        self.unread = set(values)

    def _absent(self, key: str, default: Any) -> Any:
        if default is _REQUIRED:
            raise damaged(self.path, f"it lacks {key}")
        return default

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.values:
            return self._absent(key, default)
        self.unread.discard(key)
        value = self.values[key]
        if kind is int and type(value) is list:
            raise unsupported(self.path, f"its {key} is given layer by layer")
        if type(value) is not kind:
            raise damaged(self.path, f"its {key} is no {kind.__name__}")
        return value

    def number(
        self, key: str, kind: type, low: float, high: float, default: Any = _REQUIRED
    ) -> Any:
        value = self.get(key, kind, default)
        if key in self.values and not low <= value <= high:
            raise damaged(self.path, f"its {key} is {value}")
        return value

    def list_of(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        values = self.get(key, list, default)
        if key in self.values and values and type(values[0]) is not kind:
            raise damaged(self.path, f"its {key} is no list of {kind.__name__}")
        return values


class Disk:
    """Where files are read from."""

    def size(self, path: Path) -> int | None:
        return path.stat().st_size if path.is_file() else None

    def read(self, path: Path, start: int, count: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(count)


class _Cursor:
    def __init__(self, path: Path, disk: Disk) -> None:
        self.path = path
        self.size = disk.size(path) or 0
        self.position = 0
        self._disk, self._data = disk, bytearray()
        self._end = min(self.size, _MOST_BYTES)
        self._values_left = _MOST_VALUES

    def take(self, size: int) -> bytearray:
        start, held = self.position, len(self._data)
        if held < start + size <= self._end:
            wanted = max(start + size - held, min(held + _FIRST_READ, _LONGEST_READ))
            self._data += self._disk.read(self.path, held, min(wanted, self._end - held))
        if start + size > len(self._data):
            cause = f"its header claims {size} more bytes at byte {start} of {self.size}"
            raise damaged(self.path, cause)
        self.position += size
        return self._data[start : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, most: int, size: int = 8) -> int:
        if (count := self.integer(size)) > most:
            raise damaged(self.path, f"its header claims {count} {what}")
        return count

    def text(self, longest: int = _MOST_BYTES) -> str:
        return self.take(self.count("bytes for a string", longest)).decode(errors="replace")

    def _texts(self, count: int) -> list[str]:
        """As `text`, but with no calls for what has been read: there can be a million."""
        texts, data, at, length_at = [], self._data, self.position, _LENGTH.unpack_from
        held = len(data)
        for _ in range(count):
            start = at + 8
            if start <= held and (end := start + length_at(data, at)[0]) <= held:
                texts.append(data[start:end].decode("utf-8", "replace"))
                at = end
            else:
                self.position = at
                texts.append(self.text())
                at, held = self.position, len(data)
        self.position = at
        return texts

    def value(self, key: str) -> Any:
        kind = self.integer(4)
        if kind != GGUFValueType.ARRAY:
            return self._values(key, kind, 1)[0]
        kind, count = self.integer(4), self.count(f"values for {key!r}", self._values_left)
        self._values_left -= count
        return self._values(key, kind, count)

    def _values(self, key: str, kind: Any, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._texts(count)
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise damaged(self.path, f"its {key!r} has the value type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind]).newbyteorder("<")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def tensor(self) -> Stored:
        name = self.text(_LONGEST_NAME)
        axes = self.count(f"axes for {name!r}", _MOST_AXES, 4)
        shape = [self.integer(8) for _ in range(axes)][::-1]
        kind: Any = self.integer(4)
        if kind not in GGML_QUANT_SIZES:
            raise unsupported(
                self.path,
                f"{name!r} has the unknown tensor type {kind}",
                "Upgrade the gguf package, or use a file of another type, such as Q4_K_M",
            )
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise damaged(self.path, f"{name!r} has the shape {shape}")
        return Stored(self.path, name, GGMLQuantizationType(kind), tuple(shape), self.integer(8))


def _check_signature(cursor: _Cursor) -> None:
    path = cursor.path
    if cursor.size < 4 or cursor.take(4) != b"GGUF":
        raise CheckpointError(
            f"{path} is not a GGUF file: it does not start with 'GGUF'. Download the .gguf file "
            "itself, not a page or a Git LFS pointer to it."
        )
    version, remedy = cursor.integer(4), "Convert the model again with a current llama.cpp"
    if version and not version & 0xFFFF:
        raise unsupported(path, "it is big-endian", "Use a little-endian file")
    if version not in (2, 3):
        raise unsupported(path, f"it has GGUF version {version}, not 2 or 3", remedy)


def _located(cursor: _Cursor, listed: list[Stored], alignment: int) -> list[Stored]:
    """Tensors follow each other up to the end, so a wrong shape, type or offset shows here."""
    start = end = cursor.position + -cursor.position % alignment
    for each in listed:
        if start + each.offset != end + -end % alignment:
            raise damaged(cursor.path, f"{each.name!r} does not start where the last tensor ends")
        end = start + each.offset + each.rows * each.row_bytes
    if listed and not end <= cursor.size <= end + alignment:
        raise damaged(cursor.path, f"it has {cursor.size} bytes, and its tensors end at {end}")
    return [replace(each, offset=start + each.offset) for each in listed]


def _add(path: Path, entries: dict[str, Any], name: str, entry: Any) -> None:
    if name in entries:
        raise damaged(path, f"it holds {name!r} twice")
    entries[name] = entry


def _read_one(path: Path, disk: Disk) -> Header:
    cursor = _Cursor(path, disk)
    _check_signature(cursor)
    tensors, keys = (cursor.count(what, _MOST_ENTRIES) for what in ("tensors", "keys"))
    values: dict[str, Any] = {}
    for _ in range(keys):
        key = cursor.text(_LONGEST_NAME)
        _add(path, values, key, cursor.value(key))
    listed = [cursor.tensor() for _ in range(tensors)]
    header = Header(path, values, {})
    for each in _located(cursor, listed, header.number("general.alignment", int, 1, 1 << 20, 32)):
        _add(path, header.tensors, each.name, each)
    return header


def _read_parts(given: Header, count: int, disk: Disk) -> Header:
    path = given.path
    named = PART.fullmatch(path.name)
    if named is None or int(named[2]) != count:
        raise CheckpointError(
            f"{path} is one of {count} parts, but is not named like one. Give the parts their "
            f"names back, such as model-00001-of-{count:05}.gguf."
        )
    parts = []
    for index in range(count):
        each = path.with_name(f"{named[1]}-{index + 1:05}-of-{count:05}.gguf")
        if disk.size(each) is None:
            raise CheckpointError(f"{each} is missing. Download all {count} parts to one folder.")
        parts.append(given if each == path else _read_one(each, disk))
        parts[-1].number("split.no", int, index, index)
    whole = parts[0]
    for part in parts[1:]:
        for name, tensor in part.tensors.items():
            _add(part.path, whole.tensors, name, tensor)
    whole.number("split.tensors.count", int, len(whole.tensors), len(whole.tensors))
    return whole


def read_header(path: Path, disk: Disk | None = None) -> Header:
    """Any part of a split file stands for all of them."""
    disk = disk or Disk()
    if disk.size(path) is None:
        raise FileNotFoundError(f"{path} is not a file. Give the path of a local .gguf file.")
    header = _read_one(path, disk)
    count = header.number("split.count", int, 0, _MOST_ENTRIES, 1)
    return _read_parts(header, count, disk) if count > 1 else header
