"""Chooses the next token from logits, as Transformers does, without sorting the vocabulary."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

# These ignore the ids and the order of the scores, and treat a missing score as a filtered one.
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


class Chooser:
    def __init__(self, processors: Sequence[Any], samples: bool, keeps_scores: bool) -> None:
        self._samples = samples
        start = _shortlist_start(processors) if samples and not keeps_scores else len(processors)
        self._first = transformers.LogitsProcessorList(processors[:start])
        self._warpers = processors[start:]

    def __call__(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each sequence's token, and the processed scores if those are to be kept."""
        scores = self._first(ids, logits)
        if not self._samples:
            return _argmax(scores), scores
        shortlist = self._shortlist(scores)
        if shortlist is not None:
            scores = scores.gather(1, shortlist)
        for warper in self._warpers:
            scores = warper(ids, scores)
        drawn = torch.multinomial(scores.softmax(-1), 1)
        return (drawn if shortlist is None else shortlist.gather(1, drawn))[:, 0], scores

    def _shortlist(self, scores: Tensor) -> Tensor | None:
        """Tokens that include all that top-k keeps. None if too many tie."""
        # A GPU sorts quickly, and would have to wait to learn about ties.
        if not self._warpers or not scores.is_cpu:
            return None
        k = self._warpers[0].top_k
        if k + _ROOM_FOR_TIES >= scores.shape[1]:
            return None
        best, tokens = scores.topk(k + _ROOM_FOR_TIES)
        last = best[:, -1]
        if ((last == best[:, k - 1]) & (last > -torch.inf)).any():
            return None
        return tokens


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cpu and scores.dtype == torch.float32:
        # NumPy's is vectorized, and also gives the first of equals.
        return torch.from_numpy(scores.detach().numpy().argmax(-1))
    return scores.argmax(-1)
