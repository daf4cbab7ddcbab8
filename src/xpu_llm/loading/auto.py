"""Transformers' Auto classes, with the arguments that make a model low-bit while it loads."""

import gc
import os
from pathlib import Path
from typing import Any

import transformers

from ..errors import CheckpointError
from ..models import MODEL_TYPES
from ..quant.recipe import LowBit
from ..settings import Settings
from .calibration import Statistics, check_calibration, gather
from .config import METHOD, LowBitConfig
from .importers import gguf, hub
from .importers.repository import Entries, Repository
from .quantizer import Request, requesting

_OPTIONS = (
    "optimize_llm",
    "modules_to_not_convert",
    "cpu_embedding",
    "kv_cache",
    "backend",
    "mixed_precision",
)


def _local(name: str | os.PathLike[str]) -> str:
    name = os.fspath(name)
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _method(quantization: Entries | None) -> Any:
    return None if quantization is None else quantization.values["quant_method"]


class _AutoModel:
    stock: Any

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *args: Any,
        load_in_low_bit: LowBit = None,
        load_in_4bit: bool = False,
        calibration: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Load and optimize a model. The float weights are never all in memory.

        `load_in_4bit=True` means `load_in_low_bit="sym_int4"`. With neither, the weights stay as
        the checkpoint has them, which includes GPTQ, AWQ, compressed-tensors and FP8 weights. The
        options of `optimize_model` apply, and any other argument goes to Transformers.
        """
        given = {key: kwargs.pop(key) for key in _OPTIONS if key in kwargs}
        low_bit = "sym_int4" if load_in_low_bit is None and load_in_4bit else load_in_low_bit
        settings = Settings(low_bit, **given)
        if low_bit is not None:
            given["low_bit"] = low_bit
        if kwargs.pop("quantization_config", None) is not None:
            raise ValueError("Pass load_in_low_bit instead of a quantization_config.")
        name = _local(pretrained_model_name_or_path)
        # Our kernels do that work, so there is no need to download any.
        kwargs.setdefault("use_kernels", False)

        repository = Repository(name, kwargs)
        if repository.config.values.get("model_type") in MODEL_TYPES:
            # We have our own code for these, and scripts written for theirs all pass True.
            kwargs["trust_remote_code"] = False
        quantization = repository.quantization()
        method = _method(quantization)
        calibration = check_calibration(calibration, settings, is_low_bit=quantization is not None)
        if quantization is not None and method != METHOD:
            if args:
                raise TypeError(f"A {method} checkpoint takes keyword arguments only.")
            return hub.load(cls.stock, repository, quantization, settings, **kwargs)

        def load(gathered: Statistics | None = None) -> Any:
            ours = {} if method else {"quantization_config": LowBitConfig.of(settings)}
            with requesting(Request(given, gathered or {})):
                return cls.stock.from_pretrained(name, *args, **kwargs, **ours)

        if calibration is None:
            return load()
        # A first low-bit model stands in for the float one, and is gone before the second loads.
        gathered = gather(load(), calibration)
        gc.collect()
        return load(gathered)

    @classmethod
    def load_low_bit(cls, folder: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """Load what `save_low_bit` wrote. The arguments are those of `from_pretrained`."""
        if _method(Repository(_local(folder), kwargs).quantization()) != METHOD:
            raise CheckpointError(
                f"{Path(folder, 'config.json')} is missing, or was not written by save_low_bit. "
                "Load a float checkpoint with from_pretrained(..., load_in_low_bit=...)."
            )
        return cls.from_pretrained(folder, *args, **kwargs)


class AutoModelForCausalLM(_AutoModel):
    stock = transformers.AutoModelForCausalLM

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str], **kwargs: Any) -> tuple[Any, Any]:
        """Load a GGUF file as `(model, tokenizer)`. The weights keep their values and their size.

        The options of `optimize_model` apply, and `dtype` and `device_map` go to Transformers.
        With `with_tokenizer=False`, the tokenizer is None.
        """
        given = {key: kwargs.pop(key) for key in _OPTIONS if key in kwargs}
        return gguf.load(cls.stock, Path(_local(path)), Settings(None, **given), **kwargs)
