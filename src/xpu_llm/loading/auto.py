"""Transformers' Auto classes, with the arguments that make a model low-bit while it loads."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import transformers

from ..checkpoints.json_files import readable
from ..checkpoints.repository import HUB_ARGUMENTS, Entries, Repository, local
from ..errors import CheckpointError, check_spelling, check_switch
from ..importers import hub, ipex_llm
from ..importers.gguf.finding import Found, find, find_if_gguf
from ..models import MODEL_TYPES
from ..parallel import join
from ..patches.generation.drafting import attach_draft
from ..quant.calibration.text import check_calibration
from ..quant.recipe import AUTO, LowBit
from ..settings import Settings
from .calibrating import calibrated
from .config import METHOD, LowBitConfig
from .gguf_files import load_found
from .importing import import_folder, model_of
from .request import Request, requesting

_DRAFT_FORMAT = "sym_int4"
_OPTIONS = tuple(field.name for field in fields(Settings) if field.name != "low_bit")
_NAMED = ("load_in_low_bit", "load_in_4bit", "calibration", "speculative", "quantization_config")
# A GGUF file brings no code.
_NOT_FOR_GGUF = (*HUB_ARGUMENTS, "trust_remote_code", "code_revision", "gguf_file")


def _method(quantization: Entries | None) -> Any:
    return None if quantization is None else quantization.values["quant_method"]


def _options_of(config: Any) -> dict[str, Any]:
    if not isinstance(config, LowBitConfig):
        raise ValueError(
            f"A {type(config).__name__} is no quantization_config for xpu_llm. Pass "
            "load_in_low_bit, or a LowBitConfig. A quantized checkpoint needs neither."
        )
    return asdict(config.settings())


def _hub_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}


def _load_gguf(stock: Any, found: Found, given: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    options = {key: value for key, value in kwargs.items() if key not in _NOT_FOR_GGUF}
    settings = Settings(None, **{key: value for key, value in given.items() if key != "low_bit"})
    return load_found(stock, found, settings, **options)


class LowBitAuto:
    stock: Any

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *args: Any,
        load_in_low_bit: LowBit = None,
        load_in_4bit: bool = False,
        calibration: Any = None,
        speculative: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Load and optimize a model. The float weights are never all in memory.

        `load_in_4bit=True` means `load_in_low_bit="auto"`. With neither, the weights stay as
        the checkpoint has them, which includes GPTQ, AWQ, compressed-tensors, FP8 and GGUF weights.
        `speculative=True` also loads a sym_int4 copy, which drafts tokens for `generate`. With
        a `distributed_config`, each process loads its share: see docs/parallelism.md. The options
        of `optimize_model` apply, and any other argument goes to Transformers.
        """
        check_spelling(kwargs, _OPTIONS + _NAMED)
        check_switch("load_in_4bit", load_in_4bit)
        check_switch("speculative", speculative)
        given = {}
        if (config := kwargs.pop("quantization_config", None)) is not None:
            given = _options_of(config)
        given |= {key: kwargs.pop(key) for key in _OPTIONS if key in kwargs}
        if load_in_low_bit is not None or load_in_4bit:
            given["low_bit"] = AUTO if load_in_low_bit is None else load_in_low_bit
        # A bad option should fail before anything is downloaded.
        Settings(**given)
        name = local(pretrained_model_name_or_path)
        # Our kernels do that work, so there is no need to download any.
        kwargs.setdefault("use_kernels", False)
        if found := find_if_gguf(name, _hub_arguments(kwargs), kwargs.get("gguf_file")):
            if args or speculative or calibration is not None or kwargs.get("config") is not None:
                raise ValueError(
                    f"{name} is a GGUF file, which takes no positional arguments, config, "
                    "calibration or speculative=True. Load the float checkpoint for those."
                )
            return cls._load_gguf(name, found, given, kwargs)
        with readable(name, kwargs) as kwargs:
            repository = Repository(name, kwargs)
            if speculative and (repository.quantization() or ipex_llm.low_bit_of(repository)):
                raise ValueError(f"speculative=True needs float weights, and {name} is low-bit.")
            result = cls._load(repository, given, calibration, args, kwargs)
            if speculative:
                drafts = given | {"low_bit": _DRAFT_FORMAT, "mixed_precision": False}
                draft = cls._load(repository, drafts, None, args, kwargs)
                attach_draft(model_of(result), model_of(draft))
            return result

    @classmethod
    def _load_gguf(
        cls, name: str, found: Found, given: dict[str, Any], kwargs: dict[str, Any]
    ) -> Any:
        stock = transformers.AutoModelForCausalLM
        if cls.stock is transformers.AutoModelForImageTextToText:
            kwargs = {"mmproj": True} | kwargs
        elif cls.stock is not stock:
            raise ValueError(
                f"{name} is a GGUF file, which only AutoModelForCausalLM and "
                f"AutoModelForImageTextToText load. Give {cls.__name__} the original checkpoint."
            )
        if given.get("low_bit") is not None:
            warnings.warn(
                f"{name} is a GGUF file, and keeps the formats that it has. To get "
                f"{given['low_bit']}, load the float checkpoint.",
                stacklevel=3,
            )
        return _load_gguf(stock, found, given, kwargs | {"with_tokenizer": False})[0]

    @classmethod
    def _load(
        cls,
        repository: Repository,
        given: dict[str, Any],
        calibration: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        settings = replace(Settings(None), **given)
        if repository.config.values.get("model_type") in MODEL_TYPES:
            # We have our own code for these, and scripts written for theirs all pass True.
            kwargs = kwargs | {"trust_remote_code": False}
        quantization = repository.quantization()
        method = "ipex-llm" if ipex_llm.low_bit_of(repository) else _method(quantization)
        calibration = check_calibration(calibration, settings.low_bit, method is not None)
        if method not in (None, METHOD):
            if args:
                raise TypeError(f"A {method} checkpoint takes keyword arguments only.")
            return import_folder(cls.stock, repository, quantization, settings, kwargs)
        own = dict(kwargs)
        ranks = join(own, lambda: hub.without_weights(cls.stock, repository, own))
        if quantization is not None and (hashes := quantization.get(dict, "hashes")):
            hub.check_layer_counts(repository.config, len(hashes))

        def load(chosen: Settings, request: Request, arguments: dict[str, Any]) -> Any:
            ours = {} if method else {"quantization_config": LowBitConfig.of(chosen)}
            with requesting(replace(request, offload_folder=kwargs.get("offload_folder"))):
                return cls.stock.from_pretrained(repository.name, *args, **arguments, **ours)

        @contextmanager
        def stand_in(rough: Settings) -> Iterator[Any]:
            # No rank's device has room for the whole model.
            placed = own if ranks is None else own | {"device_map": None}
            yield model_of(load(rough, Request(), placed))

        if calibration is None:
            return load(settings, Request(given, ranks=ranks), own)
        with calibrated(stand_in, settings, calibration, ranks) as statistics:
            return load(settings, Request(given, statistics, ranks=ranks), own)

    @classmethod
    def load_low_bit(cls, folder: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """Load what `save_low_bit` wrote. The arguments are those of `from_pretrained`."""
        with readable(local(folder), kwargs) as arguments:
            repository = Repository(local(folder), arguments)
        if _method(repository.quantization()) != METHOD and not ipex_llm.low_bit_of(repository):
            raise CheckpointError(
                f"{Path(folder, 'config.json')} is missing, or was not written by save_low_bit. "
                "Load a float checkpoint with from_pretrained(..., load_in_low_bit=...)."
            )
        return cls.from_pretrained(folder, *args, **kwargs)


class AutoModelForCausalLM(LowBitAuto):
    stock = transformers.AutoModelForCausalLM

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str], **kwargs: Any) -> tuple[Any, Any]:
        """Load a GGUF file as `(model, tokenizer)`. The weights keep their values and their size.

        `path` may also be a folder, a name on the Hub such as "org/repo:Q4_K_M", or one of
        Ollama's. `mmproj` is the path of a vision projector, or True to find it. The options of
        `optimize_model` apply, and `dtype` and `device_map` go to Transformers. With
        `with_tokenizer=False`, the tokenizer is None.
        """
        check_spelling(kwargs, (*_OPTIONS, "mmproj", "with_tokenizer"))
        given = {key: kwargs.pop(key) for key in _OPTIONS if key in kwargs}
        # A bad option should fail before anything is downloaded.
        Settings(None, **given)
        found = find(local(path), _hub_arguments(kwargs), kwargs.get("gguf_file"))
        return _load_gguf(cls.stock, found, given, {"use_kernels": False} | kwargs)
