"""Finds a model that Ollama has pulled, through its manifest."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...checkpoints.json_files import read_object
from ...errors import CheckpointError

# The user's own, on any system, and those of Linux's services.
_FOLDERS = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
_USUAL = ("registry.ollama.ai", "library")
_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class Pulled:
    model: Path
    projector: Path | None
    stops: list[str]
    unused: list[str]
    """What else Ollama would apply."""
    parameters: dict[str, Any]
    system: str | None


def manifests() -> dict[str, Path]:
    """By the names that `ollama list` shows, in lower case."""
    found: dict[str, Path] = {}
    for folder in [own] if (own := os.getenv("OLLAMA_MODELS")) else _FOLDERS:
        # A service's folder may be closed to us, and a user may have no home.
        with suppress(OSError, RuntimeError):
            for path in sorted(Path(folder, "manifests").expanduser().glob("*/*/*/*")):
                found.setdefault(short_name("/".join(path.parts[-4:-1]), path.name), path)
    return found


def short_name(name: str, tag: str) -> str:
    name = name.lower().replace("huggingface.co/", "hf.co/")
    for part in _USUAL:
        name = name.removeprefix(f"{part}/")
    return f"{name}:{tag.lower() or 'latest'}"


def _blobs(manifest: Path, name: str) -> dict[str, Path]:
    layers, blobs = read_object(manifest).get("layers"), dict[str, Path]()
    again = f"Run `ollama pull {name}`."
    for layer in layers if isinstance(layers, list) else []:
        digest = str(layer.get("digest")) if isinstance(layer, dict) else ""
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            raise CheckpointError(f"{manifest} lists a layer without a digest. {again}")
        path = manifest.parents[4] / "blobs" / digest.replace(":", "-")
        if not path.is_file():
            raise CheckpointError(f"{path}, a part of {name}, is missing. {again}")
        blobs.setdefault(str(layer.get("mediaType")).removeprefix(_LAYER), path)
    return blobs


def pulled(manifest: Path, name: str) -> Pulled:
    blobs = _blobs(manifest, name)
    if "model" not in blobs:
        raise ValueError(f"Ollama's {name} has no GGUF file on this machine. Pull one that has.")
    if "adapter" in blobs:
        raise ValueError(
            f"Ollama's {name} has an adapter, which xpu_llm cannot read. Merge it into the model "
            "with llama-export-lora, and load that file."
        )
    parameters = read_object(blobs["params"]) if "params" in blobs else {}
    stops = parameters.pop("stop", None) or []
    unused = sorted(blobs.keys() & {"messages", "system", "template"})
    system = blobs["system"].read_text("utf-8", "replace") if "system" in blobs else None
    stops = list(map(str, stops if isinstance(stops, list) else [stops]))
    return Pulled(blobs["model"], blobs.get("projector"), stops, unused, parameters, system)
