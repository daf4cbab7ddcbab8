"""Loads Transformers folders that another tool quantized."""

import copy
import textwrap
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils import ADAPTER_CONFIG_NAME

from ...settings import Settings
from ..contradictions import LAYER_COUNTS
from . import ipex_llm
from .assembly import Imported, assemble, check_against, model_of, skeleton
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8, ModelOpt
from .gptq import Gptq
from .layout import Layout
from .matching import Matcher
from .repacking import Repacker, outline, tables_of
from .repository import CONFIG_KEYS, HUB_ARGUMENTS, SIDE_FILES, Entries, Repository
from .stored import StoredTensors

_LAYOUTS: dict[str, type[Layout]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
}
# Masks and position tables are computed from the configuration alone.
_MOST_BUFFER_BYTES = 4 << 30
_HUB_DEFAULTS = dict.fromkeys(HUB_ARGUMENTS) | {
    "force_download": False,
    "local_files_only": False,
    "subfolder": "",
}


def layout_of(quantization: Entries) -> Layout:
    method = quantization.need(str, "quant_method").lower()
    if method not in _LAYOUTS:
        raise quantization.unsupported(f"the {method} method", f"one of {', '.join(_LAYOUTS)}")
    return _LAYOUTS[method](quantization)


def _completed(repository: Repository, quantization: Entries) -> Entries:
    """With what only the writer's side file says, which its own loader would go by."""
    method = quantization.need(str, "quant_method").lower()
    for file in SIDE_FILES:
        # GPTQModel uses AutoGPTQ's file for its other methods too.
        is_shared = file == "quantize_config.json" and method in ("awq", "fp8")
        if (SIDE_FILES[file] == method or is_shared) and (side := repository.entries(file)):
            together = quantization.values | side.values
            # Early versions of AutoRound give their own name here, and GPTQ's in config.json.
            if together["quant_method"] == "intel/auto-round":
                together["quant_method"] = method
            layout_of(Entries(together, side.file))
            ours, theirs = (each.get(str, "checkpoint_format") for each in (quantization, side))
            if ours and theirs and ours.lower() != theirs.lower():
                raise side.damaged(f"has the {theirs} layout, and config.json the {ours} layout")
            given = {key: each for key, each in quantization.values.items() if each is not None}
            quantization = Entries(side.values | given, quantization.file)
    return quantization


def _check_no_adapter(repository: Repository) -> None:
    """Transformers would apply one that lies beside the weights."""
    if adapter := repository.find(ADAPTER_CONFIG_NAME):
        raise ValueError(
            f"{adapter} describes an adapter, which importing would leave out. Move the adapter's "
            "files to a folder of their own, and add it with peft.PeftModel.from_pretrained."
        )


def check_layer_counts(config: Entries, tensors: int) -> None:
    """Even a model without memory takes time and space for each layer."""
    for entries in (config, config.child("text_config")):
        for key in LAYER_COUNTS:
            if isinstance(claimed := entries.values.get(key), int) and claimed > tensors:
                raise config.damaged(f"has {key}={claimed}, with only {tensors} tensors stored")


def _config(repository: Repository, code: dict[str, Any], options: dict[str, Any]) -> Any:
    """The float model's configuration. The entries that `options` override leave it."""
    config = options.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        dtypes = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
        config, unused = transformers.AutoConfig.from_pretrained(
            config or repository.name,
            return_unused_kwargs=True,
            **repository.hub,
            **code,
            **options,
        )
        kept = {key: value for key, value in options.items() if key in unused}
        options.clear()
        options.update(kept | dtypes)
    for each in (config, config.get_text_config()):
        for key in (*CONFIG_KEYS, *ipex_llm.CONFIG_KEYS):
            vars(each).pop(key, None)
    return config


def _remote_class(stock: Any, repository: Repository, config: Any, code: dict[str, Any]) -> Any:
    reference = getattr(config, "auto_map", {}).get(stock.__name__)
    if not (reference and code["trust_remote_code"]):
        return None
    found = get_class_from_dynamic_module(
        reference, repository.name, code_revision=code["code_revision"], **repository.hub
    )
    found.register_for_auto_class(auto_class=stock)
    return add_generation_mixin_to_remote_model(found)


def _empty_model(
    stock: Any, repository: Repository, code: dict[str, Any], options: dict[str, Any]
) -> Any:
    try:
        config = _config(repository, code, options)
        remote = _remote_class(stock, repository, config, code)
        model = skeleton(stock, config, remote, trust_remote_code=code["trust_remote_code"])
    except (RuntimeError, TypeError, ArithmeticError, StrictDataclassError) as error:
        problem = textwrap.shorten(str(error), 200)
        raise repository.config.damaged(f"describes no possible model ({problem})") from error
    if (size := sum(buffer.nbytes for buffer in model.buffers())) > _MOST_BUFFER_BYTES:
        raise repository.config.damaged(f"asks for {size >> 30} GiB of tables beside the weights")
    return model


def _sorted(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of the arguments of `from_pretrained`, those for remote code, and those for the model."""
    options = {key: value for key, value in kwargs.items() if key not in HUB_ARGUMENTS}
    return {key: options.pop(key, None) for key in ("trust_remote_code", "code_revision")}, options


def without_weights(stock: Any, repository: Repository, kwargs: dict[str, Any]) -> Any:
    """The model that `from_pretrained` would build. Only its config is downloaded."""
    return _empty_model(stock, repository, *_sorted(kwargs))


def settle_ties(model: Any, tensors: dict[str, Any]) -> list[Tensor]:
    """Tied weights that are stored twice are copies, or differ because one was quantized.

    Returns the tensors that it read.
    """
    tied = model.all_tied_weights_keys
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
    tied.clear()
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    return read


def _release_replaced(model: Any, stored: StoredTensors) -> None:
    """The model keeps the files mapped, also where it holds a cast or low-bit copy."""
    used = {each.data_ptr() for each in model.state_dict().values() if isinstance(each, Tensor)}
    for tensor in stored.left.values():
        if tensor.data_ptr() not in used:
            stored.mapped.release(tensor)


def _read(model: Any, layout: Layout, stored: StoredTensors, key_mapping: Any) -> Imported:
    matcher = Matcher(model, stored, key_mapping)
    layers = {f"{each.name_in_model}.weight": each for each in matcher.layers(layout.markers)}
    found = {name: layout.read(layer) for name, layer in layers.items()}
    tensors: dict[str, Any] = matcher.floats()
    for name, layer in layers.items():
        if name in tensors:
            raise layer.damaged("weight", "is stored both quantized and as floats")
        tensors[name] = outline(layer, found[name])
    for each in settle_ties(model, tensors):
        stored.mapped.release(each)
    imported = Imported(str(stored.place), model.config, tensors, model_class=type(model))
    # Every name and shape is checked before the first matrix takes memory or time.
    check_against(model, imported)

    repacker, tables = Repacker(), tables_of(model)
    for name, layer in layers.items():
        tensors[name] = repacker.repack(layer, found.pop(name), name in tables)
    imported.notes += dict.fromkeys(layout.notes + matcher.notes + repacker.notes)
    return imported


def load(
    stock: Any,
    repository: Repository,
    quantization: Entries | None,
    settings: Settings,
    **kwargs: Any,
) -> Any:
    """Without a `quantization`, it is ipex-llm's. `kwargs` are those of `from_pretrained`."""
    code, options = _sorted(kwargs)
    generation_config, stored = options.pop("generation_config", None), None
    _check_no_adapter(repository)
    if quantization is None:
        empty = _empty_model(stock, repository, code, options)
        tensors = ipex_llm.read(empty, repository)
        settle_ties(empty, tensors)
        imported = Imported(str(repository.place), empty.config, tensors, model_class=type(empty))
    else:
        layout = layout_of(_completed(repository, quantization))
        paths = repository.foreign_weights(layout.file_stems(), options.pop("variant", None))
        stored = StoredTensors(repository.place, paths)
        check_layer_counts(repository.config, len(stored.left))
        empty = _empty_model(stock, repository, code, options)
        imported = _read(empty, layout, stored, options.pop("key_mapping", None))
        imported.files += paths
    if settings.low_bit is not None:
        imported.notes.append(
            "load_in_low_bit applies only to the weights that the checkpoint stores as floats"
        )
    result = assemble(stock, imported, settings, **options)
    model = model_of(result)
    if stored is not None:
        _release_replaced(model, stored)
    model.name_or_path = model.config.name_or_path = repository.name
    if model.can_generate():
        model.adjust_generation_fn(
            generation_config,
            True,
            None,
            repository.name,
            **_HUB_DEFAULTS | repository.hub,
            trust_remote_code=code["trust_remote_code"],
        )
    return result
