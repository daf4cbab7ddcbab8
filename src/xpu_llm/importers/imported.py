"""What an importer has read, and the model without weights that it is for."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ..checkpoints.contradictions import Expectations, with_tied
from ..errors import CheckpointError
from ..quant.convert import packed_weights
from ..quant.mixtures import stacks_of
from ..quant.modules import CONVERTIBLE
from ..quant.state_dicts import without_labels
from ..quant.unstacked import Unstacked

Decoder = Callable[[Sequence[int]], Tensor]
"""Gives a weight as floats, or raises unless it has this shape."""


@dataclass
class Imported:
    source: str
    """The file or folder, for messages."""
    model: Any
    """The one that the tensors are for, which needs no weights of its own."""
    tensors: dict[str, Any]
    """In host memory, under the names of the model's state dict.

    Floats are a tensor or `Unstacked`, in the model's shape. A `PackedMatrix`, and each expert of
    an `ExpertStack`, has outputs as rows.
    """
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """Those that the float tensors are mapped from."""
    stored: dict[str, Tensor | Decoder] = field(default_factory=dict)
    """All that those hold. A quantized weight that the model has no place for is a `Decoder`."""

    def check(self) -> set[str]:
        """Raise unless the tensors fit the model. Returns the names of a new head's tensors."""
        model, kind = self.model, type(self.model).__name__
        expected = without_labels(model.state_dict()) | dict(packed_weights(model))
        covered = with_tied(self.tensors, getattr(model, "all_tied_weights_keys", {}))
        expectations = Expectations(model, (), self.source)
        new = expectations.new_among(expected.keys() - covered)
        if extra := self.tensors.keys() - expected.keys():
            raise CheckpointError(f"{self.source} holds {min(extra)}, which a {kind} has not.")
        for name, tensor in self.tensors.items():
            if isinstance(tensor, Tensor | Unstacked):
                expectations.check_shape(name, tensor.shape, expected[name].shape)
            elif (sizes := packed_sizes(model, name)) is not None:
                expectations.check_shape(name, tensor.sizes, sizes)
            else:
                raise ValueError(f"{name} of a {kind} cannot be low-bit. Use the float checkpoint.")
        return new


def packed_sizes(model: Any, name: str) -> tuple[int, ...] | None:
    """A parameter's experts, if any, then its outputs and inputs. None if it cannot be packed."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    shape = getattr(module, attribute).shape
    if stacking := stacks_of(module).get(attribute):
        return tuple(stacking.as_stack(torch.empty(shape, device="meta")).shape)
    if attribute == "weight" and isinstance(module, CONVERTIBLE):
        return tuple(shape)[:: -1 if isinstance(module, Conv1D) else 1]
    return None


def skeleton(stock: Any, config: Any, model_class: Any = None, **options: Any) -> Any:
    """The model without any memory behind it, which tells its names and shapes."""
    with torch.device("meta"):
        # Building a model settles entries of its config, such as the attention function.
        config = copy.deepcopy(config)
        return model_class(config) if model_class else stock.from_config(config, **options)


def settle_ties(model: Any, tensors: dict[str, Any]) -> list[Tensor]:
    """Tied weights that are stored twice are copies, or differ because one was quantized.

    Returns the tensors that it read.
    """
    tied = getattr(model, "all_tied_weights_keys", {})
    twice = {a: (tensors[a], tensors[b]) for a, b in tied.items() if a in tensors and b in tensors}
    read = [each for pair in twice.values() for each in pair if isinstance(each, Tensor)]
    if len(read) == 2 * len(twice) and all(torch.equal(*pair) for pair in twice.values()):
        for name in twice:
            del tensors[name]
        return read
    # The config has one switch for all ties.
    for name, source in tied.items():
        if source in tensors:
            tensors.setdefault(name, tensors[source])
    model.all_tied_weights_keys = {}
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    return read
