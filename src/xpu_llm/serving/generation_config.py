"""A setting of the model's generation config is honoured, or makes no difference, or is refused."""

from typing import Any

import transformers
from transformers import GenerationConfig

# Those that would change an answer, each with its value that does not. `Sampling` has the others.
_UNSUPPORTED: dict[str, Any] = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_IN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}


def check_generation_config(config: GenerationConfig) -> None:
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if config.do_sample else {})
    for name, neutral in unsupported.items():
        if (value := getattr(config, name, None)) not in (None, neutral):
            raise ValueError(
                f"The model's generation config sets {name} to {value!r:.40}, which the server "
                "cannot honour. Remove it, or pass --ignore-generation-config."
            )


def processors_of(config: GenerationConfig) -> tuple[Any, ...]:
    """What bans or favours tokens, for one request."""
    processors = []
    if config.sequence_bias:
        processors.append(transformers.SequenceBiasLogitsProcessor(config.sequence_bias))
    if config.no_repeat_ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if words := config.bad_words_ids:
        processors.append(transformers.NoBadWordsLogitsProcessor(words, config.eos_token_id))
    return tuple(processors)
