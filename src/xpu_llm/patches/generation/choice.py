"""Chooses the next token from logits, as Transformers does, without sorting the vocabulary."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

# These ignore the ids, and treat a missing score as a filtered one. Order matters only in which
# of several equal scores top-p drops, and Transformers leaves that to an unstable sort.
_SHORTLIST_WARPERS = (
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TemperatureLogitsWarper,
    transformers.LogitNormalization,
)
# Top-k keeps all that tie with the k-th score, and 16-bit logits often tie.
_ROOM_FOR_TIES = 32


def _shortlist_start(processors: Sequence[Any]) -> int:
    """The index of a top-k filter from which on only a shortlist matters, or the length."""
    start = len(processors)
    for index, processor in reversed(list(enumerate(processors))):
        filter_value = getattr(processor, "filter_value", -torch.inf)
        if type(processor) not in _SHORTLIST_WARPERS or filter_value != -torch.inf:
            break
        if type(processor) is transformers.TopKLogitsWarper:
            start = index
    return start


def draws_from_shortlist(processors: Sequence[Any], ids: Tensor) -> bool:
    # A GPU sorts quickly, and would have to wait to learn about ties.
    return ids.is_cpu and _shortlist_start(processors) < len(processors)


class Chooser:
    """A seed gives the same tokens whether or not scores are kept."""

    def __init__(self, processors: Sequence[Any], samples: bool, keeps_scores: bool) -> None:
        """Unless it `keeps_scores`, it may overwrite the logits that it is given."""
        self._samples, self._keeps_scores = samples, keeps_scores
        self._penalty = None
        if not keeps_scores and processors and _is_plain_penalty(processors[0]):
            self._penalty, processors = processors[0], processors[1:]
        start = _shortlist_start(processors) if samples else len(processors)
        self._first = transformers.LogitsProcessorList(processors[:start])
        self._warpers = processors[start:]
        self._generator: torch.Generator | None = None

    def __call__(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each sequence's token, and the processed scores if those are to be kept."""
        if self._penalty is not None:
            logits = _penalize(self._penalty, ids, logits)
        every = scores = self._first(ids, logits)
        if not self._samples:
            return _argmax(scores), scores
        shortlist = None
        if self._warpers and scores.is_cpu:
            # Our own, so that Transformers' loop can draw in between and change nothing.
            self._generator = self._generator or _seeded_generator()
            shortlist = self._shortlist(scores)
        if shortlist is not None:
            scores = scores.gather(1, shortlist)
        for warper in self._warpers:
            scores = warper(ids, scores)
        drawn = torch.multinomial(scores.softmax(-1), 1, generator=self._generator)
        if shortlist is None:
            return drawn[:, 0], scores
        if self._keeps_scores:
            scores = torch.full_like(every, -torch.inf).scatter_(1, shortlist, scores)
        return shortlist.gather(1, drawn)[:, 0], scores

    def _shortlist(self, scores: Tensor) -> Tensor | None:
        """Tokens that include all that top-k keeps. None if too many tie."""
        k = self._warpers[0].top_k
        if k + _ROOM_FOR_TIES >= scores.shape[1]:
            return None
        best, tokens = scores.topk(k + _ROOM_FOR_TIES)
        return None if any(row[k - 1] == row[-1] > -torch.inf for row in best.tolist()) else tokens


class ForcedChoice:
    """The only processor of Transformers' loop, which then draws what ours would have."""

    def __init__(self, processors: Sequence[Any], keeps_scores: bool) -> None:
        self._choose, self._keeps_scores = Chooser(processors, True, True), keeps_scores
        self.scores: tuple[Tensor, ...] = ()

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        tokens, scores = self._choose(ids, logits)
        if self._keeps_scores:
            self.scores += (scores,)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)


def _seeded_generator() -> torch.Generator:
    return torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))


def _is_plain_penalty(processor: Any) -> bool:
    is_stock = type(processor) is transformers.RepetitionPenaltyLogitsProcessor
    return is_stock and processor.prompt_ignore_length is None


def _penalize(processor: Any, ids: Tensor, logits: Tensor) -> Tensor:
    """In place: the stock processor copies the whole vocabulary's scores twice."""
    if not logits.is_cpu or ids.numpy().max(initial=0) >= logits.shape[1]:
        return processor(ids, logits)
    for row, seen in zip(logits.numpy(), ids.numpy(), strict=True):
        scores = row[seen]
        row[seen] = np.where(scores < 0, scores * processor.penalty, scores / processor.penalty)
    return logits


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cpu and scores.dtype == torch.float32:
        # NumPy's is vectorized, and also gives the first of equals.
        return torch.from_numpy(scores.detach().numpy().argmax(-1))
    return scores.argmax(-1)
