"""The options of `optimize_model`, checked, and what an optimized model remembers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .backends import BACKEND_NAMES
from .errors import check_switch, choose
from .kv import CACHE_NAMES
from .quant.llama_cpp_names import is_mix
from .quant.recipe import AUTO, LowBit, Recipe, checked


@dataclass
class Settings:
    low_bit: LowBit = AUTO
    optimize_llm: bool = True
    modules_to_not_convert: list[str] = field(default_factory=list)
    cpu_embedding: bool = False
    kv_cache: str = "auto"
    backend: str = "auto"
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        if is_mix(self.low_bit):
            self.mixed_precision = True
        self.low_bit = checked(self.low_bit)
        for name in ("optimize_llm", "cpu_embedding", "mixed_precision"):
            check_switch(name, getattr(self, name))
        self.kv_cache = choose("KV cache", self.kv_cache, CACHE_NAMES)
        self.backend = choose("backend", self.backend, BACKEND_NAMES)
        self.modules_to_not_convert = _names(self.modules_to_not_convert)
        if self.mixed_precision and isinstance(self.low_bit, float):
            raise ValueError("A budget of bits mixes formats by itself. Leave out mixed_precision.")
        if not self.optimize_llm and self.asks_for_8_bit_cache:
            raise ValueError(
                f"kv_cache={self.kv_cache!r} needs optimize_llm=True: without it, only the linear "
                "layers are swapped."
            )

    @property
    def asks_for_8_bit_cache(self) -> bool:
        return self.kv_cache not in ("auto", "normal")

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.low_bit, bool(self.mixed_precision))


def _names(given: Any) -> list[str]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    names: list[Any] = [] if not given else [given] if is_one else list(given)
    if not all(isinstance(name, str) for name in names):
        raise TypeError('modules_to_not_convert takes module names, such as ["lm_head"].')
    return names


@dataclass
class Record:
    settings: Settings
    notes: list[str]


def record_of(model: nn.Module) -> Record | None:
    return vars(model).get("_xpu_llm")


def settings_of(model: Any) -> Settings:
    record = record_of(model)
    assert record is not None
    return record.settings


def set_record(model: nn.Module, record: Record) -> None:
    vars(model)["_xpu_llm"] = record


def add_notes(model: nn.Module, notes: list[str]) -> None:
    record = record_of(model)
    assert record is not None
    record.notes += notes
