"""The distribution that a `Sampling` makes of one row of logits, in plain PyTorch."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .sampler import Sampling

# JSON has no infinity.
_LEAST_LOGPROB = -9999.0


class TokenScore(NamedTuple):
    """Log-probabilities under the model itself, before any bias, penalty, mask or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens in that place, the best first."""


def scores_of(logits: Tensor, tokens: Sequence[int], top: int) -> list[TokenScore]:
    """Each token's, under its row."""
    rows = logits.log_softmax(1).clamp_(min=_LEAST_LOGPROB)
    own = rows.gather(1, torch.tensor(tokens, device=rows.device)[:, None])[:, 0].tolist()
    values, ids = (each.tolist() for each in rows.topk(min(top, rows.shape[1])))
    tops = (list(zip(*pair, strict=True)) for pair in zip(ids, values, strict=True))
    return list(map(TokenScore, tokens, own, tops))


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
