"""`xpu-llm convert`."""

import argparse
import shutil
import tempfile
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoints.publishing import CONFIG
from .bit_budget import fitted
from .model import ModelOptions
from .quantized_once import save
from .terminal import say, size

_SAMPLE = " It's 1234 in Zürich,\n\n\t東京  and 🙂.\n"
_MODEL_FILES = (".bin", ".ggml", ".gguf", ".onnx", ".pt", ".pth", ".safetensors")


def _check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(
            f"{folder} exists, and is not an empty folder. Choose another OUT, or remove it first."
        )


def _write(model: Any, tokenizer: Any, folder: Path, trust_remote_code: bool) -> None:
    """The folder is a model only once it is whole, and a failure leaves it empty."""
    # Not a TemporaryDirectory: on Windows, files from one stay closed to other users.
    staging = folder / f".converting-{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        save(model, staging)
        tokenizer.save_pretrained(staging)
        # Transformers chooses a tokenizer's class by the model's type, and some build their own.
        saved = ModelOptions(str(staging), trust_remote_code=trust_remote_code).load_tokenizer()
        if saved(_SAMPLE).input_ids != tokenizer(_SAMPLE).input_ids:
            raise ValueError(
                "The tokenizer would split text differently once it is saved. Name the original "
                "model with --tokenizer."
            )
        for path in sorted(staging.iterdir(), key=lambda path: path.name == CONFIG):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def run(options: argparse.Namespace) -> int:
    chosen, folder = ModelOptions.of(options), options.out.expanduser()
    if folder.suffix.lower() in _MODEL_FILES:
        raise ValueError(
            f"`convert` writes a folder in xpu_llm's own format, and not a {folder.suffix} file. "
            "Give OUT a name without that ending."
        )
    if chosen.lora:
        raise ValueError(
            "`convert` takes no adapter. Merge it into the float model with PEFT's "
            "merge_and_unload(), and convert that."
        )
    _check_free(folder)
    if options.fit:
        chosen = fitted(chosen, options.fit, options.context)
    elif options.context:
        raise ValueError("--context is the room that --fit leaves. Add --fit, or leave it out.")
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        # Before the model loads, so that a folder that cannot be written does not cost that wait.
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        # OUT is a copy already.
        model, tokenizer = replace(chosen, fills_cache=False).load_and_report()
        _check_free(folder)
        say(f"Writing {folder}")
        _write(model, tokenizer, folder, chosen.trust_remote_code)
    except BaseException:
        with suppress(OSError):
            for each in new_folders:
                each.rmdir()
        raise
    written = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"Wrote {size(written)} to {folder}, which any command takes as MODEL.")
    return 0
