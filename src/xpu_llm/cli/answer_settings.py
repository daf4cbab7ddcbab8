"""What options and `/set` choose for an answer. None leaves a choice to the model."""

import argparse
from dataclasses import dataclass, fields, replace
from typing import Any

from typer import BadParameter

from xpu_llm_cli import values

from .text import typed

SAMPLING = ("do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_PARSERS: dict[str, Any] = {
    "system": str,
    "think": values.switch,
    "temperature": values.temperature,
    "top_p": values.share,
    "top_k": values.top_k,
    "min_p": values.share,
    "repeat_penalty": values.penalty,
    "seed": values.seed,
    "max_new_tokens": values.count,
    "max_model_len": values.count,
}
# Ollama's and Transformers'.
_OTHER_NAMES = {
    "num_predict": "max_new_tokens",
    "num_ctx": "max_model_len",
    "repetition_penalty": "repeat_penalty",
}


@dataclass(frozen=True)
class AnswerSettings:
    system: str | None = None
    think: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    seed: int | None = None
    max_new_tokens: int | None = None
    max_model_len: int | None = None

    @classmethod
    def of(cls, options: argparse.Namespace) -> "AnswerSettings":
        self = cls(**{each.name: getattr(options, each.name) for each in fields(cls)})
        return self if self.system is None else replace(self, system=typed(self.system, "--system"))

    def with_text(self, name: str, text: str) -> "AnswerSettings":
        name = name.lower().replace("-", "_")
        if (name := _OTHER_NAMES.get(name, name)) not in _PARSERS:
            raise ValueError(f"There is no setting {name}. They are: {', '.join(_PARSERS)}.")
        try:
            value: Any = None if text == "default" else _PARSERS[name](text)
        except BadParameter as error:
            raise ValueError(f"For {name}, {error.message}") from error
        return replace(self, **{name: value})

    def sampling(self, own: dict[str, Any]) -> dict[str, Any]:
        """Fields of a generation config, given the model's `own`."""
        given = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        given = {name: value for name, value in given.items() if value is not None}
        # To narrow the choice is to ask for one.
        chosen = own | given | ({"do_sample": True} if given else {})
        if chosen["temperature"] == 0 or not chosen["do_sample"]:
            chosen = dict.fromkeys(SAMPLING) | {"do_sample": False}
        return chosen | {"repetition_penalty": self.repeat_penalty or own["repetition_penalty"]}
