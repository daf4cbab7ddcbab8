"""The `quantization_config` of a checkpoint. docs/checkpoint-format.md describes it."""

from dataclasses import asdict, fields
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..quant.recipe import AUTO, LowBit
from ..settings import Settings

METHOD = "xpu_llm"
FORMAT_VERSION = 3


@register_quantization_config(METHOD)
class LowBitConfig(QuantizationConfigMixin):
    """Give it to Transformers' `from_pretrained`. It takes the options of `optimize_model`."""

    def __init__(self, low_bit: LowBit = AUTO, **entries: Any) -> None:
        self.__dict__.update(entries, low_bit=low_bit, quant_method=METHOD)
        # A checkpoint's has the method, and only its reader knows which file to blame.
        if "quant_method" not in entries:
            self.check()

    def check(self) -> None:
        known = [field.name for field in fields(Settings)]
        if unknown := vars(self).keys() - {"quant_method", *known}:
            raise TypeError(f"LowBitConfig has no {min(unknown)}. It takes: {', '.join(known)}.")
        self.settings()

    @classmethod
    def of(cls, settings: Settings) -> "LowBitConfig":
        return cls(**asdict(settings))

    def settings(self) -> Settings:
        entries = vars(self)
        return Settings(**{f.name: entries[f.name] for f in fields(Settings) if f.name in entries})
