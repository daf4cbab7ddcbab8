"""Finds a config that contradicts its weights, where Transformers would go on."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .. import internals
from ..errors import CheckpointError
from .files import tensors_in
from .heads import has_other_head, is_in_head
from .json_files import read_object
from .publishing import CONFIG

LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
CONFIG_REMEDY = "Use the config.json that the weights were saved with."
# Without hashes, there is no telling which of the two is wrong.
EITHER_REMEDY = f"{CONFIG_REMEDY} If this is it, the weights are damaged: get them again."
# Layers that draft later tokens are stored after the others, and go unused.
_DRAFTING_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
# Inference reads none of these, and published checkpoints often lack them.
_FOR_TRAINING = ("num_batches_tracked", "masked_spec_embed", "mask_token")
# Any other stray tensor may be a mask or a table, which older code saved and newer code computes.
_LEARNED = re.compile(r"\.(weight(_scale\w*)?|pre_quant_scale|scales)$")


def _layer_counts(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _layer_counts(value)
        elif type(value) is int and re.search("layer|depth", str(key)):
            yield key, value


class Expectations:
    """What a model needs of a checkpoint. Make it while the model has all its layers."""

    def __init__(self, model: Any, files: Sequence[Path], source: str = "The state dict") -> None:
        self._model, self._files = model, files
        self.source = str(files[0].parent) if files else source
        file = files[0].with_name(CONFIG) if files else None
        given, self._prefix, self._spare = {}, "", 0
        if isinstance(model, PreTrainedModel):
            given, self._prefix = model.config.to_dict(), f"{model.base_model_prefix}."
            text = model.config.get_text_config()
            self._spare = max(getattr(text, name, None) or 0 for name in _DRAFTING_LAYERS)
        stored = read_object(file) if file is not None and file.is_file() else given
        self._architectures = list(map(str, stored.get("architectures") or ()))
        self._has_other_head = has_other_head(model, self._architectures)
        self._is_other_class = bool(self._architectures) and (
            type(model).__name__ not in self._architectures
        )
        counts = set(_layer_counts(stored))
        self._was_shortened = any(
            key in dict(counts) for key, _ in set(_layer_counts(given)) - counts
        )
        """The caller has replaced a layer count of config.json."""
        self._modules = {
            self._unprefixed(name): module
            for name, module in model.named_modules(remove_duplicate=False)
        }

    def _unprefixed(self, name: str) -> str:
        """The name that a tensor has both in a base model and in a model with a head."""
        return name.removeprefix(self._prefix)

    def new_among(self, missing: Iterable[str]) -> set[str]:
        """The tensors of a new head. If any other is missing, this raises."""
        needed = {name for name in missing if not name.endswith(_FOR_TRAINING)}
        needed -= set(internals.unsaved_keys(self._model))
        new = {name for name in needed if self._has_other_head and is_in_head(self._model, name)}
        if lacking := sorted(needed - new):
            more = f" and {len(lacking) - 1} more" * (len(lacking) > 1)
            cause = "Either its weights are incomplete, or its config.json is not theirs."
            if self._is_other_class:
                cause += f" They were saved from a {self._architectures[0]}."
            raise CheckpointError(
                f"{self.source} lacks {lacking[0]}{more}, which a {type(self._model).__name__} "
                f"needs. {cause} Only the head for a new task may be missing."
            )
        return new

    def _layer_of(self, name: str) -> tuple[str, int, int] | None:
        """The innermost list of layers on the way to a tensor, its length, and the index in it."""
        for found in reversed(list(re.finditer(r"\.(\d+)(?=\.)", name))):
            path = name[: found.start()]
            if isinstance(stack := self._modules.get(path), nn.ModuleList):
                return path, len(stack), int(found[1])
        return None

    def check_unused(self, names: Iterable[str], are_ours: bool = False) -> None:
        """Raise if the model would compute without a stored tensor that belongs to it.

        Our own checkpoints hold no leftovers, so in the class that saved them every tensor counts.
        """
        is_exact = are_ours and not self._is_other_class
        dropped, beyond = [], []
        for name in map(self._unprefixed, names):
            layer = self._layer_of(name)
            if layer is not None and layer[2] >= layer[1]:
                if layer[2] >= layer[1] + self._spare and not self._was_shortened:
                    beyond.append(layer)
                continue
            path, _, attribute = name.rpartition(".")
            module = self._modules.get(path)
            is_switched_off = module is not None and attribute in internals.parameters_of(module)
            if self._has_other_head and self._is_left_behind(name):
                continue
            if is_exact or is_switched_off or (layer is not None and _LEARNED.search(name)):
                dropped.append(name)
        if beyond:
            path, count, last = max(beyond)
            raise CheckpointError(
                f"The config.json of {self.source} gives {path} {count} entries, and the weights "
                f"have {last + 1}. {CONFIG_REMEDY} To run fewer layers, pass their number to "
                "from_pretrained."
            )
        if dropped:
            raise CheckpointError(
                f"The {type(self._model).__name__} that the config.json of {self.source} describes "
                f"has no place for {min(dropped)}, and would compute without it. {CONFIG_REMEDY}"
            )

    def _is_left_behind(self, name: str) -> bool:
        """Whether a stored tensor is of a head that this model has in another form, or not."""
        first = name.partition(".")[0]
        is_own = first in internals.children_of(self._model)
        return (is_own or first == "pooler") and is_in_head(self._model, name)

    def _zero_biases(self, names: Iterable[str]) -> set[str]:
        """Converters give these to layers that have none, and they change nothing."""
        biases = {name for name in names if name.endswith(".bias")}
        paths = [path for path in self._files if biases and path.suffix == ".safetensors"]
        files = map(tensors_in, paths)
        return {name for held in files for name in biases & held.keys() if not held[name].any()}

    def check_shape(
        self, name: str, found: Sequence[int], expected: Sequence[int], remedy: str = EITHER_REMEDY
    ) -> None:
        if list(found) != list(expected):
            raise CheckpointError(
                f"{name} is {list(found)} in {self.source}, but config.json makes it "
                f"{list(expected)}. {remedy}"
            )

    def check_report(self, report: Any) -> Collection[str]:
        """Check what `from_pretrained` has found, and return the tensors that it made up."""
        resized = set()
        for name, found, expected in sorted(report.mismatched_keys):
            # For a head, Transformers raises unless it was given ignore_mismatched_sizes.
            if not is_in_head(self._model, name):
                # It would raise its own error over ours.
                report.mismatched_keys.clear()
                self.check_shape(name, found, expected)
            resized.add(name)
        new = self.new_among(report.missing_keys)
        self.check_unused(set(report.unexpected_keys) - self._zero_biases(report.unexpected_keys))
        return new | resized


def shapes_of(model: nn.Module) -> dict[str, Sequence[int]]:
    return {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}


def with_tied(names: Collection[str], tied: Mapping[str, str]) -> set[str]:
    """These names, and those that share a tensor with one of them."""
    sources = {tied.get(name, name) for name in names}
    return {*names, *sources, *(name for name, source in tied.items() if source in sources)}
