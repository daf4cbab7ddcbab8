"""Reads and hashes safetensors files, and names the one that is damaged."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError

REMEDY = "Download or save the checkpoint again."


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing. {REMEDY}") from error
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). {REMEDY}") from error


def tensors_in(path: Path) -> dict[str, Tensor]:
    """Views of the mapped file, which take no memory until they are read."""
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def hashes_of(path: Path, skipped: Container[str] = ()) -> dict[str, str]:
    hashes = {}
    with _opened(path) as file:
        for name in file.keys():  # noqa: SIM118 - it is not a dict
            if name in skipped:
                continue
            entry = file.get_slice(name)
            header = f"{entry.get_dtype()} {','.join(map(str, entry.get_shape()))}\n"
            digest = xxhash.xxh3_64(header.encode())
            digest.update(file.get_tensor(name).reshape(-1).view(torch.uint8).numpy().data)
            hashes[name] = digest.hexdigest()
    return hashes
