"""The tokens that end an answer."""

from typing import Any


def _eos_ids(holder: Any) -> list[int]:
    ids = getattr(holder, "eos_token_id", None)
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def ending_ids(model: Any, tokenizer: Any) -> list[int]:
    """A chat model's generation config, tokenizer and config often name different ones."""
    # A config that names none has its class's default, which may be a letter in this vocabulary.
    added = tokenizer.added_tokens_decoder
    own = [each for each in _eos_ids(model.config.get_text_config()) if each in added]
    return list(dict.fromkeys([*_eos_ids(model.generation_config), *_eos_ids(tokenizer), *own]))
