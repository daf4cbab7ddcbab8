"""Finds quantized weights in a checkpoint whose config does not say so."""

import pickle
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.modeling_utils import load_state_dict

from ..checkpoints.files import tensors_in
from .matching import renamer


def _not_floats(path: Path) -> dict[str, Any]:
    """Their dtypes, without reading any values."""
    tensors = tensors_in(path) if path.suffix == ".safetensors" else {}
    if path.suffix == ".bin":
        # A pickle that holds more is for the loader to refuse, unless the caller trusts the file.
        with suppress(pickle.UnpicklingError):
            tensors = load_state_dict(path, map_location="meta")
    return {n: t.dtype for n, t in tensors.items() if not t.is_floating_point() or t.itemsize == 1}


def check_holds_floats(model: Any, files: Iterable[Path]) -> None:
    """Transformers would cast integer or FP8 codes to floats, and drop their scales."""
    found = [(path, *each) for path in files for each in _not_floats(path).items()]
    if not found:
        return
    parameters, rename = dict(model.named_parameters(remove_duplicate=False)), renamer(model)
    for path, key, dtype in found:
        parameter = parameters.get(rename(key)[0])
        if parameter is not None and parameter.is_floating_point():
            raise ValueError(
                f"{key} in {path} is {dtype}, so it holds quantized codes, but no "
                "quantization_config says how to read them. Use the config.json that the weights "
                "were saved with, or the model's float checkpoint with load_in_low_bit."
            )
