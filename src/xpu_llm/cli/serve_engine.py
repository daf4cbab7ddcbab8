"""Loads what `xpu-llm serve` runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..serving.engine import Engine, EngineOptions
from .model import ModelOptions, context_of


@contextmanager
def open_engine(chosen: ModelOptions, options: EngineOptions) -> Iterator[Engine]:
    """A running engine, with the model, its adapters, and the other ranks' processes."""
    if options.adapters or options.tp * options.pp > 1:
        raise ValueError("The engine does not have that yet.")
    model, tokenizer = chosen.load()
    context_of(model.config, options.request_tokens, "--max-model-len")
    with Engine(model, tokenizer, options) as engine:
        yield engine
