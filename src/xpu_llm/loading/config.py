"""The `quantization_config` of a checkpoint. docs/checkpoint-format.md describes it."""

from dataclasses import asdict, fields
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..settings import Settings

METHOD = "xpu_llm"
FORMAT_VERSION = 2


@register_quantization_config(METHOD)
class LowBitConfig(QuantizationConfigMixin):
    """Holds anything that it is given: only the reader knows which file to blame for it."""

    def __init__(self, **entries: Any) -> None:
        self.__dict__.update(entries, quant_method=METHOD)

    @classmethod
    def of(cls, settings: Settings) -> "LowBitConfig":
        return cls(**asdict(settings))

    def settings(self) -> Settings:
        entries = vars(self)
        return Settings(**{f.name: entries[f.name] for f in fields(Settings) if f.name in entries})
