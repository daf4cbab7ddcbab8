"""Keeps each finished step of a calibration on disk. That bounds its memory, and lets it resume."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout
from safetensors.torch import load, save
from torch import Tensor

from ...backends.sycl.runtime import cache_folder

# What an interrupted calibration has left is kept for this many seconds.
_KEPT_FOR = 7 * 24 * 3600


def journals_folder() -> Path:
    folder = cache_folder() / "calibration"
    # Inputs say something about the text that they were measured on.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


class Journal:
    def __init__(self, key: str) -> None:
        self._folder = journals_folder() / key
        self._folder.mkdir(exist_ok=True)

    def _file(self, step: str) -> Path:
        return self._folder / f"{xxhash.xxh3_64_hexdigest(step.encode())}.safetensors"

    def __contains__(self, step: str) -> bool:
        return self._file(step).exists()

    def read(self, step: str) -> dict[str, Tensor]:
        return load(self._file(step).read_bytes())

    def write(self, step: str, tensors: Mapping[str, Tensor]) -> None:
        unfinished = self._file(step).with_suffix(".part")
        try:
            unfinished.write_bytes(save({k: v.contiguous() for k, v in tensors.items()}))
        except OSError as error:
            unfinished.unlink(missing_ok=True)
            raise OSError(
                error.errno,
                f"Calibration cannot write to {self._folder}: {error.strerror}. Make room and run "
                "it again, which resumes it, or set XPU_LLM_CACHE to a folder on another disk.",
            ) from error
        unfinished.replace(self._file(step))

    def once(self, step: str, compute: Callable[[], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        if step not in self:
            self.write(step, compute())
        return self.read(step)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _lock(key: str) -> FileLock:
    return FileLock(journals_folder() / f"{key}.lock")


@contextmanager
def journal_for(key: str) -> Iterator[Journal]:
    """Waits for another process that has the same one. It is discarded after a success."""
    for old in journals_folder().iterdir():
        try:
            if old.is_dir() and old.name != key and time.time() - old.stat().st_mtime > _KEPT_FOR:
                with _lock(old.name).acquire(timeout=0):
                    shutil.rmtree(old)
        except (Timeout, FileNotFoundError):
            continue
    with _lock(key):
        journal = Journal(key)
        yield journal
        journal.discard()
