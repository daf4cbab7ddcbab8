"""Writes a low-bit checkpoint."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..quant.convert import packed_weights
from ..quant.matrix import PackedMatrix
from ..quant.stack import ExpertStack
from ..settings import settings_of
from .config import FORMAT_VERSION, METHOD
from .files import hashes_of

_CONFIG = "config.json"
_OUR_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_ANY_WEIGHTS = (*_OUR_WEIGHTS, "pytorch_model*.bin")
_UNSUPPORTED = ("push_to_hub", "variant", "distributed_checkpoint")


def rope_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}


def segment_of(matrix: PackedMatrix | ExpertStack) -> dict[str, Any]:
    entry = {"format": matrix.format.name, "rows": matrix.rows, "columns": matrix.columns}
    if isinstance(matrix, ExpertStack):
        entry["experts"] = matrix.count
    return entry | {"extras": matrix.extras} if matrix.extras else entry


def _describe(model: nn.Module, hashes: dict[str, str]) -> dict[str, Any]:
    settings = asdict(settings_of(model))
    # The machine that loads the checkpoint chooses its own.
    del settings["backend"]
    segments = {name: segment_of(weight.matrix) for name, weight in packed_weights(model)}
    rounded = {
        name: str(buffer.dtype).removeprefix("torch.")
        for name, buffer in rope_buffers(model).items()
        if buffer.dtype in (torch.float16, torch.bfloat16)
    }
    return {
        "quant_method": METHOD,
        "format_version": FORMAT_VERSION,
        **settings,
        "segments": segments,
        "rounded_buffers": rounded,
        "hashes": hashes,
    }


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _holds_our_checkpoint(folder: Path) -> bool:
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
        return config["quantization_config"]["quant_method"] == METHOD
    except (OSError, ValueError, LookupError, TypeError):
        return False


def save(
    model: nn.Module, stock_save: Callable[..., Any], folder: Any, options: dict[str, Any]
) -> None:
    """Write everything aside first, so that a failure leaves an earlier checkpoint as it was."""
    folder = Path(folder).expanduser()
    if unsupported := [name for name in _UNSUPPORTED if options.get(name)]:
        raise ValueError(f"A low-bit checkpoint is saved to a folder, without {unsupported[0]}.")
    if not options.get("is_main_process", True):
        return
    if _matching(folder, _ANY_WEIGHTS) and not _holds_our_checkpoint(folder):
        raise FileExistsError(
            f"{folder} holds another model's weights, which this would replace. Choose another "
            "folder, or remove them first."
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        staging = Path(name)
        # The original format may split or transpose tensors, which packed data cannot take.
        stock_save(staging, **options | {"save_original_format": False})
        shards = sorted(staging.glob("*.safetensors"))
        hashes = {name: digest for shard in shards for name, digest in hashes_of(shard).items()}
        config = json.loads((staging / _CONFIG).read_bytes())
        config["quantization_config"] = _describe(model, hashes)
        (staging / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

        new = sorted(staging.iterdir(), key=lambda path: path.name == _CONFIG)
        stale = set(_matching(folder, _OUR_WEIGHTS)) - {folder / path.name for path in new}
        for path in new:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path in new:
            path.replace(folder / path.name)
        for path in stale:
            path.unlink()
