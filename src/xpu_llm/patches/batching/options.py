"""Generation options in a batch: Transformers would drop those that need a request's own tokens."""

import inspect
import weakref
from collections.abc import Callable
from copy import copy
from typing import Any

import torch
import transformers
from torch import Tensor

# In the order in which `generate` applies them.
_BY_REQUEST: dict[str, Callable[[Any, Any], Any]] = {
    "sequence_bias": lambda value, _: transformers.SequenceBiasLogitsProcessor(value),
    "repetition_penalty": lambda value, _: transformers.RepetitionPenaltyLogitsProcessor(value),
    "no_repeat_ngram_size": lambda value, _: transformers.NoRepeatNGramLogitsProcessor(value),
    "bad_words_ids": transformers.NoBadWordsLogitsProcessor,
}
_NEUTRAL_AT_ONE = (
    "repetition_penalty",
    "encoder_repetition_penalty",
    "guidance_scale",
    "num_beams",
)
_REFUSED = (
    *_NEUTRAL_AT_ONE[1:],
    *("stop_strings", "max_time", "min_length", "min_new_tokens", "token_healing"),
    *("forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens", "force_words_ids"),
    *("exponential_decay_length_penalty", "encoder_no_repeat_ngram_size", "watermarking_config"),
    *("penalty_alpha", "dola_layers", "constraints"),
)
# What `generate` needs for its tensor of ids, besides the config's fields.
_FOR_GENERATE = {"inputs", "input_ids", "attention_mask", "generation_config", "tokenizer"}
_DEFAULT_NEW_TOKENS = 20


def _is_set(config: Any, name: str) -> bool:
    value = getattr(config, name, None)
    return value not in (None, 1) if name in _NEUTRAL_AT_ONE else bool(value)


def _refuse(name: str) -> None:
    raise ValueError(
        f"Continuous batching has no {name}. Leave it out or set it to None, or use generate() on "
        "a padded batch, without the paged cache."
    )


def take_processors(config: Any) -> list[Any]:
    """Those that need a request's tokens. `config` is left without them."""
    for name in _REFUSED:
        if _is_set(config, name):
            _refuse(name)
    names = [name for name in _BY_REQUEST if _is_set(config, name)]
    processors = [_BY_REQUEST[name](getattr(config, name), config.eos_token_id) for name in names]
    vars(config).update(dict.fromkeys(names))
    return processors


class ByRequest:
    """Applies processors to each row of a step's scores, with all of that request's tokens."""

    def __init__(self, manager: Any, processors: list[Any]) -> None:
        self._manager = weakref.ref(manager)
        self._processors = transformers.LogitsProcessorList(processors)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        manager: Any = self._manager()
        scheduled = manager.batch_processor.inputs_and_outputs.requests_in_batch
        states = [each.state for each in scheduled if each.has_new_token]
        for row, state in zip(scores, states, strict=False):
            tokens = torch.tensor(
                [state.initial_tokens + state.generated_tokens], device=row.device
            )
            row.copy_(self._processors(tokens, row[None])[0])
        return scores


def _own_arguments(model: Any) -> set[str]:
    return set(inspect.signature(model.generate_batch).parameters) - {"kwargs"}


def with_options(model: Any, config: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Move the keywords of `generate_batch` that it would ignore into the config."""
    config, own = copy(config or model.generation_config), _own_arguments(model)
    for name, value in kwargs.items():
        if name not in own and value is not None:
            if not hasattr(config, name):
                _refuse(name)
            setattr(config, name, value)
    return config, {name: value for name, value in kwargs.items() if name in own}


def checked_for_generate(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The keywords for `generate(cache_implementation="paged")`, which returns only ids."""
    names = inspect.signature(model.generate).parameters
    call = dict(zip(names, args, strict=False)) | kwargs
    config = call.get("generation_config") or model.generation_config
    if (mask := call.get("attention_mask")) is not None and not mask.all():
        raise ValueError(
            'cache_implementation="paged" would read the padding as part of the prompts. Pass '
            "them unpadded, as lists of ids, to generate_batch()."
        )
    known = _FOR_GENERATE | _own_arguments(model)
    for name, value in call.items():
        if value is not None and name not in known and not hasattr(config, name):
            _refuse(name)

    def setting(name: str) -> Any:
        return call.get(name, getattr(config, name)) or getattr(model.generation_config, name)

    if setting("return_dict_in_generate"):
        _refuse("return_dict_in_generate")
    if (setting("num_return_sequences") or 1) > 1:
        _refuse("num_return_sequences in generate()")
    has_limit = setting("max_new_tokens") or setting("max_length")
    return kwargs if has_limit else kwargs | {"max_new_tokens": _DEFAULT_NEW_TOKENS}
