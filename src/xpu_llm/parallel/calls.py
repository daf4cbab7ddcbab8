"""Sums up a forward's arguments in a few integers, for the ranks to compare."""

from typing import Any

import torch
from torch import Tensor

# Its multiples wrap around, which gives each place a weight of its own.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C1


def _checksum(values: Any) -> int:
    """Of ids or a padding mask. Embeddings may differ in their last bits between machines."""
    if not isinstance(values, Tensor) or values.ndim != 2:
        return 0
    flat = values.detach().cpu().flatten().long()
    weights = torch.arange(1, len(flat) + 1, device="cpu") * _HASH_MULTIPLIER
    return int(((flat + 1) * (weights ^ weights >> 29)).sum())


def facts_of(tokens: Tensor, cache: Any, mask: Any, positions: Any, path: int) -> dict[str, int]:
    return {
        "the number of sequences": tokens.shape[0],
        "the number of tokens": tokens.shape[1],
        "the length of the cache": 0 if cache is None else int(cache.get_seq_length()),
        "the tokens": _checksum(tokens),
        "the attention_mask": _checksum(mask),
        "the position_ids": _checksum(positions),
        "what runs fused, which a hook on some of them would change": path,
    }
