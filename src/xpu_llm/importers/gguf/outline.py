"""All that the headers of a model's GGUF files say: the model, and where each parameter is."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...errors import CheckpointError
from ...families.gguf import NAMES, Architecture, Names
from ...families.registry import ARCHITECTURES
from ...families.spec import NotFusable
from ...patches.generation.mtp import MtpHead
from ...quant.matrix import PackedMatrix
from ...quant.mixtures import routers, stacks_of
from ...quant.recipe import matches
from ...quant.stack import ExpertStack
from ..imported import packed_sizes
from .config import architecture_of, empty_model, text_options
from .dialects import in_llama_cpp_terms, is_of_a_tower
from .header import Header
from .keys import ModelKeys
from .naming import Finder
from .packing import empty_for, format_of, is_exact, read_packed
from .tensors import notes_on
from .views import View
from .vision import Vision

_OF_THE_TEXT = re.compile(r"(model\.)?language_model\.|lm_head\.")
_HEAD_NAMES: Names = {
    "embedding_norm": "nextn.enorm",
    "hidden_norm": "nextn.hnorm",
    "norm": "nextn.shared_head_norm|/output_norm",
    "embedding_proj": lambda at: at("nextn.eh_proj").with_columns(lambda c: c[: len(c) // 2]),
    "hidden_proj": lambda at: at("nextn.eh_proj").with_columns(lambda c: c[len(c) // 2 :]),
}


@dataclass(frozen=True)
class Parameter:
    view: View
    shape: tuple[int, ...]
    is_packed: bool
    is_transposed: bool

    def read(self) -> Tensor | PackedMatrix | ExpertStack:
        if self.is_packed:
            return read_packed(self.view)
        values = self.view.floats()
        return (values.mT if self.is_transposed else values).reshape(self.shape).contiguous()

    def size(self, dtype: torch.dtype) -> int:
        """In bytes."""
        if not self.is_packed:
            return math.prod(self.shape) * dtype.itemsize
        return empty_for(self.view, torch.device("meta")).data.nbytes


@dataclass
class Outline:
    keys: ModelKeys
    model: Any
    """Without weights."""
    vision: Vision | None
    parameters: dict[str, Parameter] = field(default_factory=dict)
    head: dict[str, Parameter] = field(default_factory=dict)
    """Of the MTP head."""
    notes: list[str] = field(default_factory=list)


def _parameters(model: Any, views: dict[str, View], keep: list[str]) -> dict[str, Parameter]:
    ties, routing, found = getattr(model, "all_tied_weights_keys", {}), routers(model), {}
    for name, view in views.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        sharing = [name, *(a for a, b in ties.items() if b == name)]
        is_packed = (
            view.shape == packed_sizes(model, name)
            and any(each.type != Type.F32 for each in view.parts)
            and module not in routing
            and not any(matches(each.removesuffix(".weight"), keep) for each in sharing)
        )
        stacking = stacks_of(module).get(attribute)
        is_transposed = isinstance(module, Conv1D) and attribute == "weight"
        is_transposed = stacking.transposed if stacking else is_transposed
        shape = tuple(getattr(module, attribute).shape)
        found[name] = Parameter(view, shape, is_packed, is_transposed)
    return found


def _lowered(architecture: Architecture, name: str, view: View) -> View:
    is_raised = architecture.raised_norms and re.search(architecture.raised_norms, name)
    return view.map(lambda weight: weight - 1) if is_raised else view


def _head(model: Any, keys: ModelKeys, keep: list[str]) -> dict[str, Parameter]:
    architecture, decoder = ARCHITECTURES[keys.prefix], model.get_decoder()
    if not architecture.has_mtp:
        raise NotFusable(f"that of a {keys.prefix} is of another kind")
    with torch.device("meta"):
        head: nn.Module = MtpHead(decoder.layers, decoder.norm, decoder.config)
    finder = Finder(keys, {**NAMES, **architecture.names, **_HEAD_NAMES}, decoder.config)
    views = {}
    for name in head.state_dict():
        view = finder.find(head, name, f"layers.{keys.layers}.{name.removeprefix('layer.')}")
        views[name] = _lowered(architecture, name, view)
    return _parameters(head, views, keep)


def _notes_on_formats(parameters: list[Parameter]) -> list[str]:
    views = [each.view for each in parameters if each.is_packed]
    parts = {part.name: part for view in views for part in view.parts if part.type != Type.F32}
    rounded = Counter(
        (re.sub(r"blk\.\d+\.|\.weight", "", view.label), format_of(view).name)
        for view in views
        if not is_exact(view)
    )
    return notes_on(parts.values()) + [
        f"requantized to {format}, because the file divides one weight differently, which may "
        f"change the values slightly: {count} of {label}"
        for (label, format), count in rounded.items()
    ]


def outline(
    stock: Any, header: Header, mmproj: Header | None, keep: list[str], has_data: bool
) -> Outline:
    """Modules in `keep` get floats. With `has_data`, a few values of the rope are read."""
    header = in_llama_cpp_terms(header)
    keys = ModelKeys(header, architecture_of(header), has_data, mmproj is not None)
    architecture, options = ARCHITECTURES[keys.prefix], text_options(keys)
    vision = None if mmproj is None else Vision(mmproj, keys)
    model = empty_model(stock, keys, options if vision is None else vision.options(options))

    finder = Finder(keys, {**NAMES, **architecture.names}, model.config.get_text_config())
    names = [name for name in model.state_dict() if name not in model.all_tied_weights_keys]
    views = {
        name: _lowered(architecture, name, finder.find(model, name))
        for name in names
        if vision is None or _OF_THE_TEXT.match(name)
    }
    result = Outline(keys, model, vision)
    if vision is not None:
        views |= vision.views(model, [name for name in names if name not in views])
        result.notes += vision.notes()
    elif any(map(is_of_a_tower, header.tensors)):
        result.notes.append("the file's vision tower is left out: give the file as mmproj too")
    result.parameters = _parameters(model, views, keep)

    def is_of_the_head(name: str) -> bool:
        layer = re.match(r"blk\.(\d+)\.", name)
        return int(layer[1]) >= keys.layers if layer else name.startswith("mtp.")

    own = (name for name in header.tensors if not is_of_a_tower(name) and not is_of_the_head(name))
    finder.check_all_are_taken(own, model)
    if any(map(is_of_the_head, header.tensors)):
        try:
            result.head = _head(model, keys, keep)
        except (CheckpointError, NotFusable, ValueError) as error:
            # The model is whole without it.
            why = "it is in Ollama's layout" if keys.has("mtp.fc.weight") else error
            result.notes.append(f"the MTP head is left out, because {why}")
    result.notes += _notes_on_formats([*result.parameters.values(), *result.head.values()])
    return result
