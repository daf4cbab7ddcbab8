"""Keeps quantized models on disk, so that quantizing happens once.

An entry is a folder with a checkpoint and a label. The label is made empty before all else, filled
last, and emptied before a removal, so only a whole entry has one that parses. Writers hold a lock.
Readers hold none: they look at the label again when they have loaded.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..backends.sycl.runtime import cache_folder
from ..checkpoints.json_files import read_object
from ..checkpoints.publishing import CONFIG, OUR_WEIGHTS, matching
from .terminal import size

LIMIT_VARIABLE = "XPU_LLM_CACHE_GB"
_DEFAULT_GB = 50
# What the disk must have free afterwards.
_SPARE_BYTES = 2_000_000_000
_LOCK_SECONDS = 60
_LABEL = "xpu-llm-cache.json"
_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{8}")
# All that a save writes. Whatever else is in an entry's folder is someone else's.
_FILES = (CONFIG, "generation_config.json", *OUR_WEIGHTS, ".saving.lock", ".saving-*/*")


@dataclass(frozen=True)
class Entry:
    folder: Path

    def label(self) -> dict[str, Any] | None:
        """None unless the entry is whole."""
        with suppress(OSError):
            return read_object(self.folder / _LABEL)
        return None

    def size(self) -> int:
        return sum(_stat(each, "st_size") for each in matching(self.folder, (*_FILES, _LABEL)))

    def last_used(self) -> float:
        return _stat(self.folder / _LABEL, "st_mtime")

    def mark_used(self) -> None:
        with suppress(OSError):
            os.utime(self.folder / _LABEL)

    def remove(self) -> None:
        label = self.folder / _LABEL
        if label.exists():
            os.truncate(label, 0)
        for file in (*matching(self.folder, _FILES), label):
            if not file.parent.is_symlink():
                file.unlink(missing_ok=True)
        for folder in (*self.folder.glob(".saving-*"), self.folder):
            with suppress(OSError):
                folder.rmdir()


def _stat(file: Path, field: str) -> Any:
    """0 if another process has just removed it."""
    with suppress(OSError):
        return getattr(file.stat(), field)
    return 0


def _limit() -> int:
    text = os.getenv(LIMIT_VARIABLE) or str(_DEFAULT_GB)
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text, re.ASCII):
        raise ValueError(f"{LIMIT_VARIABLE} is {text!r}. Set it to a number, such as 20, or to 0.")
    return int(float(text) * 1e9)


class ModelCache:
    def __init__(self) -> None:
        self.folder, self.limit = cache_folder() / "models", _limit()

    def entries(self) -> list[Entry]:
        """The least recently used first, with those that are not whole."""
        found = (
            Entry(label.parent)
            for label in self.folder.glob(f"*/{_LABEL}")
            if _NAME.fullmatch(label.parent.name)
            and not (label.is_symlink() or label.parent.is_symlink())
        )
        return sorted(found, key=Entry.last_used)

    def find(self, key: str) -> Entry | None:
        with suppress(OSError):
            own = (each for each in self.entries() if each.folder.name.startswith(key))
            return next((each for each in own if each.label()), None)
        return None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # The weights may be private.
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with FileLock(self.folder / ".lock", timeout=_LOCK_SECONDS):
                yield
        except Timeout:
            raise OSError(f"Another process is writing to {self.folder}.") from None

    def remove(self, entries: Iterable[Entry]) -> None:
        with self._locked():
            for each in entries:
                each.remove()

    def _make_room(self, needed: int) -> None:
        """Nothing whole is removed for a model that would not fit even so."""
        if needed > self.limit:
            raise OSError(
                f"It takes {size(needed)}, and {LIMIT_VARIABLE} allows {size(self.limit)}."
            )
        kept, old = self.entries(), []
        while kept and needed + sum(each.size() for each in kept) > self.limit:
            old.append(kept.pop(0))
        free = shutil.disk_usage(self.folder).free + sum(each.size() for each in old)
        if needed + _SPARE_BYTES > free:
            raise OSError(f"The disk of {self.folder} is nearly full.")
        for each in old:
            each.remove()

    def add(
        self, key: str, label: dict[str, Any], needed: int, write: Callable[[Path], None]
    ) -> None:
        """`write` saves a checkpoint of at most `needed` bytes. A failure leaves nothing."""
        with self._locked():
            # With the lock free, their writers have died.
            for each in self.entries():
                if not each.label():
                    each.remove()
            if self.find(key):
                return
            self._make_room(needed)
            entry = Entry(self.folder / f"{key}-{uuid.uuid4().hex[:8]}")
            entry.folder.mkdir()
            try:
                (entry.folder / _LABEL).touch()
                write(entry.folder)
                (entry.folder / _LABEL).write_text(json.dumps(label), encoding="utf-8")
            except BaseException:
                entry.remove()
                raise
