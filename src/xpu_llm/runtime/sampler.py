"""Chooses each row's next token."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .scores import is_greedy, penalize, probabilities


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    seed: int = 0


def sample(
    backend: str,
    logits: Tensor,
    settings: Sequence[Sampling],
    histories: Sequence[tuple[Sequence[int], int]],
) -> list[int]:
    """A token for each float32 row, or -1 if it has NaN or no allowed token. Overwrites `logits`.

    A history is all of a row's tokens, and the length of its prompt.
    """
    return list(map(_token, logits, settings, histories))


def _token(row: Tensor, sampling: Sampling, history: tuple[Sequence[int], int]) -> int:
    tokens, prompt_length = history
    penalize(row, sampling, tokens, prompt_length)
    best, token = row.max(0)
    if best.isnan() or best.isneginf():
        return -1
    if is_greedy(sampling) or best.isposinf():
        return int(token)
    # From the position, so that it is the same in any batch, and after a preemption.
    chance = random.Random(f"{sampling.seed} {len(tokens) - prompt_length}").random()
    totals = probabilities(row, sampling).cumsum(0)
    # Not from 0, which would also suit a first token that has no weight.
    return int((totals < totals[-1] * (1 - chance)).sum())
