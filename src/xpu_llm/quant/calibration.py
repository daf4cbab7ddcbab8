"""Measures the inputs of a model's linears on some text, for the quantizer to fit."""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from .convert import weight_name
from .mixtures import first_projections
from .recipe import LowBit

Statistics = dict[str, Tensor]
"""For a weight's name, the mean square of each of its inputs."""
Calibration = Literal["self"] | list[Tensor]

_SAMPLES = 32
_SAMPLE_LENGTH = 128
# Longer sequences are cut up, which bounds the memory of a forward.
_WINDOW = 512
_USAGE = 'calibration takes "self", or token ids such as tokenizer(texts).input_ids'


def check_calibration(given: Any, low_bit: LowBit, is_low_bit: bool) -> Calibration | None:
    if given is None:
        return None
    if is_low_bit or low_bit is None:
        raise ValueError(
            "calibration guides the rounding of float weights. It needs a float model, and a "
            "low-bit format to convert it to."
        )
    if isinstance(given, str):
        if given.lower() != "self":
            raise ValueError(f"{_USAGE}, not the text {given[:40]!r}.")
        return "self"
    try:
        sequences = _sequences(given)
    except (TypeError, ValueError, RuntimeError, LookupError) as error:
        raise TypeError(f"{_USAGE}, not this {type(given).__name__}.") from error
    if not sequences:
        raise ValueError(f"{_USAGE}, and these are empty.")
    return sequences


def _sequences(given: Any) -> list[Tensor]:
    if hasattr(given, "keys"):
        rows = _sequences(given["input_ids"])
        if "attention_mask" not in given:
            return rows
        masks = _sequences(given["attention_mask"])
        return [row[mask > 0] for row, mask in zip(rows, masks, strict=True) if mask.any()]
    if isinstance(given, str):
        raise TypeError("text is not ids")
    items = given if isinstance(given, Tensor) else list(given)
    if len(items) == 0:
        return []
    if isinstance(items[0], Sequence) or getattr(items[0], "ndim", 0) > 0:
        return [row for each in items for row in _sequences(each)]
    ids = torch.as_tensor(items)
    if ids.is_floating_point():
        raise TypeError("floats are not ids")
    return [ids.long().cpu()]


def _text_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _longest(model: nn.Module, most: int) -> int:
    return min(most, getattr(_text_config(model), "max_position_embeddings", None) or most)


def _is_encoder_decoder(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def sample(model: Any, cache_keyword: str) -> list[Tensor]:
    """The same text in every run, and PyTorch's random state is left alone."""
    if not getattr(model, "can_generate", bool)() or _is_encoder_decoder(model):
        raise ValueError(
            f'calibration="self" needs a causal language model, and a {type(model).__name__} is '
            "not one. Pass token ids instead."
        )
    generator = torch.Generator().manual_seed(0)
    config = _text_config(model)
    ids = torch.randint(config.vocab_size, (_SAMPLES, 1), generator=generator, device="cpu")
    # Half start as the model's texts do, which for a chat model is a conversation.
    if (first := getattr(config, "bos_token_id", None)) is not None and first < config.vocab_size:
        ids[::2] = first
    cache, device = None, next(model.parameters()).device
    for _ in logging.tqdm(range(_longest(model, _SAMPLE_LENGTH) - 1), desc="Sampling", delay=1):
        new = ids if cache is None else ids[:, -1:]
        past: dict[str, Any] = {} if cache is None else {cache_keyword: cache}
        output = model(new.to(device), use_cache=True, **past)
        cache = output.get(cache_keyword)
        # The first token past a uniform draw from the cumulative odds.
        odds = output.logits[:, -1].float().softmax(-1).nan_to_num(0).cumsum(-1).cpu()
        draws = torch.rand(_SAMPLES, 1, generator=generator, device="cpu") * odds[:, -1:]
        chosen = torch.searchsorted(odds, draws).clamp_max(odds.shape[1] - 1)
        ids = torch.cat([ids, chosen], 1)
    return list(ids)


def _batches(model: Any, sequences: list[Tensor]) -> Iterator[Tensor]:
    table = next((each for each in model.modules() if isinstance(each, nn.Embedding)), None)
    size = getattr(_text_config(model), "vocab_size", getattr(table, "num_embeddings", None))
    every = torch.cat(sequences)
    if size is not None and not 0 <= int(every.min()) <= int(every.max()) < size:
        raise ValueError(
            f"calibration has ids outside the model's vocabulary of {size}. Use its own tokenizer."
        )
    windows = [part for each in sequences for part in each.split(_longest(model, _WINDOW))]
    for length in sorted({len(each) for each in windows}):
        yield from torch.stack([w for w in windows if len(w) == length]).split(_WINDOW // length)


def _options(model: nn.Module, ids: Tensor) -> dict[str, Any]:
    # Given as a number, it would have Gemma 4's last layers skip all other tokens.
    last = torch.tensor([ids.shape[1] - 1], device=ids.device)
    wanted = {"use_cache": False, "logits_to_keep": last}
    accepted = inspect.signature(model.forward).parameters
    options: dict[str, Any] = {key: value for key, value in wanted.items() if key in accepted}
    return options | ({"decoder_input_ids": ids} if _is_encoder_decoder(model) else {})


def measure(model: nn.Module, sequences: list[Tensor]) -> Statistics:
    """From the calls of the model's linears, so its own forwards have to run."""
    sums: Statistics = {}
    counts: Counter[str] = Counter()

    def record(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        rows = (args[0] if args else next(iter(kwargs.values()))).flatten(0, -2).float()
        sums[name] = rows.square().sum(0) + sums.get(name, 0)
        counts[name] += len(rows)

    device = next(model.parameters()).device
    with ExitStack() as stack:
        for name, module in model.named_modules():
            # Experts share the statistics of all tokens, since each may see only a few of them.
            is_linear = isinstance(module, nn.Linear | Conv1D)
            for attribute in ["weight"] if is_linear else first_projections(module):
                hook = partial(record, weight_name(name, attribute))
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for ids in logging.tqdm(list(_batches(model, sequences)), desc="Calibrating", delay=1):
            model(ids.to(device), **_options(model, ids.to(device)))
    statistics = {name: (total / counts[name]).cpu() for name, total in sums.items()}
    for name, squares in statistics.items():
        if not squares.isfinite().all():
            raise ValueError(
                f"On the calibration text, the input of {name} is not finite. Load the model in "
                "bfloat16 or float32."
            )
    return statistics
