"""Reads Transformers folders that another tool quantized."""

import copy
import math
import textwrap
import warnings
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils import ADAPTER_CONFIG_NAME

from ..checkpoints.contradictions import LAYER_COUNTS
from ..checkpoints.files import tensors_in
from ..checkpoints.repository import CONFIG_KEYS, HUB_ARGUMENTS, SIDE_FILES, Entries, Repository
from . import ipex_llm
from .autoround import AutoRound
from .awq import Awq
from .bitsandbytes import BitsAndBytes
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .headers import outlines
from .imported import Imported, settle_ties, skeleton
from .layout import Layout
from .matching import Matching
from .modelopt import ModelOpt
from .progress import importing
from .repacking import Repacker
from .small_floats import Mxfp4
from .stored import StoredTensors

_LAYOUTS: dict[str, type[Layout]] = {
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "bitsandbytes": BitsAndBytes,
}
# Masks and position tables are computed from the configuration alone.
_MOST_BUFFER_BYTES = 4 << 30
_CODE = ("trust_remote_code", "code_revision")
_DTYPES = ("dtype", "torch_dtype")
_FOR_READING = (*HUB_ARGUMENTS, *_CODE, "config", "variant", "key_mapping")


def layout_of(quantization: Entries) -> Layout:
    method = quantization.need(str, "quant_method").lower().removeprefix("intel/")
    if method not in _LAYOUTS:
        raise quantization.unsupported(
            f"the {method} method", f"a GGUF file, one of {', '.join(_LAYOUTS)}"
        )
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


def _config(repository: Repository, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The float model's configuration, and the arguments that it has not used up."""
    options = {key: each for key, each in kwargs.items() if key not in _FOR_READING}
    if isinstance(config := kwargs.get("config"), transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        entries = {key: each for key, each in options.items() if key not in _DTYPES}
        code = {key: kwargs.get(key) for key in _CODE}
        config, unused = transformers.AutoConfig.from_pretrained(
            config or repository.name, return_unused_kwargs=True, **repository.hub | code | entries
        )
        options = {key: each for key, each in options.items() if key in (*unused, *_DTYPES)}
    for each in (config, config.get_text_config()):
        for key in (*CONFIG_KEYS, *ipex_llm.CONFIG_KEYS):
            vars(each).pop(key, None)
    return config, options


def _remote_class(stock: Any, repository: Repository, config: Any, kwargs: dict[str, Any]) -> Any:
    reference = getattr(config, "auto_map", {}).get(stock.__name__)
    if not (reference and kwargs.get("trust_remote_code")):
        return None
    found = get_class_from_dynamic_module(
        reference, repository.name, code_revision=kwargs.get("code_revision"), **repository.hub
    )
    found.register_for_auto_class(auto_class=stock)
    return add_generation_mixin_to_remote_model(found)


def _empty_model(
    stock: Any, repository: Repository, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    try:
        config, options = _config(repository, kwargs)
        remote = _remote_class(stock, repository, config, kwargs)
        model = skeleton(stock, config, remote, trust_remote_code=kwargs.get("trust_remote_code"))
    except (RuntimeError, TypeError, ArithmeticError, StrictDataclassError) as error:
        problem = textwrap.shorten(str(error), 200)
        raise repository.config.damaged(f"describes no possible model ({problem})") from error
    if (size := sum(buffer.nbytes for buffer in model.buffers())) > _MOST_BUFFER_BYTES:
        raise repository.config.damaged(f"asks for {size >> 30} GiB of tables beside the weights")
    return model, options


def without_weights(stock: Any, repository: Repository, kwargs: dict[str, Any]) -> Any:
    """The model that `from_pretrained` would build. Only its config is downloaded."""
    return _empty_model(stock, repository, kwargs)[0]


def _matched(
    model: Any, layout: Layout, stored: StoredTensors, key_mapping: Any
) -> tuple[Imported, Matching, Repacker]:
    """Every name and shape is checked before the first matrix takes memory or time."""
    matching = Matching(model, stored, layout, key_mapping)
    repacker = Repacker(model, matching)
    tensors = matching.floats | {name: repacker.outline(name) for name in matching.coded}
    imported = Imported(str(stored.place), model, tensors, files=stored.paths)
    imported.check()
    return imported, matching, repacker


def _read(model: Any, layout: Layout, stored: StoredTensors, key_mapping: Any) -> Imported:
    imported, matching, repacker = _matched(model, layout, stored, key_mapping)
    if unused := matching.unused:
        note = f"has no place for {len(unused)} tensors, such as {min(unused)}"
        imported.notes.append(note := f"a {type(model).__name__} {note}")
        warnings.warn(f"xpu_llm: {stored.place}: {note}", stacklevel=2)
    stored.release()
    for name in importing(repacker.names, lambda name: math.prod(matching.sizes(name))):
        imported.tensors[name] = repacker.repack(name)
        stored.release()
    imported.stored = {**stored.tensors, **matching.decoders()}
    settle_ties(model, imported.tensors)
    stored.release()
    imported.notes += dict.fromkeys(layout.notes + matching.notes + repacker.notes)
    return imported


def read(
    stock: Any, repository: Repository, quantization: Entries | None, kwargs: dict[str, Any]
) -> tuple[Imported, dict[str, Any]]:
    """Without a `quantization`, it is ipex-llm's.

    Also returns those of `from_pretrained`'s arguments that are still to be applied.
    """
    _check_no_adapter(repository)
    if quantization is None:
        empty, options = _empty_model(stock, repository, kwargs)
        imported = ipex_llm.read(empty, repository)
        imported.check()
        return imported, options
    layout = layout_of(_completed(repository, quantization))
    names, key_mapping = (layout.file_stems(), kwargs.get("variant")), kwargs.get("key_mapping")
    if (headers := outlines(repository, *names)) is not None:
        stored = StoredTensors(repository.place, headers)
        check_layer_counts(repository.config, len(stored.tensors))
        _matched(without_weights(stock, repository, kwargs), layout, stored, key_mapping)
    files = {path: tensors_in(path) for path in repository.foreign_weights(*names)}
    stored = StoredTensors(repository.place, files)
    check_layer_counts(repository.config, len(stored.tensors))
    empty, options = _empty_model(stock, repository, kwargs)
    return _read(empty, layout, stored, key_mapping), options
