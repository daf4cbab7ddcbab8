"""Embeds texts with a model that is made for it, as sentence-transformers would."""

import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checkpoints.repository import Repository

# With padding.
_BATCH_TOKENS = 2048
# From [text, token, width] with zeros for padding, and the texts' lengths.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda states, _: states.sum(1),
    "cls": lambda states, _: states[:, 0],
    "lasttoken": lambda states, lengths: states[torch.arange(len(states)), lengths - 1],
}


def pooling_of(repository: Repository) -> str | None:
    """As sentence-transformers' files have it, if there are any."""
    if (file := repository.find("modules.json")) is None:
        return None
    try:
        paths = {m["type"].rpartition(".")[2]: m["path"] for m in json.loads(file.read_bytes())}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is damaged. Download the model again.") from error
    config = repository.entries(f"{paths['Pooling']}/config.json") if "Pooling" in paths else None
    values = config.values if config else {}
    modes = [values["pooling_mode"]] if "pooling_mode" in values else []
    modes += (
        key.split("_")[2] for key in values if key.startswith("pooling_mode_") and values[key]
    )
    others = paths.keys() - {"Transformer", "Pooling", "Normalize"}
    # `pooling_mode_mean_sqrt_len_tokens` differs from the mean only in length.
    if others or modes not in [[each] for each in _POOLINGS]:
        own = " and ".join(sorted(others)) or f"the pooling {modes}"
        raise ValueError(
            f"{repository.name} ends in {own}, and the server can only pool by "
            f"{', '.join(_POOLINGS)}. Use sentence-transformers, with optimize_model."
        )
    return modes[0]


def unit_vectors(states: Tensor) -> list[list[float]]:
    if not states.isfinite().all():
        raise FloatingPointError("The model's output is not finite.")
    return F.normalize(states.float(), dim=1).tolist()


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """Of texts that need little padding."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while order:
        count = max(_BATCH_TOKENS // lengths[order[0]], 1)
        yield order[:count]
        del order[:count]


class Encoder:
    def __init__(self, model: Any, tokenizer: Any, pooling: str) -> None:
        self._model, self._padding = model, tokenizer.pad_token_id or 0
        self._pool, self._lock = _POOLINGS[pooling], threading.Lock()

    def __call__(
        self, texts: list[list[int]], is_cancelled: Callable[[], bool]
    ) -> list[list[float]]:
        vectors: dict[int, list[float]] = {}
        for batch in _batches(list(map(len, texts))):
            # One at a time, since each has all the threads.
            with self._lock, torch.no_grad():
                if is_cancelled():
                    return []
                vectors |= zip(batch, self._embed([texts[index] for index in batch]), strict=True)
        return [vectors[index] for index in range(len(texts))]

    def _embed(self, texts: list[list[int]]) -> list[list[float]]:
        device, width = self._model.device, len(texts[0])
        ids = torch.tensor([each + [self._padding] * (width - len(each)) for each in texts])
        lengths = torch.tensor(list(map(len, texts)))
        mask = torch.arange(width) < lengths[:, None]
        states = self._model(input_ids=ids.to(device), attention_mask=mask.long().to(device))[0]
        return unit_vectors(self._pool(states.cpu().float().where(mask[..., None], 0), lengths))
