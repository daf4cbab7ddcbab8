"""Loads the GGUF files that a name has led to, and applies what came with them."""

import os
from typing import Any

from ..importers.gguf.finding import Found
from ..importers.gguf.tokenizer import Vocabulary
from ..settings import Settings, add_notes
from .importing import import_gguf, model_of

Projector = bool | str | os.PathLike[str] | None


def _stop_at(model: Any, found: Found) -> list[str]:
    """Only tokens: with `stop_strings`, `generate` would fail unless it were given a tokenizer."""
    vocabulary, generation = Vocabulary(found.model.header()), model.generation_config
    ids, own = {text: vocabulary.marker_id(text) for text in found.stops}, generation.eos_token_id
    endings = [*(own if isinstance(own, list) else [own]), *ids.values()]
    generation.eos_token_id = [each for each in dict.fromkeys(endings) if each is not None] or None
    texts = [text for text, index in ids.items() if index is None]
    return [f"to stop where Ollama does, pass stop_strings={texts} to generate"] * bool(texts)


def load_found(
    stock: Any,
    found: Found,
    settings: Settings,
    *,
    with_tokenizer: bool = True,
    mmproj: Projector = None,
    **options: Any,
) -> tuple[Any, Any]:
    path, projector = found.with_projector(mmproj).fetch(with_tokenizer)
    has_stops = found.stops and options.get("generation_config") is None
    result, tokenizer = import_gguf(
        stock, path, settings, with_tokenizer=with_tokenizer, mmproj=projector, **options
    )
    model = model_of(result)
    add_notes(model, found.notes + (_stop_at(model, found) if has_stops else []))
    return result, tokenizer
