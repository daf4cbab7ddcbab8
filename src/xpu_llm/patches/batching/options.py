"""What Transformers' two configs mean for a batch. An option is honoured or refused."""

import inspect
import random
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import transformers as hf

from ...errors import choose, warn_slow_path
from ...runtime.request import Request
from ...runtime.runner import CHUNK_TOKENS
from ...runtime.sampler import Sampling
from ...runtime.scheduler import Policy

# From an option's value and the request, in the order in which `generate` applies them.
_PROCESSORS: dict[str, Callable[[Any, Request], Any]] = {
    "sequence_bias": lambda value, _: hf.SequenceBiasLogitsProcessor(value),
    "no_repeat_ngram_size": lambda value, _: hf.NoRepeatNGramLogitsProcessor(value),
    "bad_words_ids": lambda value, r: hf.NoBadWordsLogitsProcessor(value, [*r.endings] or None),
    "min_length": lambda value, r: r.endings and hf.MinLengthLogitsProcessor(value, [*r.endings]),
    "min_new_tokens": lambda value, r: (
        r.endings and hf.MinNewTokensLengthLogitsProcessor(r.prompt_length, value, [*r.endings])
    ),
    "remove_invalid_values": lambda *_: hf.InfNanRemoveLogitsProcessor(),
    "suppress_tokens": lambda value, _: hf.SuppressTokensLogitsProcessor(value),
    "begin_suppress_tokens": lambda value, r: hf.SuppressTokensAtBeginLogitsProcessor(
        value, r.prompt_length
    ),
}
_WARPERS: dict[str, Any] = {
    "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
    "temperature": hf.TemperatureLogitsWarper,
    "top_h": hf.TopHLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "typical_p": hf.TypicalLogitsWarper,
    "epsilon_cutoff": hf.EpsilonLogitsWarper,
    "eta_cutoff": hf.EtaLogitsWarper,
}
_IN_SAMPLER = {each.name for each in fields(Sampling)}
_BY_REQUEST = {*_PROCESSORS, *_WARPERS, "do_sample", "eos_token_id", "max_new_tokens", "seed"}
_REFUSED = (
    *("encoder_repetition_penalty", "guidance_scale", "num_beams"),
    *("stop_strings", "max_time", "token_healing", "penalty_alpha", "dola_layers", "constraints"),
    *("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "watermarking_config"),
    *("exponential_decay_length_penalty", "encoder_no_repeat_ngram_size"),
)
_NEUTRAL_AT_ONE = (*_REFUSED[:3], "repetition_penalty", "temperature", "top_p", "typical_p")
# What `generate` needs for its tensor of ids, besides the config's fields.
_FOR_GENERATE = {"inputs", "input_ids", "attention_mask", "generation_config", "tokenizer"}
_DEFAULT_NEW_TOKENS = 20
# Each has a few rows as long as the vocabulary, and more of them would gain little.
_MOST_SERVED = 64


@dataclass(frozen=True)
class Serving:
    """What a server sets besides Transformers' config. Nobody else changes its model."""

    wanted_tokens: int = 0
    """The cache should hold this many."""
    drafts: bool = False
    adapters: Sequence[str] = ()


def _is_set(config: Any, name: str) -> bool:
    value = getattr(config, name, None)
    return value not in (None, 1) if name in _NEUTRAL_AT_ONE else bool(value)


def _refuse(name: str) -> None:
    raise ValueError(
        f"Continuous batching has no {name}. Leave it out or set it to None, or use generate() on "
        "a padded batch, without the paged cache."
    )


def check_options(config: Any) -> None:
    """Here, since `generate_batch` would only log what adding a request raises."""
    for name in _REFUSED:
        if _is_set(config, name):
            _refuse(name)
    request_of("", [0], config, {}, random.Random(0))


def _with_own_options(config: Any, options: dict[str, Any]) -> Any:
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - _BY_REQUEST:
        _refuse(f"{name} for one request")
    config = copy(config)
    vars(config).update(given)
    for name in given.keys() & _WARPERS.keys() - {"repetition_penalty"}:
        if _is_set(config, name) and given[name] and not config.do_sample:
            raise ValueError(f"{name} is for sampling. Also pass do_sample=True.")
    return config


def _sampling_of(config: Any) -> tuple[Sampling, list[Any]]:
    """With the processors that have to come just before the sampler."""
    samples = bool(config.do_sample) and config.temperature != 0
    names = _WARPERS if samples else ["repetition_penalty"]
    values = {name: getattr(config, name) for name in names if _is_set(config, name)}
    values |= {name: float(values[name]) for name in values.keys() - {"top_k"}}
    # Always made, since they check their values.
    warpers = [_WARPERS[name](value) for name, value in values.items()]
    plain = Sampling(temperature=float(samples))
    # One that the sampler lacks comes after some that it has, so those have to go before it too.
    return (replace(plain, **values), []) if values.keys() <= _IN_SAMPLER else (plain, warpers)


def request_of(
    name: str, ids: list[Any], config: Any, options: dict[str, Any], seeds: random.Random | None
) -> Request:
    """Without `seeds`, they come from PyTorch's random state."""
    config = _with_own_options(config, options)
    eos, limit, error = config.eos_token_id, config.max_new_tokens, None
    endings = [] if eos is None else torch.as_tensor(eos).flatten().tolist()
    if limit is None and config.max_length and (limit := config.max_length - len(ids)) <= 0:
        error = f"The prompt fills max_length={config.max_length}. Set max_new_tokens instead."
    sampling, warpers = _sampling_of(config)
    if options.get("seed") is not None:
        seeds = random.Random(options["seed"])

    def answer(name: str) -> Request:
        request = Request(name, ids[:], limit, {each for each in endings if each >= 0}, sampling)
        if sampling.temperature:
            seed = seeds.getrandbits(62) if seeds else int(torch.randint(2**62, (), device="cpu"))
            request.sampling = replace(sampling, seed=seed)
        wanted = [each for each in _PROCESSORS if _is_set(config, each)]
        made = [_PROCESSORS[each](getattr(config, each), request) for each in wanted]
        request.processors = [*filter(None, made), *warpers]
        return request

    request, forks = answer(name), range((config.num_return_sequences or 1) - 1)
    request.error, request.forks = error, [answer(f"{name}__child#{i}") for i in forks]
    return request


def policy_of(config: Any, is_one_process: bool, serving: Serving | None) -> Policy:
    """CUDA graphs, compiling and asynchronous batching save Python that a plan does not have."""
    if config.cpu_offload_space != 0:
        warn_slow_path(
            "cpu_offload_space is ignored: a request that has to give up its pages is computed "
            "again. Raise num_blocks to avoid that."
        )
    for name in "page_size", "num_blocks", "max_batch_tokens", "max_requests_per_batch":
        if (value := getattr(config, name)) is not None and value < 1:
            raise ValueError(f"{name} is {value}, and must be at least 1.")
    tokens = config.max_batch_tokens or CHUNK_TOKENS
    kind = choose("scheduler_type", config.scheduler_type, ("fifo", "prefill_first"))
    return Policy(
        max_batch_tokens=tokens,
        max_requests=config.max_requests_per_batch
        or min(tokens, _MOST_SERVED if serving else tokens),
        shares_prefixes=config.allow_block_sharing,
        prefills_first=kind == "prefill_first",
        safety_margin=config.safety_margin or 0,
        survives_errors=is_one_process,
        paces_prompts=serving is not None and config.max_batch_tokens is None,
        # Ranks would each go by their own clock.
        drafts=serving is not None and serving.drafts and is_one_process,
        watches_model=serving is None,
    )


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
