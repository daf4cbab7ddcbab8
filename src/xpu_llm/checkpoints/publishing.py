"""Replaces the checkpoint in a folder so that, wherever the process dies, one of the two opens.

A folder's files cannot be swapped at once, but config.json can, and it can say where the weights
are. So it first points at the staged ones, and stops doing so when the usual names hold them too.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
OUR_WEIGHTS = (WEIGHTS, INDEX, "model-*-of-*.safetensors")
POINTER = "transformers_weights"
_STAGING = ".saving-"
_LOCK = ".saving.lock"


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def is_staged(file: Path) -> bool:
    return file.parent.name.startswith(_STAGING)


def write_json(path: Path, values: dict[str, Any]) -> Path:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
    return path


def _flushed(file: Path) -> Path:
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
    return file


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One save at a time."""
    lock = FileLock(folder / _LOCK)
    # Some network file systems have no locks.
    with suppress(OSError):
        lock.acquire()
    try:
        yield
    finally:
        # Removed while it is held, so a waiting save locks a new one. On Windows, release does it.
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


def _flush_names(folder: Path) -> None:
    # Windows cannot open a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _pointing_config(staging: Path) -> Path:
    weights = staging / WEIGHTS
    if not weights.exists():
        index = json.loads((staging / INDEX).read_bytes())
        shards = {name: f"{staging.name}/{file}" for name, file in index["weight_map"].items()}
        weights = _flushed(write_json(staging / f"staged.{INDEX}", index | {"weight_map": shards}))
    config = json.loads((staging / CONFIG).read_bytes())
    config[POINTER] = f"{staging.name}/{weights.name}"
    return _flushed(write_json(staging / "pointing", config))


def _twin(file: Path) -> Path:
    """A second name for `file`, or a copy where the file system has no links."""
    twin = file.with_name("twin")
    try:
        os.link(file, twin)
    except OSError:
        _flushed(Path(shutil.copyfile(file, twin)))
    return twin


def _is_in_use(staging: Path) -> bool:
    try:
        return staging.name.encode() in (staging.parent / CONFIG).read_bytes()
    except OSError:
        return False


def _publish(staging: Path, folder: Path) -> None:
    files = [_flushed(path) for path in staging.iterdir() if path.name != CONFIG]
    _flushed(staging / CONFIG)
    _pointing_config(staging).replace(folder / CONFIG)
    _flush_names(folder)
    try:
        for path in matching(folder, OUR_WEIGHTS):
            path.unlink()
        for path in files:
            _twin(path).replace(folder / path.name)
        _flush_names(folder)
        (staging / CONFIG).replace(folder / CONFIG)
    except PermissionError as error:
        raise PermissionError(
            f"Cannot replace {error.filename2 or error.filename} ({error.strerror}). On Windows, "
            f"close the program that has it open, and save again. Until then, {folder} loads as "
            f"the new model, whose weights are in {staging.name}."
        ) from error
    _flush_names(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write a checkpoint to, which then takes the place of `folder`'s."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        try:
            _remove_staged(folder)
            # mkdtemp's would be closed to other users, and on Windows its files would stay so.
            staging = folder / f"{_STAGING}{uuid.uuid4().hex}"
            staging.mkdir()
            yield staging
            _publish(staging, folder)
        finally:
            _remove_staged(folder)


def _remove_staged(folder: Path) -> None:
    for staging in folder.glob(f"{_STAGING}*"):
        if not _is_in_use(staging):
            shutil.rmtree(staging, ignore_errors=True)
