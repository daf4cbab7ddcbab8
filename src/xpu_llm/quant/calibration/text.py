"""The text of a calibration: the caller's token ids, or the model's own samples."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..recipe import LowBit

Calibration = Literal["self"] | list[Tensor]

# The cache of this many texts has to fit beside the model.
SAMPLES_AT_ONCE = 16
SAMPLE_LENGTH = 256
# Longer sequences are cut up, which bounds the memory of a forward.
_WINDOW = 512
# The hidden states of all tokens are held at once. Of more, an even selection is used.
MOST_TOKENS = 1 << 16
_USAGE = 'calibration takes "self", or token ids such as tokenizer(texts).input_ids'


def check_calibration(given: Any, low_bit: LowBit, is_low_bit: bool) -> Calibration | None:
    # A checkpoint that was saved with a budget opens under that same number.
    if given is None and (is_low_bit or not isinstance(low_bit, float)):
        return None
    given = "self" if given is None else given
    if is_low_bit or low_bit is None:
        raise ValueError(
            "calibration, and so a budget of bits, guides the rounding of float weights. It needs "
            "a float model, and a low-bit format to convert it to."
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


def check_fits(model: Any, calibration: Calibration) -> None:
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        raise ValueError(
            f"calibration, and so a budget of bits, needs a model that reads text, not a "
            f"{type(model).__name__}. Name a format instead."
        )
    if calibration == "self":
        if not getattr(model, "can_generate", bool)() or _is_encoder_decoder(model):
            raise ValueError(
                'calibration="self", which a budget of bits implies, needs a causal language '
                f"model, and a {type(model).__name__} is not one. Pass token ids as calibration."
            )
        return
    table = next((each for each in model.modules() if isinstance(each, nn.Embedding)), None)
    size = getattr(_text_config(model), "vocab_size", getattr(table, "num_embeddings", None))
    every = torch.cat(calibration)
    if size is not None and not 0 <= int(every.min()) <= int(every.max()) < size:
        raise ValueError(
            f"calibration has ids outside the model's vocabulary of {size}. Use its own tokenizer."
        )


def sample(model: Any, cache_keyword: str, seed: int, on_step: Callable[[], Any]) -> Tensor:
    """The same texts for the same seed, and PyTorch's random state is left alone."""
    generator = torch.Generator().manual_seed(seed)
    config = _text_config(model)
    ids = torch.randint(config.vocab_size, (SAMPLES_AT_ONCE, 1), generator=generator, device="cpu")
    # Half start as the model's texts do, which for a chat model is a conversation.
    if (first := getattr(config, "bos_token_id", None)) is not None and first < config.vocab_size:
        ids[::2] = first
    cache, device = None, next(model.parameters()).device
    for _ in range(_longest(model, SAMPLE_LENGTH) - 1):
        new = ids if cache is None else ids[:, -1:]
        past: dict[str, Any] = {} if cache is None else {cache_keyword: cache}
        output = model(new.to(device), use_cache=True, **past)
        cache = output.get(cache_keyword)
        # The first token past a uniform draw from the cumulative odds.
        odds = output.logits[:, -1].float().softmax(-1).nan_to_num(0).cumsum(-1).cpu()
        draws = torch.rand(len(ids), 1, generator=generator, device="cpu") * odds[:, -1:]
        chosen = torch.searchsorted(odds, draws).clamp_max(odds.shape[1] - 1)
        ids = torch.cat([ids, chosen], 1)
        on_step()
    return ids


def batches_of(model: Any, sequences: list[Tensor]) -> list[Tensor]:
    windows = [part for each in sequences for part in each.split(_longest(model, _WINDOW))]
    by_length = defaultdict(list)
    for window in windows[:: -(-sum(map(len, windows)) // MOST_TOKENS)]:
        by_length[len(window)].append(window)
    return [
        batch
        for length, same in sorted(by_length.items())
        for batch in torch.stack(same).split(_WINDOW // length)
    ]


def run(model: nn.Module, ids: Tensor) -> Any:
    ids = ids.to(next(model.parameters()).device)
    options: dict[str, Any] = {"decoder_input_ids": ids} if _is_encoder_decoder(model) else {}
    if "use_cache" in inspect.signature(model.forward).parameters:
        options["use_cache"] = False
    return model(ids, **options)
