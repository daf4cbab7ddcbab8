"""Reads safetensors files, to hash them or to find out what is wrong with them."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError

REMEDY = "Download or save the checkpoint again."


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        file = safe_open(path, framework="pt")
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing. {REMEDY}") from error
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). {REMEDY}") from error
    with file:
        yield file


def layouts_of(path: Path) -> dict[str, tuple[str, list[int]]]:
    """Each tensor's dtype and shape, from the header alone."""
    with opened(path) as file:
        entries = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {name: (each.get_dtype(), each.get_shape()) for name, each in entries.items()}


def hashes_of(path: Path, skipped: Container[str] = ()) -> dict[str, str]:
    hashes = {}
    with opened(path) as file:
        for name in file.keys():  # noqa: SIM118 - it is not a dict
            if name in skipped:
                continue
            entry = file.get_slice(name)
            header = f"{entry.get_dtype()} {','.join(map(str, entry.get_shape()))}\n"
            digest = xxhash.xxh3_64(header.encode())
            digest.update(file.get_tensor(name).reshape(-1).view(torch.uint8).numpy().data)
            hashes[name] = digest.hexdigest()
    return hashes
