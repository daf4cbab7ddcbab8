"""Reads a checkpoint's JSON, also with a byte order mark or as UTF-16."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from .. import internals
from ..errors import CheckpointError

JSON_REMEDY = "Correct it, or put the original back."


def read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). {JSON_REMEDY}") from error
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. {JSON_REMEDY}")
    return values


def _if_foreign(path: Path) -> dict[str, Any] | None:
    """The values of a file that Transformers could not read. A damaged one raises."""
    if not path.is_file():
        return None
    values = read_object(path)
    try:
        json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        return values
    return None


@contextmanager
def readable(name: str, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments of `from_pretrained`, with what Transformers needs to read a local folder."""
    folder, more = Path(name, arguments.get("subfolder") or ""), {}
    if _if_foreign(index := folder / "model.safetensors.index.json"):
        raise CheckpointError(f"Transformers cannot read {index}. Save it as UTF-8 without a BOM.")
    # Transformers passes over one that it can't read, and generation then misses its end tokens.
    if arguments.get("generation_config") is None and (
        values := _if_foreign(folder / "generation_config.json")
    ):
        more["generation_config"] = GenerationConfig.from_dict(values)
    if arguments.get("config") is not None or not (values := _if_foreign(folder / "config.json")):
        yield arguments | more
        return
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary, "config.json")
        copy.write_text(json.dumps(values), encoding="utf-8")
        yield arguments | more | {internals.CONFIG_FILE_ARGUMENT: str(copy)}
