"""Drafts for a request that has the model to itself. In a batch, a step waits less for memory."""

from collections.abc import Sequence
from time import perf_counter
from typing import Protocol

import torch
from torch import Tensor

from .mtp import HeadDrafter, HeadRunner
from .pacing import Pace

# The last tokens that prompt lookup tries to find again, the most first.
_MATCHES = 8, 3
# The head reads no more of a prompt than this, which bounds its memory and its first round.
_MOST_STATES = 1024


class Drafts(Protocol):
    def propose(self, most: int) -> list[int]: ...

    def saw(self, tokens: Sequence[int], states: Tensor) -> None:
        """After a step: the tokens that it gave, and the hidden states of those that it kept."""


class LookupDrafts:
    """Prompt lookup: what followed the last tokens when they came before."""

    def __init__(self, pace: Pace, tokens: list[int]) -> None:
        pace.forget_times()
        # As text, which Python searches at the speed of C.
        self._pace, self._text = pace, "".join(map(chr, tokens))
        self._made, self._since = 0, 0.0

    def propose(self, most: int) -> list[int]:
        text, drafts, self._since = self._text, "", perf_counter()
        for size in () if self._pace.rests else _MATCHES:
            if (start := text.rfind(text[-size:], 0, -1)) >= 0:
                drafts = text[start + size : start + size + min(most, self._pace.drafts())]
                break
        self._made = len(drafts)
        return list(map(ord, drafts))

    def saw(self, tokens: Sequence[int], states: Tensor) -> None:
        self._text += "".join(map(chr, tokens))
        if self._since and tokens:
            self._pace.record(self._made, len(tokens) - 1, perf_counter() - self._since)


class HeadDrafts:
    def __init__(self, runner: HeadRunner, tokens: list[int]) -> None:
        runner.pace.forget_times()
        self._runner, self._tokens = runner, tokens
        self._states: list[Tensor] = []
        self._drafter: HeadDrafter | None = None

    def propose(self, most: int) -> list[int]:
        ids = torch.empty(0)
        if self._drafter is None:
            ids = torch.tensor(self._tokens[-_MOST_STATES - 1 :], device="cpu")
            self._drafter = HeadDrafter(self._runner, ids, self._states, 0)
        self._drafter.room = most + 1
        drafts, _ = self._drafter(ids, 0, 0)
        return [] if drafts is None else drafts[0].tolist()

    def saw(self, tokens: Sequence[int], states: Tensor) -> None:
        self._states.append(states.clone())
        if self._drafter is None:
            self._states[:] = [torch.cat(self._states)[-_MOST_STATES:]]
        else:
            for token in tokens:
                self._drafter.saw(token)
