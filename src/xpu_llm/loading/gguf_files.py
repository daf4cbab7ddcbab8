"""Loads the GGUF files that a name has led to, and applies what came with them."""

import os
from typing import Any

from ..importers.gguf.finding import Found
from ..importers.gguf.header import Header
from ..importers.gguf.tokenizer import Vocabulary
from ..settings import Settings, add_notes
from .gguf_sampling import apply_sampling
from .importing import import_gguf, model_of

Projector = bool | str | os.PathLike[str] | None


def _stop_at(model: Any, header: Header, stops: list[str]) -> list[str]:
    """Only tokens: with `stop_strings`, `generate` would fail unless it were given a tokenizer."""
    vocabulary, generation = Vocabulary(header), model.generation_config
    ids, own = {text: vocabulary.marker_id(text) for text in stops}, generation.eos_token_id
    endings = [*(own if isinstance(own, list) else [own]), *ids.values()]
    generation.eos_token_id = [each for each in dict.fromkeys(endings) if each is not None] or None
    texts = [text for text, index in ids.items() if index is None]
    return [f"to stop where Ollama does, pass stop_strings={texts} to generate"] * bool(texts)


def _configure(model: Any, found: Found) -> list[str]:
    """Returns notes on what the generation config cannot hold."""
    header, pulled = found.model.header(), found.pulled
    unused = apply_sampling(model.generation_config, header, pulled.parameters if pulled else {})
    unused = [*(pulled.unused if pulled else ()), *unused]
    whose = "Ollama's" if pulled else "some of the file's"
    notes = [f"{whose} settings are not applied: {', '.join(unused)}"] * bool(unused)
    return notes + (_stop_at(model, header, pulled.stops) if pulled and pulled.stops else [])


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
    result, tokenizer = import_gguf(
        stock, path, settings, with_tokenizer=with_tokenizer, mmproj=projector, **options
    )
    if options.get("generation_config") is None:
        add_notes(model := model_of(result), _configure(model, found))
    return result, tokenizer
