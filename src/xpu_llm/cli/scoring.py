"""How well a model predicts a text, and how far its predictions are from another model's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

Logits = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Scores:
    tokens: int
    """Those that were predicted, which the first of each window is not."""
    perplexity: float
    kl_divergence: float | None = None
    same_top_token: float | None = None


def logits_of(model: Any) -> Logits:
    # With a cache, so that an 8-bit one shows in the scores.
    return lambda ids: model(ids[None].to(model.device), use_cache=True).logits[0].cpu()


def predictions(logits: Logits, windows: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each window's log probabilities of its next tokens."""
    return (logits(ids)[:-1].float().log_softmax(-1) for ids in windows)


def score(
    windows: Iterable[Tensor], predicted: Iterable[Tensor], exact: Iterable[Tensor] | None = None
) -> Scores:
    """Means over all tokens. The last two need the `exact` predictions to compare with."""
    rows = []
    references = repeat(None) if exact is None else iter(exact)
    for ids, actual in zip(windows, predicted, strict=True):
        columns = [-actual.gather(1, ids[1:, None])[:, 0]]
        if (expected := next(references)) is not None:
            columns.append((expected.exp() * (expected - actual)).sum(-1))
            columns.append(actual.argmax(-1) == expected.argmax(-1))
        rows.append(torch.stack(columns, 1))
    table = torch.cat(rows).double()
    means = table.mean(0)
    return Scores(len(table), float(means[0].exp()), *means[1:].tolist())
