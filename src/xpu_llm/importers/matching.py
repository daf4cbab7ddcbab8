"""Finds each stored tensor's place in the model, and decides about those that have none."""

import re
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..checkpoints.contradictions import EITHER_REMEDY, Expectations
from ..quant.mixtures import stacks_of
from ..quant.modules import CONVERTIBLE
from .layout import FLOATS_ONLY
from .stored import Layer, StoredTensors

_ATTENTION_SCALES = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")
_ACTIVATION_SCALES = re.compile(r"\.(input|input_global|output|activation)_(scale|zero_point)$")
# The parts of a model without which the rest computes the same.
_SEPARATE = re.compile(
    r"(^|\.)(mtp\w*|\w+_heads?|score|classifier|pooler|visual|(vision|audio)_\w+|\w+_projector)\."
)
# Buffers that earlier versions of Transformers saved, and that models now compute.
_OLD_BUFFERS = re.compile(
    r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|(attn|attention)\.(masked_)?bias)$"
)


def renamer(model: Any, key_mapping: Any = None) -> Callable[[str], tuple[str, bool]]:
    """Gives the name that `from_pretrained` would give a tensor, and whether it rearranges it."""
    expected, transforms = model.state_dict(), get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def rename(key: str) -> tuple[str, bool]:
        name, how = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name in expected:
            return name, how is not None
        return key if key in expected else name, False

    return rename


class Matcher:
    def __init__(self, model: Any, stored: StoredTensors, key_mapping: Any = None) -> None:
        self._model, self._stored = model, stored
        self._expected = model.state_dict()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._rename = renamer(model, key_mapping)
        self._kind = type(model).__name__
        self.notes: list[str] = []

    def _in_model(self, name: str, blamed: str) -> str:
        renamed, is_rearranged = self._rename(name)
        if is_rearranged:
            shape = self._expected[renamed].shape
            how = "holds all experts in one 3-D parameter" if len(shape) == 3 else "rearranges it"
            raise self._stored.unsupported(blamed, f"is for a {self._kind}, and that {how}")
        return renamed

    def layers(self, markers: tuple[str, ...]) -> list[Layer]:
        """The quantized modules."""
        found: dict[str, Layer] = {}
        for marker in markers:
            for key in self._stored.left:
                name, _, part = key.rpartition(".")
                if part != marker or name in found:
                    continue
                weight = self._in_model(f"{name}.weight", key)
                if weight not in self._expected:
                    continue
                inside = weight.rpartition(".")[0]
                module = self._modules[inside]
                if not isinstance(module, CONVERTIBLE):
                    raise self._stored.unsupported(key, f"quantizes a {type(module).__name__}")
                found[name] = Layer(self._stored, name, inside, module, marker)
        return list(found.values())

    def _owner(self, name: str) -> nn.Module:
        """The innermost module on the way to `name`."""
        while name not in self._modules:
            name = name.rpartition(".")[0]
        return self._modules[name]

    def _drop(self, key: str, name: str, tensor: Tensor) -> bool:
        """Whether the model computes the same without this tensor."""
        # A scale for each channel may be one that smoothing has moved out of the weight.
        if _ATTENTION_SCALES.search(key) or (
            _ACTIVATION_SCALES.search(key) and tensor.numel() == 1
        ):
            self.notes.append(FLOATS_ONLY)
            return True
        # AutoGPTQ gave every layer a bias.
        is_zero_bias = name.endswith(".bias") and tensor.ndim == 1 and not tensor.any()
        return is_zero_bias or _OLD_BUFFERS.search(key) is not None

    def floats(self) -> dict[str, Tensor]:
        """What the quantized modules left, by name in the model."""
        found: dict[str, Tensor] = {}
        unused: dict[str, str] = {}
        for key, tensor in self._stored.left.items():
            name = self._in_model(key, key)
            if name in found:
                raise self._stored.damaged(key, f"is a second {name}")
            if name in self._expected:
                is_float = tensor.is_floating_point() and tensor.itemsize > 1
                if not is_float:
                    self._refuse_experts(key, self._owner(name))
                if self._expected[name].is_floating_point() and not is_float:
                    raise self._stored.damaged(key, f"is {tensor.dtype}, and has no scales")
                found[name] = tensor
            elif not self._drop(key, name, tensor):
                self._check_unused(key, self._owner(name))
                unused[key] = name
        if unused:
            Expectations(self._model, self._stored.paths).check_unused(unused.values())
            note = f"a {self._kind} has no place for {len(unused)} tensors, such as {min(unused)}"
            self.notes.append(note)
            warnings.warn(f"xpu_llm: {self._stored.place}: {note}", stacklevel=2)
        return found

    def _refuse_experts(self, key: str, owner: nn.Module) -> None:
        if stacks_of(owner):
            problem = f"is for a {self._kind}, and that holds all experts in one 3-D parameter"
            raise self._stored.unsupported(key, problem)

    def _check_unused(self, key: str, owner: nn.Module) -> None:
        """A vision tower, a head or a further layer may go unused. Part of a layer may not."""
        self._refuse_experts(key, owner)
        # Another class has parts that this one lacks, under any name.
        saved_from = self._model.config.architectures or [self._kind]
        is_separate = _SEPARATE.search(key) is not None or self._kind not in saved_from
        if not isinstance(owner, nn.ModuleList) and not (
            isinstance(owner, PreTrainedModel) and is_separate
        ):
            problem = f"has no place in a {type(owner).__name__}"
            raise self._stored.damaged(key, problem, EITHER_REMEDY)
