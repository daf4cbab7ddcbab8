"""What an importer has read, and the model without weights that it is for."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ..checkpoints.contradictions import EITHER_REMEDY, Expectations
from ..errors import CheckpointError
from ..quant.convert import packed_weights
from ..quant.matrix import PackedMatrix
from ..quant.modules import CONVERTIBLE
from ..quant.state_dicts import without_labels

Tensors = dict[str, Tensor | PackedMatrix]
"""In host memory, under the names of the model's state dict. A matrix has outputs as rows."""


@dataclass
class Imported:
    source: str
    """The file or folder, for messages."""
    model: Any
    """The `skeleton` that the tensors have been checked against."""
    tensors: Tensors
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """Those that the float tensors are mapped from."""


def skeleton(stock: Any, config: Any, model_class: Any = None, **options: Any) -> Any:
    """The model without any memory behind it, which tells its names and shapes."""
    with torch.device("meta"):
        # Building a model settles entries of its config, such as the attention function.
        config = copy.deepcopy(config)
        return model_class(config) if model_class else stock.from_config(config, **options)


def check_against(model: Any, tensors: Tensors, source: str) -> set[str]:
    """Raise unless the tensors fit the model. Returns the names of a new head's tensors."""
    expected = without_labels(model.state_dict())
    expected |= dict(packed_weights(model))
    kind, tied = type(model).__name__, getattr(model, "all_tied_weights_keys", {})
    covered = {a for pair in tied.items() for a, b in (pair, pair[::-1]) if b in tensors}
    new = Expectations(model, (), source).new_among(expected.keys() - tensors.keys() - covered)
    if extra := tensors.keys() - expected.keys():
        raise CheckpointError(f"{source} holds {min(extra)}, which a {kind} has not.")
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
                f"{name} is {shape} in {source}, but its configuration makes it "
                f"{list(expected[name].shape)}. {EITHER_REMEDY}"
            )
    return new
