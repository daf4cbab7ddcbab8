"""A setting of the model's generation config is honoured, or makes no difference, or is refused."""

import random
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from ..runtime.request import Processor
from ..runtime.sampler import Sampling

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Far apart, so that the answers of one seed are not those of the next.
_SEED_STRIDE = 0x9E3779B97F4A7C15
# Those that would change an answer, each with its value that does not.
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


def sampling_of(given: dict[str, Any], config: GenerationConfig, index: int = 0) -> Sampling:
    """`given` are the fields of `Sampling` that a request has set, for its answer `index`."""
    values = {name: value for name in _SAMPLING if (value := getattr(config, name)) is not None}
    # Many clients always send the `top_p` or the `top_k` that keeps every token.
    narrows = given.get("top_p", 1) < 1 or given.get("top_k", 0) > 0
    values["temperature"] = values.get("temperature", 1) if config.do_sample or narrows else 0
    values |= given
    # A client may send any integer.
    values["seed"] = (given.get("seed", random.getrandbits(63)) + index * _SEED_STRIDE) % 2**63
    values["top_k"] = min(values.get("top_k", 0), 2**31)
    return Sampling(**values)


def stops_of(given: list[str], config: GenerationConfig) -> list[str]:
    own = config.stop_strings or []
    return [*given, *filter(None, [own] if isinstance(own, str) else own)]


def _biased(tokens: Tensor, amounts: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """Not a closure, since requests are pickled for other ranks."""
    return scores.index_add_(1, tokens, amounts)


def processors_of(logit_bias: dict[int, float], config: GenerationConfig) -> list[Processor]:
    """What bans or favours tokens, for one request."""
    processors = []
    if config.sequence_bias:
        processors.append(transformers.SequenceBiasLogitsProcessor(config.sequence_bias))
    if config.no_repeat_ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if words := config.bad_words_ids:
        processors.append(transformers.NoBadWordsLogitsProcessor(words, config.eos_token_id))
    if bias := logit_bias | dict.fromkeys(config.suppress_tokens or (), -torch.inf):
        tokens, amounts = torch.tensor([*bias]), torch.tensor([[*bias.values()]]).float()
        processors.append(partial(_biased, tokens, amounts))
    return processors
