"""Makes an optimized model of the tensors that an importer has read."""

import copy
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ...errors import CheckpointError
from ...parallel import join
from ...quant.convert import packed_weights
from ...quant.matrix import PackedMatrix
from ...quant.modules import CONVERTIBLE
from ...quant.state_dicts import without_labels
from ...settings import Settings, add_notes
from ..config import LowBitConfig
from ..contradictions import EITHER_REMEDY, Expectations
from ..request import Request, requesting


@dataclass
class Imported:
    source: str
    """The file or folder, for messages."""
    config: Any
    """Without a `quantization_config`."""
    tensors: dict[str, Tensor | PackedMatrix]
    """In host memory, under the names of the model's state dict. A matrix has outputs as rows."""
    notes: list[str] = field(default_factory=list)
    model_class: Any = None
    """None leaves the choice to the Auto class."""
    files: list[Path] = field(default_factory=list)
    """Those that the float tensors are mapped from."""


def skeleton(stock: Any, config: Any, model_class: Any = None, **options: Any) -> Any:
    """The model without any memory behind it, which tells its names and shapes."""
    with torch.device("meta"):
        # Building a model settles entries of its config, such as the attention function.
        config = copy.deepcopy(config)
        return model_class(config) if model_class else stock.from_config(config, **options)


def check_against(model: Any, imported: Imported) -> set[str]:
    """Raise unless the tensors fit the model. Returns the names of a new head's tensors."""
    expected, tensors = without_labels(model.state_dict()), imported.tensors
    expected |= dict(packed_weights(model))
    kind, tied = type(model).__name__, getattr(model, "all_tied_weights_keys", {})
    covered = {a for pair in tied.items() for a, b in (pair, pair[::-1]) if b in tensors}
    new = Expectations(model, (), imported.source).new_among(
        expected.keys() - tensors.keys() - covered
    )
    if extra := tensors.keys() - expected.keys():
        raise CheckpointError(f"{imported.source} holds {min(extra)}, which a {kind} has not.")
    for name, tensor in tensors.items():
        if isinstance(tensor, PackedMatrix):
            module = model.get_submodule(name.rpartition(".")[0])
            if not isinstance(module, CONVERTIBLE):
                raise ValueError(f"{name} of a {kind} cannot be low-bit. Use the float checkpoint.")
            shape = [tensor.rows, tensor.columns][:: -1 if isinstance(module, Conv1D) else 1]
        else:
            shape = list(tensor.shape)
        if shape != list(expected[name].shape):
            raise CheckpointError(
                f"{name} is {shape} in {imported.source}, but its configuration makes it "
                f"{list(expected[name].shape)}. {EITHER_REMEDY}"
            )
    return new


def model_of(result: Any) -> Any:
    """With `output_loading_info`, it comes in a pair."""
    return result[0] if isinstance(result, tuple) else result


def assemble(stock: Any, imported: Imported, settings: Settings, **options: Any) -> Any:
    """`settings.low_bit` applies to the float weights. `options` go to `from_pretrained`."""
    empty = skeleton(stock, imported.config, imported.model_class)
    check_against(empty, imported)
    packed = {k: each for k, each in imported.tensors.items() if isinstance(each, PackedMatrix)}
    state = imported.tensors | {name: matrix.data for name, matrix in packed.items()}
    folder = options.get("offload_folder")
    ranks = join(options, lambda: empty)
    request = Request(imported=packed, files=imported.files, offload_folder=folder, ranks=ranks)
    with requesting(request):
        result = type(empty).from_pretrained(
            None,
            config=imported.config,
            state_dict=state,
            quantization_config=LowBitConfig.of(settings),
            **options,
        )
    if settings.mixed_precision and packed:
        warnings.warn(
            f"mixed_precision leaves the low-bit weights of {imported.source} as they are. "
            "To choose their formats, load the float checkpoint with load_in_low_bit.",
            stacklevel=2,
        )
    add_notes(model_of(result), imported.notes)
    return result
