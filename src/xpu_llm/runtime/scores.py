"""The distribution that a `Sampling` makes of one row of logits, in plain PyTorch."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .sampler import Sampling

# Top-p nearly always ends among this many of the likeliest tokens, which saves sorting the rest.
_SHORTLIST = 256
# Below it, scores could overflow, and only the best would ever be drawn.
_COLDEST = 1e-5


def is_greedy(sampling: "Sampling") -> bool:
    return sampling.temperature < _COLDEST


def penalize(row: Tensor, sampling: "Sampling", tokens: Sequence[int], prompt_length: int) -> None:
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list(set(tokens)), device=row.device)
        old = row[seen]
        row[seen] = torch.where(old < 0, old * penalty, old / penalty)
    if sampling.frequency_penalty or sampling.presence_penalty:
        counts = Counter(tokens[prompt_length:])
        seen = torch.tensor(list(counts), dtype=torch.int64, device=row.device)
        times = row.new_tensor(list(counts.values()))
        row[seen] -= times * sampling.frequency_penalty + sampling.presence_penalty


def probabilities(row: Tensor, sampling: "Sampling") -> Tensor:
    if is_greedy(sampling):
        return row.softmax(0)
    if 0 < sampling.top_k < len(row):
        best, order = row.topk(sampling.top_k)
        row = torch.full_like(row, -torch.inf).scatter(0, order, best)
    weights = (row / sampling.temperature).softmax(0)
    if sampling.top_p < 1:
        best, order = weights.topk(min(_SHORTLIST, len(weights)))
        if best.sum() < sampling.top_p:
            best, order = weights.sort(descending=True)
        best = best.masked_fill(best.cumsum(0) - best > sampling.top_p, 0)
        weights = torch.zeros_like(weights).scatter(0, order, best)
    if sampling.min_p:
        weights = weights.masked_fill(weights < sampling.min_p * weights.max(), 0)
    return weights / weights.sum()
