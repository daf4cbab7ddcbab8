"""Loads a low-bit checkpoint into a model that the caller has built."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from .. import internals
from ..checkpoints.contradictions import Expectations
from ..checkpoints.files import tensors_in
from ..checkpoints.heads import initialize
from ..checkpoints.json_files import readable
from ..checkpoints.repository import HUB_ARGUMENTS, Repository, local
from ..errors import CheckpointError
from ..importers import ipex_llm
from ..patches import give_own_config
from ..quant.matrix import PackedMatrix
from ..quant.modules import install
from ..quant.weight import PackedWeight
from ..settings import Record, Settings, set_record
from .config import METHOD, LowBitConfig
from .in_place import optimize_in_place, restoring
from .mtp import load_head
from .restoring import SavedCheckpoint, tensors_of

M = TypeVar("M", bound=nn.Module)
_NOT_OF_THE_CONFIG = ("config", "dtype", "torch_dtype", "quantization_config")


def _without_weights(cls: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
    hub = {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}
    if not isinstance(config := kwargs.get("config"), PreTrainedConfig):
        entries = {key: each for key, each in kwargs.items() if key not in _NOT_OF_THE_CONFIG}
        config = cls.config_class.from_pretrained(config or name, **entries)
    for entry in ("quantization_config", *ipex_llm.CONFIG_KEYS):
        vars(config).pop(entry, None)
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
    options = {} if dtype in (None, "auto") else {"dtype": dtype}
    model = internals.from_config(cls, config, **options)
    if model.can_generate() and Repository(os.fspath(name), hub).find("generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(name, **hub)
    return model.eval()


@contextmanager
def low_memory_init() -> Iterator[None]:
    """Models that are built or loaded in here get no weights. `load_low_bit` then fills them.

    Like accelerate's `init_empty_weights`, it holds for all threads while it lasts.
    """
    stock = vars(PreTrainedModel)["from_pretrained"]
    PreTrainedModel.from_pretrained = classmethod(_without_weights)
    try:
        with init_empty_weights(include_buffers=False):
            yield
    finally:
        PreTrainedModel.from_pretrained = stock


def _ties(model: nn.Module) -> dict[str, str]:
    """For each name of a shared parameter, the first one."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    found = {name: first for first, *others in names.values() for name in others}
    return found | getattr(model, "all_tied_weights_keys", {})


def _put(model: nn.Module, name: str, value: Tensor | PackedMatrix, device: Any) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    old = getattr(module, attribute)
    if isinstance(value, PackedMatrix):
        value = PackedWeight(value, old.dtype)
    elif isinstance(old, PackedWeight) and old.is_meta:
        value = old.with_data(value)
    if isinstance(value, PackedWeight):
        return install(module, value.with_data(value.packed.to(device)).as_parameter(), attribute)
    if value.shape != old.shape:
        raise CheckpointError(
            f"{name} is {list(value.shape)} in the checkpoint, and {list(old.shape)} in the model. "
            "Build the model as it was when it was saved."
        )
    value = value.to(device, old.dtype)
    is_parameter = isinstance(old, nn.Parameter)
    setattr(module, attribute, nn.Parameter(value, old.requires_grad) if is_parameter else value)


def _open_ours(repository: Repository) -> SavedCheckpoint:
    quantization = repository.quantization()
    if quantization is None or quantization.values["quant_method"] != METHOD:
        raise CheckpointError(
            f"{repository.config.file} is missing, or was not written by save_low_bit. Load float "
            "weights as usual, and call optimize_model."
        )
    saved = SavedCheckpoint(LowBitConfig(**quantization.values), repository.own_weights())
    saved.verify()
    return saved


def _read_ours(saved: SavedCheckpoint) -> dict[str, Any]:
    stored = (each for path in saved.files for each in tensors_in(path).items())
    return {saved.names[name]: tensor.clone() for name, tensor in stored if name in saved.names}


def _fill(model: nn.Module, repository: Repository) -> None:
    ties, settings, saved = _ties(model), Settings(None), None
    devices: dict[str, Any] = {
        name: "cpu" if each.is_meta else each.device for name, each in tensors_of(model).items()
    }
    give_own_config(model)
    if ipex_llm.low_bit_of(repository):
        imported = ipex_llm.read(model, repository)
        tensors, untrained = imported.tensors, imported.check()
        initialize(model, untrained)
    else:
        saved = _open_ours(repository)
        untrained = saved.match(model, Expectations(model, saved.files))
        initialize(model, untrained)
        saved.prepare(model, saved.settings.backend)
        tensors, ties, settings = _read_ours(saved), ties | saved.tied, saved.settings
    for name, value in tensors.items():
        _put(model, name, value, devices[name])
    for pair in ties.items():
        for name, source in (pair, pair[::-1]):
            if name not in tensors and source in tensors:
                path, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(path), attribute, model.get_parameter(source))
    if saved is not None:
        saved.finish(model)
    set_record(model, Record(settings, []))
    optimize_in_place(model, settings, is_restored=True, untrained=untrained)
    load_head(model, saved or ())


def load_low_bit(model: M, model_path: str | os.PathLike[str]) -> M:
    """Fill `model` with what `save_low_bit` wrote, here or in ipex-llm, and optimize it.

    The model may have any weights, or none. On failure it is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"load_low_bit takes a torch.nn.Module first, not a {type(model).__name__}."
        )
    folder = local(model_path)
    if not Path(folder).is_dir():
        raise CheckpointError(f"{folder} is not a folder. Give the one that save_low_bit wrote.")
    with readable(folder, {}) as arguments, restoring(model), torch.inference_mode(False):
        _fill(model, Repository(folder, arguments))
    return model
