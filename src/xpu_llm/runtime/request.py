"""One sequence to generate: what it asks for, and what it has got so far."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from .sampler import Sampling
from .scores import logprob, penalize

Processor = Callable[[Tensor, Tensor], Tensor]
"""From ids, [1, length], and scores, [1, vocabulary], to new scores. All are on the host."""


class TokenScore(NamedTuple):
    """Log-probabilities under the model itself, before any bias, penalty, mask or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens in that place, the best first."""


def process(row: Tensor, processors: Sequence[Processor], tokens: Sequence[int]) -> None:
    if processors:
        ids, scores = torch.tensor([tokens], device="cpu"), row[None].cpu()
        for processor in processors:
            scores = processor(ids, scores)
        row.copy_(scores[0])


@dataclass(eq=False)
class Request:
    name: str
    tokens: list[int]
    """The prompt, and then the answer too."""
    max_new_tokens: int | None = None
    endings: Collection[int] = ()
    sampling: Sampling = field(default_factory=Sampling)
    processors: Sequence[Processor] = ()
    streams: bool = False
    logprobs: list[float] | None = None
    """Recorded if it starts as a list, and so are the `timestamps`."""
    timestamps: list[float] | None = None
    forks: list["Request"] = field(default_factory=list)
    """Other answers to this prompt, which start once it has been read."""
    error: str | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.created, self.started, self.ended = perf_counter(), -1.0, -1.0
        self.is_finished = False
        self.runs_alone = False
        self.first_token, self.cached_tokens = -1.0, 0
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []

    @property
    def is_complete(self) -> bool:
        count = len(self.tokens) - self.prompt_length
        has_ended = count > 0 and self.tokens[-1] in self.endings
        return has_ended or (self.max_new_tokens is not None and count >= self.max_new_tokens)

    def prepare(self, row: Tensor) -> Tensor | None:
        """Make `row` ready for the sampler. Returns the scores, if log-probabilities are wanted."""
        process(row, self.processors, self.tokens)
        if self.logprobs is None:
            return None
        penalize(row := row.clone(), self.sampling, self.tokens, self.prompt_length)
        return row

    def append(self, token: int, scores: Tensor | None) -> None:
        self.tokens.append(token)
        if self.logprobs is not None and scores is not None:
            self.logprobs.append(logprob(scores, self.sampling, token))
        if self.timestamps is not None:
            self.timestamps.append(perf_counter())
