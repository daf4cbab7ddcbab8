"""Reads a checkpoint's multi-token prediction (MTP) head, for which the model has no place."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from .. import internals
from ..checkpoints.files import tensors_in
from ..checkpoints.mapped import MappedFiles
from ..checkpoints.repository import Repository
from ..families.registry import family_of
from ..families.spec import NotFusable
from ..importers.matching import renamer
from ..patches.generation.mtp import MtpHead, attach_head, head_of
from ..quant.convert import Target, empty_weight, pack, packed_weights, select
from ..quant.experts import PackedExperts
from ..quant.formats import vocabulary_format
from ..quant.modules import install
from ..quant.recipe import Recipe
from ..quant.stack import ExpertStack
from ..quant.weight import PackedWeight
from ..settings import add_notes, settings_of
from .description import HEAD_PREFIX, Segment
from .request import Request, current_request
from .restoring import SavedCheckpoint

_PARTS = "joined", "embedding_norm", "hidden_norm", "norm", "layer"
# Their names in each kind of checkpoint. `{}` is the number of the model's layers.
_LAYOUTS = [
    # Qwen3-Next, Qwen3.5 and Mellum
    ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.layers.0"),
    # DeepSeek V3 and GLM
    tuple(
        f"layers.{{}}{part}" for part in (".eh_proj", ".enorm", ".hnorm", ".shared_head.norm", "")
    ),
    # ERNIE 4.5
    ("mtp_linear_proj.0", "mtp_emb_norm.0", "mtp_hidden_norm.0", "norm", "mtp_block.0"),
]
_OUTER = re.compile(r"^(model\.)?(language_model\.)?")
_PROJECTIONS = "embedding_proj.weight", "hidden_proj.weight"
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_DEFAULT_FORMAT = "sym_int4"
_CPU = torch.device("cpu")


def _decoder_of(model: Any) -> Any:
    """Of a model that can generate, and is of a fused family."""
    found = (each for each in model.modules() if family_of(each) is not None)
    return next(found, None) if isinstance(model, GenerationMixin) else None


def _layers_and_norm(decoder: Any) -> tuple[Any, Any]:
    family: Any = family_of(decoder)
    return getattr(decoder, family.layers), getattr(decoder, family.final_norm, None)


def _empty_head(decoder: Any) -> MtpHead:
    """Each tensor has the dtype of its like in the model."""
    layers, norm = _layers_and_norm(decoder)
    with torch.device("meta"):
        head = MtpHead(layers, norm, decoder.config)
    head.to(decoder.get_input_embeddings().weight.dtype)
    like = layers[head.like_index]
    likes = dict(like.named_parameters()) | dict(like.named_buffers())
    for name, tensor in head.layer.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(likes.get(name, tensor).dtype)
    return head


def _owner(head: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return head.get_submodule(path), attribute


def _checked(name: str, tensor: Any, shape: Sequence[int]) -> Tensor:
    tensor = tensor(shape) if callable(tensor) else tensor
    if tensor is None:
        raise ValueError(f"the checkpoint lacks its {name}")
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        raise ValueError(f"its {name} is {tensor.dtype}")
    if list(tensor.shape) != list(shape):
        raise ValueError(f"its {name} is {list(tensor.shape)}, and not {list(shape)}")
    return tensor


def _put(head: nn.Module, name: str, tensor: Tensor | None) -> None:
    module, attribute = _owner(head, name)
    old = getattr(module, attribute)
    value = _checked(name, tensor, old.shape).to(old.dtype, copy=True).contiguous()
    setattr(module, attribute, nn.Parameter(value) if isinstance(old, nn.Parameter) else value)


def _targets(model: Any, head: MtpHead) -> dict[str, Target]:
    settings = settings_of(model)
    # An imported model is low-bit without having been asked to be.
    is_imported = settings.low_bit is None and any(packed_weights(model))
    recipe = Recipe(_DEFAULT_FORMAT) if is_imported else settings.recipe
    targets = {each.name: each for each in select(head, recipe, settings.modules_to_not_convert)[0]}
    # These are small, and all that the head knows passes through them.
    for name in targets.keys() & _PROJECTIONS:
        targets[name] = replace(targets[name], format=vocabulary_format(targets[name].format))
    return targets


class _Floats:
    """The tensors of a head in the files of a float model."""

    def __init__(self, model: Any, decoder: Any, files: Sequence[Path]) -> None:
        self._model, self._decoder, self._mapped = model, decoder, MappedFiles(files)
        opened = (current_request() or Request()).stored
        stored = opened.items() or (each for path in files for each in tensors_in(path).items())
        self._stored = {_OUTER.sub("", name): tensor for name, tensor in stored}
        self._layers, _ = _layers_and_norm(decoder)
        layouts = ([name.format(len(self._layers)) for name in layout] for layout in _LAYOUTS)
        found = next((each for each in layouts if f"{each[0]}.weight" in self._stored), ())
        self.parts = dict(zip(_PARTS, found, strict=False))

    def _by_own_name(self, head: MtpHead) -> dict[str, Tensor]:
        found = {
            f"{part}.weight": self._stored[key]
            for part, name in self.parts.items()
            if (key := f"{name}.weight") in self._stored
        }
        (rows, columns), joined = head.embedding_proj.weight.shape, found["joined.weight"]
        joined = joined((rows, 2 * columns)) if callable(joined) else joined
        found |= zip(_PROJECTIONS, joined.chunk(2, -1), strict=True)
        # Transformers renames some tensors of a layer, and knows those only in the model.
        like, rename = self._layers[head.like_index], renamer(self._model)
        path = next(f"{name}." for name, each in self._model.named_modules() if each is like)
        for key, tensor in self._stored.items():
            if (name := key.removeprefix(f"{self.parts['layer']}.")) != key:
                renamed, is_rearranged = (name, True) if ".experts." in key else rename(path + name)
                found[f"layer.{name if is_rearranged else renamed.removeprefix(path)}"] = tensor
        return found

    def _expert(self, found: dict[str, Tensor], name: str, index: int, stack: Tensor) -> Tensor:
        path, _, attribute = name.rpartition(".")
        keys = [f"{path}.{index}.{part}.weight" for part in _STACKS[attribute]]
        shape = stack.shape[1] // len(keys), stack.shape[2]
        expert = torch.cat([_checked(key, found.get(key), shape) for key in keys])
        for key in keys:
            self._mapped.release(found[key])
        return expert[None]

    def read(self) -> MtpHead:
        head, backend = _empty_head(self._decoder), settings_of(self._model).backend
        found, targets = self._by_own_name(head), _targets(self._model, head)
        for name, empty in head.state_dict().items():
            tensor, target = found.get(name), targets.get(name)
            if tensor is None and empty.ndim == 3 and name.rpartition(".")[2] in _STACKS:
                experts = (self._expert(found, name, index, empty) for index in range(len(empty)))
                if target is not None:
                    _pack_one_by_one(target, experts, backend, empty.dtype)
                    continue
                tensor = torch.cat([*experts])
            if target is None:
                _put(head, name, tensor)
            else:
                tensor = _checked(name, tensor, empty.shape)
                packed = pack(target, tensor, backend, None, empty.dtype, self._mapped.release)
                install(target.module, packed, target.attribute)
        return head


def _pack_one_by_one(target: Target, experts: Any, backend: str, dtype: torch.dtype) -> None:
    """All of them at once, as floats, could be larger than the rest of the model's loading."""
    stack: Any = None
    for index, expert in enumerate(experts):
        one: Any = pack(target, expert, backend, None, dtype)
        if stack is None:
            where = target.module, target.attribute
            stack = empty_weight(*where, target.format, backend, _CPU, one.matrix.extras)
        stack.packed[index] = one.packed[0]
    install(target.module, stack, target.attribute)


def _restored(
    decoder: Any, tensors: Mapping[str, Tensor], segments: Mapping[str, Segment], backend: str
) -> MtpHead:
    head = _empty_head(decoder)
    for name in head.state_dict():
        tensor, segment = tensors.get(HEAD_PREFIX + name), segments.get(HEAD_PREFIX + name)
        if segment is None or tensor is None:
            _put(head, name, tensor)
            continue
        module, attribute = _owner(head, name)
        weight: Any = empty_weight(module, attribute, segment.format, backend, _CPU, segment.extras)
        if list(weight.matrix.sizes) != segment.shape:
            raise ValueError(f"its {name} is {segment.shape}, and not {list(weight.matrix.sizes)}")
        weight.packed.copy_(tensor)
        install(module, weight, attribute)
    return head


def _imported(decoder: Any, tensors: Mapping[str, Any], backend: str) -> MtpHead:
    """An importer has checked these, and they keep their formats."""
    head = _empty_head(decoder)
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            _put(head, name, tensor)
            continue
        module, attribute = _owner(head, name)
        kind = PackedExperts if isinstance(tensor, ExpertStack) else PackedWeight
        weight = kind(tensor.on_backend(backend), getattr(module, attribute).dtype)
        install(module, weight.as_parameter(), attribute)
    return head


def _source_files(model: Any) -> list[Path]:
    """Those that Transformers has loaded the model from, if they are still on this machine."""
    name = model.config.name_or_path
    if name and internals.ignored_keys(model):
        with suppress(OSError, ValueError):
            return Repository(name, {"local_files_only": True}).foreign_weights(["model"], None)
    return []


def _quantize(model: Any, head: MtpHead) -> None:
    for target in _targets(model, head).values():
        weight = getattr(target.module, target.attribute)
        install(target.module, pack(target, weight, settings_of(model).backend), target.attribute)


def load_head(
    model: Any, source: SavedCheckpoint | Sequence[Path] | Mapping[str, Any] | None = None
) -> None:
    """Give an optimized model the head in `source`, or in the checkpoint that it came from.

    The model is whole without one, so a head that does not fit is left out, with a note.
    """
    if (decoder := _decoder_of(model)) is None:
        return
    head, backend = head_of(model), settings_of(model).backend
    try:
        with torch.inference_mode(False), torch.no_grad():
            if isinstance(source, SavedCheckpoint):
                vars(model).pop("mtp_head", None)
                tensors, segments = source.head()
                head = _restored(decoder, tensors, segments, backend) if tensors else None
                if head is not None and not source.is_packed:
                    _quantize(model, head)
            elif isinstance(source, Mapping):
                head = _imported(decoder, source, backend)
            elif head is not None:
                _quantize(model, head)
            else:
                files = _source_files(model) if source is None else source
                floats = _Floats(model, decoder, [f for f in files if f.suffix == ".safetensors"])
                head = floats.read() if floats.parts else None
    except (AttributeError, NotFusable, OSError, TypeError, ValueError) as error:
        return add_notes(model, [f"the MTP head is left out, because {error}"])
    if head is not None:
        attach_head(model, head)
        size = sum(each.nbytes for each in head.parameters()) / 1e6
        add_notes(model, [f"it also has an MTP head of {size:,.1f} MB, for generate(use_mtp=True)"])
