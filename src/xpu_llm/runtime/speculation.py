"""Speculative decoding: one step checks several drafted tokens, and gives logits after each.

The loop still draws token by token, so drafts change nothing that it or its callers see.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor


class Steps(Protocol):
    def logits(self) -> Tensor:
        """After the last token, as [1, vocabulary]."""

    def check(self, drafts: Tensor) -> Tensor:
        """After the last token and each draft, as [1, drafts + 1, vocabulary]."""

    def take_back(self, count: int) -> None:
        """This follows each `check`, with the number of drafts that were wrong."""


Drafter = Callable[[Tensor, int, int], tuple[Tensor | None, Tensor | None]]
"""From the ids so far, and how many of the last drafts were right and were made, to new drafts.

If it has sampled them, it also gives the scores that it drew each from.
"""


class Speculation:
    def __init__(self, steps: Steps, drafter: Drafter) -> None:
        self._steps, self._drafter = steps, drafter
        self._drafts: list[int] = []
        self._taken, self._is_open = 0, False
        self._rows: Any = None
        self._scores: Tensor | None = None

    def logits(self, ids: Tensor, token: int) -> Tensor:
        """After `token`, which was drawn from the last ones. The `ids` are for the drafter."""
        if self._is_open and self._drafts[self._taken :][:1] == [token]:
            self._taken += 1
            return self._rows[:, self._taken]
        self.close()
        drafts, self._scores = self._drafter(ids, self._taken, len(self._drafts))
        self._drafts, self._taken = [] if drafts is None else drafts[0].tolist(), 0
        if drafts is None or not self._drafts:
            return self._steps.logits()
        self._rows, self._is_open = self._steps.check(drafts), True
        return self._rows[:, 0]

    def close(self) -> None:
        """Take the drafts that have not been drawn out of the cache."""
        if self._is_open:
            self._is_open = False
            self._steps.take_back(len(self._drafts) - self._taken)

    def favouring_draft(self, scores: Tensor) -> Tensor:
        """Rejection sampling, as scores to draw from. Over all drafts, they average to `scores`."""
        if self._scores is None or self._taken >= len(self._drafts):
            return scores
        draft = self._drafts[self._taken]
        wanted, proposed = scores[0].softmax(0), self._scores[0, self._taken].to(scores).softmax(0)
        if not proposed[draft] > 0:
            return scores
        accepted = (wanted[draft] / proposed[draft]).clamp(max=1)
        chances = (wanted - proposed).clamp(min=0)
        chances *= (1 - accepted) / chances.sum().clamp(min=torch.finfo(scores.dtype).tiny)
        chances[draft] += accepted
        return chances.log()[None]
