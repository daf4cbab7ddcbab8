"""`xpu-llm convert`."""

import argparse
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoints.publishing import CONFIG
from .model import ModelOptions
from .terminal import say, size
from .text import read_text

_SAMPLE = " It's 1234 in Zürich,\n\n\t東京  and 🙂.\n"
_MODEL_FILES = (".bin", ".ggml", ".gguf", ".onnx", ".pt", ".pth", ".safetensors")


def _check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(
            f"{folder} exists, and is not an empty folder. Choose another OUT, or remove it first."
        )


def _load(chosen: ModelOptions, options: argparse.Namespace) -> tuple[Any, Any]:
    quality: dict[str, Any] = {"mixed_precision": True} if options.mixed_precision else {}
    if (options.calibration or quality) and not chosen.is_quantized_on_load():
        raise ValueError(
            "--calibration and --mixed-precision need a float MODEL, and a format to round it to."
        )
    if options.calibration == "self":
        quality["calibration"] = "self"
    elif options.calibration:
        text = read_text(Path(options.calibration))
        if not text.strip():
            raise ValueError(f"{options.calibration} is empty. Give --calibration some text.")
        quality["calibration"] = [chosen.load_tokenizer()(text, verbose=False).input_ids]
    return chosen.load_and_report(**quality)


def _write(model: Any, tokenizer: Any, folder: Path, trust_remote_code: bool) -> None:
    """The folder is a model only once it is whole, and a failure leaves it empty."""
    # Not a TemporaryDirectory: on Windows, files from one stay closed to other users.
    staging = folder / f".converting-{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        model.save_low_bit(staging)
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
    _check_free(folder)
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        # Before the model loads, so that a folder that cannot be written does not cost that wait.
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        model, tokenizer = _load(chosen, options)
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
