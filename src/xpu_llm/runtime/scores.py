"""The distribution that a `Sampling` makes of one row of logits, in plain PyTorch."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from .sampler import Sampling


def penalize(row: Tensor, sampling: Sampling, tokens: Sequence[int], prompt_length: int) -> None:
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list(set(tokens)), device=row.device)
        old = row[seen]
        row[seen] = torch.where(old < 0, old * penalty, old / penalty)
    if sampling.frequency_penalty or sampling.presence_penalty:
        counts = Counter(tokens[prompt_length:])
        seen = torch.tensor(list(counts), dtype=torch.int64, device=row.device)
        times = row.new_tensor(list(counts.values()))
        row[seen] -= times * sampling.frequency_penalty + sampling.presence_penalty


def logprob(row: Tensor, sampling: Sampling, token: int) -> float:
    """Of a `token` that was drawn from the penalized `row`, which therefore passed the filters."""
    if sampling.is_greedy:
        return float(row.log_softmax(0)[token])
    row = row / sampling.temperature
    if 0 < sampling.top_k < len(row):
        row = row.where(row >= row.topk(sampling.top_k).values[-1], -torch.inf)
    weights = row.softmax(0)
    least = sampling.min_p * weights.max()
    if sampling.top_p < 1:
        ranked = weights[weights > 0].sort(descending=True).values
        least = least.maximum(ranked[(ranked.cumsum(0) < sampling.top_p)[:-1].sum()])
    kept = weights >= least.minimum(weights[token])
    return float(row[token] - row[kept].logsumexp(0))
