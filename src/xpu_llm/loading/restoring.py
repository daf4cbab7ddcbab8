"""Checks a low-bit checkpoint, and readies an empty model to receive it."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from .. import internals
from ..errors import CheckpointError
from ..parallel import Ranks
from ..quant.convert import empty_weight
from ..quant.formats import get_format
from ..quant.modules import install
from ..settings import Settings
from .config import FORMAT_VERSION, LowBitConfig
from .files import REMEDY, hashes_of
from .publishing import is_staged
from .saving import segment_of

_META = torch.device("meta")


def _shape(entry: dict[str, Any]) -> list[int]:
    experts = [entry["experts"]] if "experts" in entry else []
    return [*experts, entry["rows"], entry["columns"]]


class SavedCheckpoint:
    def __init__(self, config: LowBitConfig, files: list[Path]) -> None:
        self._files = files
        self._config_file = files[0].with_name("config.json")
        version = getattr(config, "format_version", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{self._config_file} is of format version {version}, and this xpu_llm reads up to "
                f"version {FORMAT_VERSION}. Upgrade xpu-llm."
            )
        try:
            if version not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"format_version is {version!r}")
            self.settings: Settings = config.settings()
            self._hashes = dict(config.hashes)
            self.segments = {
                name: (get_format(entry["format"]), _shape(entry))
                for name, entry in config.segments.items()
            }
            self.tied: dict[str, str] = dict(getattr(config, "tied", {}))
            self._extras = {
                name: list(entry.get("extras", ())) for name, entry in config.segments.items()
            }
            self._rounded = {
                name: {"float16": torch.float16, "bfloat16": torch.bfloat16}[dtype]
                for name, dtype in config.rounded_buffers.items()
            }
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self._blame_config(f"has a damaged quantization_config ({error!r})") from error

    def _blame_config(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._config_file} {problem}. {REMEDY}")

    def verify(self, ranks: Ranks | None = None) -> None:
        """The ranks of a machine divide the reading among them, and all raise if one would."""
        if ranks is None:
            return self._verify_part(0, 1)
        problem = None
        try:
            self._verify_part(*ranks.on_this_machine)
        except CheckpointError as error:
            problem = str(error)
        if problem := next(filter(None, ranks.everyones(problem)), None):
            raise CheckpointError(problem)

    def _verify_part(self, part: int, parts: int) -> None:
        missing = set(sorted(self._hashes)[part::parts])
        skipped = self._hashes.keys() - missing
        for path in self._files:
            for name, digest in hashes_of(path, skipped).items():
                if self._hashes.get(name) != digest:
                    raise CheckpointError(
                        f"{path} is damaged: {name} differs from its hash in config.json. {REMEDY}"
                    )
                missing.discard(name)
        if missing:
            raise self._blame_config(f"lists {min(missing)}, which no weights file holds")

    def prepare(self, model: Any, backend: str) -> None:
        """Give the model's modules empty packed weights, for the loader to fill."""
        expected = model.state_dict().keys()
        tied = getattr(model, "all_tied_weights_keys", {}) | self.tied
        optional = {*tied, *tied.values(), *internals.unsaved_keys(model)}
        if missing := expected - self._hashes.keys() - optional:
            raise self._blame_config(f"describes a model with {min(missing)}, which was not saved")
        if extra := (self._hashes.keys() | self.segments.keys()) - expected:
            raise self._blame_config(f"describes a {type(model).__name__} without {min(extra)}")
        for name, (format, shape) in self.segments.items():
            path, _, attribute = name.rpartition(".")
            module, extras = model.get_submodule(path), self._extras[name]
            try:
                weight: Any = empty_weight(module, attribute, format, backend, _META, extras)
            except ValueError as error:
                raise self._blame_config(f"misdescribes {name} ({error})") from error
            if _shape(segment_of(weight.matrix)) != shape:
                raise self._blame_config(
                    f"gives {name} the shape {list(weight.shape)}, but {shape} was saved"
                )
            install(module, weight, attribute)

    def finish(self, model: nn.Module) -> None:
        """Transformers computes rope frequencies anew, so round those that had been rounded."""
        staged = self._files[0].with_name("generation_config.json")
        if is_staged(staged) and staged.exists():
            # A save was cut short, perhaps before it had replaced the folder's own.
            model.generation_config = GenerationConfig.from_pretrained(staged.parent)
        for name, buffer in list(model.named_buffers()):
            if name in self._rounded:
                parent, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(parent), attribute, buffer.to(self._rounded[name]))
