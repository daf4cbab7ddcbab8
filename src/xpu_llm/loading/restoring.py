"""Checks a low-bit checkpoint, and readies an empty model to receive it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ..checkpoints.contradictions import CONFIG_REMEDY, Expectations, shapes_of, with_tied
from ..checkpoints.files import REMEDY, hashes_of, tensors_in
from ..checkpoints.heads import is_in_head
from ..checkpoints.publishing import CONFIG, is_staged
from ..errors import CheckpointError
from ..parallel import Ranks
from ..quant.convert import empty_weight
from ..quant.formats import Format
from ..quant.modules import install
from .config import LowBitConfig
from .description import Description, Segment, attention_heads_of

_META = torch.device("meta")


def tensors_of(model: nn.Module) -> dict[str, Any]:
    """The state dict's parameters and buffers, with their logical shapes."""
    tensors = dict(model.named_buffers(remove_duplicate=False))
    tensors |= model.named_parameters(remove_duplicate=False)
    return {name: tensors[name] for name in model.state_dict() if name in tensors}


def _names_in(
    model: Any, tensors: dict[str, Any], stored: Collection[str], renames: bool = False
) -> dict[str, str]:
    """What the model calls each stored name. Another class may differ in the prefix, or more."""
    if not isinstance(model, PreTrainedModel):
        return {name: name for name in stored}
    transforms = get_model_conversion_mapping(model) if renames else []
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    known = model.base_model_prefix, tensors
    return {
        name: name if name in tensors else rename_source_key(name, renamings, [], *known)[0]
        for name in stored
    }


class SavedCheckpoint:
    """In this order: `verify`, `match`, `prepare`, and when the tensors are loaded, `finish`.

    Only `verify` and `head` read the weights' files.
    """

    def __init__(self, config: LowBitConfig, files: list[Path]) -> None:
        self.files = files
        self._described = described = Description(config, files[0].with_name(CONFIG))
        self.settings, self.tied = described.settings, described.tied
        self.is_packed = bool(described.segments)
        self.of_head = described.of_head
        """The names of the MTP head's tensors, which are not the model's."""
        self._layouts: dict[str, tuple[torch.dtype, list[int]]] = {}
        self.renames = False
        """Whether the names need Transformers' renamings, as in the text model of a larger one."""
        self.names: dict[str, str] = {}
        """For each stored name that the model has a place for, the model's own."""

    def verify(self, ranks: Ranks | None = None) -> None:
        """The ranks of a machine divide the reading among them, and all raise if one would."""
        if ranks is None:
            return self._verify_part(0, 1)
        with ranks.failing_together(CheckpointError):
            self._verify_part(*ranks.on_this_machine)

    def _verify_part(self, part: int, parts: int) -> None:
        hashes = self._described.hashes
        missing = set(sorted(hashes)[part::parts])
        skipped = hashes.keys() - missing
        for path in self.files:
            self._layouts |= {n: (t.dtype, list(t.shape)) for n, t in tensors_in(path).items()}
            for name, digest in hashes_of(path, skipped).items():
                if hashes.get(name) != digest:
                    raise CheckpointError(
                        f"{path} is damaged: {name} differs from its hash in config.json. {REMEDY}"
                    )
                missing.discard(name)
        if missing:
            raise CheckpointError(
                f"{self.files[0].with_name(CONFIG)} lists {min(missing)}, which no weights file "
                f"holds. {REMEDY}"
            )

    def match(self, model: Any, expectations: Expectations) -> set[str]:
        """Find each stored tensor's place, and return the names of a new head's tensors."""
        self._expectations, described = expectations, self._described
        saved, heads = described.attention_heads, attention_heads_of(model)
        if saved and heads and saved != heads:
            raise CheckpointError(
                f"The config.json of {expectations.source} gives {heads} attention heads, and the "
                f"weights are those of {saved}. {CONFIG_REMEDY}"
            )
        tensors = tensors_of(model)
        listed = (described.hashes.keys() | described.segments.keys()) - self.of_head
        # Transformers' renamings are for the original files, and can spoil a name that is right.
        options = {renames: _names_in(model, tensors, listed, renames) for renames in (False, True)}
        self.renames = max(options, key=lambda key: len(tensors.keys() & options[key].values()))
        names = options[self.renames]
        stored = {names[name] for name in described.hashes.keys() - self.of_head}
        covered = with_tied(stored, getattr(model, "all_tied_weights_keys", {}) | self.tied)
        new = expectations.new_among(tensors.keys() - covered)
        expectations.check_unused(stored - model.state_dict().keys(), are_ours=True)
        self.names = {name: own for name, own in names.items() if own in covered and own in tensors}
        return new

    def prepare(self, model: Any, backend: str) -> dict[str, Format]:
        """Give the model's modules empty packed weights to fill, and return their formats."""
        layouts, shapes, formats = self._layouts, shapes_of(model), {}
        for name, own in sorted(self.names.items()):
            # A head of another size is for the loader to refuse, or to make anew.
            is_fixed = not is_in_head(model, own)
            if (segment := self._described.segments.get(name)) is None:
                if is_fixed and own in shapes and name in layouts:
                    self._expectations.check_shape(
                        name, layouts[name][1], shapes[own], CONFIG_REMEDY
                    )
                continue
            path, _, attribute = own.rpartition(".")
            module, format = model.get_submodule(path), segment.format
            try:
                weight: Any = empty_weight(
                    module, attribute, format, backend, _META, segment.extras
                )
            except ValueError as error:
                raise self._described.blame(f"misdescribes {name} ({error})") from error
            shape = list(weight.matrix.sizes)
            if shape != segment.shape and not is_fixed:
                continue
            self._expectations.check_shape(name, segment.shape, shape, CONFIG_REMEDY)
            layout = weight.packed.dtype, list(weight.packed.shape)
            if (found := layouts.get(name, layout)) != layout:
                raise self._described.blame(
                    f"was changed: {name} is stored as {found[0]} {found[1]}, which is not its "
                    f"layout in {format.name}"
                )
            install(module, weight, attribute)
            formats[own] = format
        return formats

    def head(self) -> tuple[dict[str, Tensor], dict[str, Segment]]:
        """The MTP head's tensors, as views of the files, and the segments that describe them."""
        stored = (each for path in self.files if self.of_head for each in tensors_in(path).items())
        return {
            name: each for name, each in stored if name in self.of_head
        }, self._described.segments

    def finish(self, model: nn.Module) -> None:
        """Transformers computes rope frequencies anew, so round those that had been rounded."""
        staged = self.files[0].with_name("generation_config.json")
        if is_staged(staged) and staged.exists():
            # A save was cut short, perhaps before it had replaced the folder's own.
            model.generation_config = GenerationConfig.from_pretrained(staged.parent)
        rounded, buffers = self._described.rounded_buffers, dict(model.named_buffers())
        for name, own in _names_in(model, buffers, rounded, self.renames).items():
            if own in buffers:
                parent, _, attribute = own.rpartition(".")
                setattr(model.get_submodule(parent), attribute, buffers[own].to(rounded[name]))
