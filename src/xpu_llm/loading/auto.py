"""Transformers' Auto classes, with the arguments that make a model low-bit while it loads."""

import os
from pathlib import Path
from typing import Any

import transformers

from ..errors import CheckpointError
from ..settings import Settings, check_calibration
from .config import METHOD, LowBitConfig
from .quantizer import overrides

_OPTIONS = ("optimize_llm", "modules_to_not_convert", "cpu_embedding", "kv_cache", "backend")
_HUB_ARGUMENTS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


def _local(name: str | os.PathLike[str]) -> str:
    name = os.fspath(name)
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _saved_method(name: str, kwargs: dict[str, Any]) -> str | None:
    """The `quant_method` of the checkpoint, if it has one."""
    hub = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
    config, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub)
    quantization = config.get("quantization_config")
    return quantization.get("quant_method", "unknown") if isinstance(quantization, dict) else None


class _AutoModel:
    stock: Any

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *args: Any,
        load_in_low_bit: str | None = None,
        load_in_4bit: bool = False,
        calibration: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Load and optimize a model. The float weights are never all in memory.

        `load_in_4bit=True` means `load_in_low_bit="sym_int4"`. With neither, the weights stay as
        the checkpoint has them. The options of `optimize_model` apply, and any other argument goes
        to Transformers.
        """
        check_calibration(calibration)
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

        method = _saved_method(name, kwargs)
        if method is None:
            kwargs["quantization_config"] = LowBitConfig.of(settings)
        elif method != METHOD:
            raise ValueError(
                f"{name} is quantized with {method}, which xpu_llm cannot read. Use the model's "
                "float checkpoint."
            )
        token = overrides.set(given)
        try:
            return cls.stock.from_pretrained(name, *args, **kwargs)
        finally:
            overrides.reset(token)

    @classmethod
    def load_low_bit(cls, folder: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """Load what `save_low_bit` wrote. The arguments are those of `from_pretrained`."""
        if _saved_method(_local(folder), kwargs) != METHOD:
            raise CheckpointError(
                f"{Path(folder, 'config.json')} is missing, or was not written by save_low_bit. "
                "Load a float checkpoint with from_pretrained(..., load_in_low_bit=...)."
            )
        return cls.from_pretrained(folder, *args, **kwargs)


class AutoModelForCausalLM(_AutoModel):
    stock = transformers.AutoModelForCausalLM
