"""One sequence to generate: what it asks for, and what it has got so far."""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..kv.pager import Prefix
from .constraints import Constraint, Matcher
from .media import Media
from .sampler import Sampling
from .scores import TokenScore, logprob, penalize, scores_of

Processor = Callable[[Tensor, Tensor], Tensor]
"""From ids, [1, length], and scores, [1, vocabulary], to new scores. All are on the host."""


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
    top_scores: int | None = None
    """If set, `scores` are recorded, with this many of the likeliest tokens."""
    prompt_scores: list[TokenScore] | None = None
    """Recorded if it starts as a list, which forks share. The first token has none."""
    constraint: Constraint | None = None
    matcher: Matcher | None = None
    """Where the answer is in the `constraint`."""
    adapter: str | None = None
    media: Media | None = None
    embeds: bool = False
    """Whether it wants no answer, but the `state` of its last token."""
    may_draft: bool = True

    def __post_init__(self) -> None:
        self.prompt_length, self.cached_tokens = len(self.tokens), 0
        self.created = perf_counter()
        self.started = self.first_token = self.ended = -1.0
        self.is_finished = False
        self.runs_alone = False
        self.scores: list[TokenScore] = []
        self.state: Tensor | None = None
        self._prefixes: dict[bool, Prefix] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Another rank makes its own.
        return vars(self) | {"matcher": None}

    def prefix(self, is_long: bool) -> Prefix:
        """`is_long`: all its keys are under the second state of a long rope."""
        if is_long not in self._prefixes:
            spans = self.media.spans if self.media else []
            salts = [(span.positions.start, span.digest) for span in spans]
            first = repr((self.adapter, is_long)).encode()
            self._prefixes[is_long] = Prefix(self.tokens, [(0, first), *salts])
        return self._prefixes[is_long]

    @property
    def room(self) -> int:
        """How many more tokens it may get."""
        most = sys.maxsize if self.max_new_tokens is None else self.max_new_tokens
        return most - (len(self.tokens) - self.prompt_length)

    @property
    def is_complete(self) -> bool:
        has_ended = len(self.tokens) > self.prompt_length and self.tokens[-1] in self.endings
        return has_ended or self.room <= 0

    @property
    def unscored(self) -> int | None:
        """The first position whose logits the `prompt_scores` still need."""
        scores = self.prompt_scores
        return None if scores is None or len(scores) >= self.prompt_length - 1 else len(scores)

    def score_prompt(self, logits: Tensor, first: int) -> None:
        """`logits` are those from the position `first` on."""
        tokens = self.tokens[first + 1 : min(first + 1 + len(logits), self.prompt_length)]
        if tokens and self.prompt_scores is not None:
            scores = scores_of(logits[: len(tokens)], tokens, self.top_scores or 0)
            if any(math.isnan(each.logprob) for each in scores):
                self.error = "The logits have NaN."
            self.prompt_scores[first : first + len(scores)] = scores

    def prepare(self, row: Tensor) -> Tensor | None:
        """Make `row` ready for the sampler. Returns the scores, if `logprobs` are wanted."""
        process(row, self.processors, self.tokens)
        if self.logprobs is None:
            return None
        penalize(row := row.clone(), self.sampling, self.tokens, self.prompt_length)
        return row

    def append(self, token: int, logits: Tensor, scores: Tensor | None) -> None:
        """`logits` are the model's own, as one row, and `scores` are those of `prepare`."""
        if self.matcher is not None and token not in self.endings:
            self.matcher.take(token)
        if self.top_scores is not None:
            self.scores += scores_of(logits, [token], self.top_scores)
        if self.logprobs is not None and scores is not None:
            self.logprobs.append(logprob(scores, self.sampling, token))
        if self.timestamps is not None:
            self.timestamps.append(perf_counter())
        if self.first_token < 0:
            self.first_token = perf_counter()
        # Last, since another thread may be reading.
        self.tokens.append(token)
