"""Finds quantized weights in a checkpoint whose config does not say so."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from ..checkpoints.files import layouts_of

_FLOATS = ("F16", "BF16", "F32", "F64")


def _not_floats(path: Path) -> dict[str, Any]:
    """Their dtypes, without reading any values."""
    if path.suffix == ".safetensors":
        return {
            name: dtype for name, (dtype, _) in layouts_of(path).items() if dtype not in _FLOATS
        }
    try:
        tensors = load_state_dict(path, map_location="meta") if path.suffix == ".bin" else {}
    except pickle.UnpicklingError:
        # It is for the loader to refuse, unless the caller trusts the file.
        return {}
    return {n: t.dtype for n, t in tensors.items() if not t.is_floating_point() or t.itemsize == 1}


def check_holds_floats(model: Any, files: Iterable[Path]) -> None:
    """Transformers would cast integer or FP8 codes to floats, and drop their scales."""
    found = [(path, *each) for path in files for each in _not_floats(path).items()]
    if not found:
        return
    parameters = dict(model.named_parameters(remove_duplicate=False))
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    for path, key, dtype in found:
        name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)
        parameter = parameters.get(name, parameters.get(key))
        if parameter is not None and parameter.is_floating_point():
            raise ValueError(
                f"{key} in {path} is {dtype}, so it holds quantized codes, but no "
                "quantization_config says how to read them. Use the config.json that the weights "
                "were saved with, or the model's float checkpoint with load_in_low_bit."
            )
