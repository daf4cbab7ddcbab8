"""How one request chooses its tokens, whichever others share its batch.

Transformers' batching has one seed and no penalties, and sorts the vocabulary even to be greedy.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .generation_config import processors_of

# Top-p nearly always ends among this many of the likeliest tokens, which saves sorting the rest.
_SHORTLIST = 256
# Below it, scores could overflow, and only the best would ever be drawn.
_COLDEST = 1e-5


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0
    prompt_length: int = 0
    min_p: float = 0
    processors: tuple[Any, ...] = ()

    @classmethod
    def of(cls, body: dict[str, Any], defaults: Any) -> "Sampling":
        """What a checked request leaves open comes from `defaults`, a generation config."""
        warpers: dict[str, Any] = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
        given = {name: body[name] for name in _FIELDS if body.get(name) is not None}
        values: dict[str, Any] = {
            name: getattr(defaults, name) for name in (*warpers, "repetition_penalty")
        }
        values = warpers | {name: value for name, value in values.items() if value is not None}
        # Many clients always send the `top_p` or the `top_k` that keeps every token.
        narrows = given.get("top_p", 1) < 1 or given.get("top_k", 0) > 0
        if not defaults.do_sample and not narrows:
            values["temperature"] = 0
        bias = {int(token): value for token, value in (body.get("logit_bias") or {}).items()}
        bias |= dict.fromkeys(defaults.suppress_tokens or (), -torch.inf)
        values["seed"] = random.getrandbits(64)
        return cls(logit_bias=bias, processors=processors_of(defaults), **values | given)

    def apply(self, scores: Tensor, tokens: Sequence[int]) -> None:
        """Change `scores` so that the best of them is that of the token to follow `tokens`."""
        for process in self.processors:
            scores[:] = process(torch.tensor([tokens], device=scores.device), scores[None])[0]
        if self.logit_bias:
            _add(scores, self.logit_bias)
        if self.repetition_penalty != 1:
            seen = torch.tensor(list(set(tokens)), device=scores.device)
            old, penalty = scores[seen], self.repetition_penalty
            scores[seen] = torch.where(old < 0, old * penalty, old / penalty)
        if self.frequency_penalty or self.presence_penalty:
            counts = Counter(tokens[self.prompt_length :]).items()
            frequency, presence = self.frequency_penalty, self.presence_penalty
            _add(scores, {token: -count * frequency - presence for token, count in counts})
        if self.temperature >= _COLDEST:
            # From the position, so that it is the same for a request that has to start again.
            chance = random.Random(f"{self.seed} {len(tokens)}").random()
            scores[self._draw(scores, chance)] = torch.inf

    def _draw(self, scores: Tensor, chance: float) -> Tensor:
        tokens = None
        if 0 < self.top_k < len(scores):
            scores, tokens = scores.topk(self.top_k)
        weights = (scores / self.temperature).softmax(0)
        if self.top_p < 1:
            best, order = weights.topk(min(_SHORTLIST, len(weights)))
            if best.sum() < self.top_p:
                best, order = weights.sort(descending=True)
            weights = best.masked_fill(best.cumsum(0) - best > self.top_p, 0)
            tokens = order if tokens is None else tokens[order]
        if self.min_p:
            weights = weights.masked_fill(weights < self.min_p * weights.max(), 0)
        totals = weights.cumsum(0)
        # Not from 0, which would also suit a first token that has no weight.
        drawn = torch.searchsorted(totals, totals[-1] * (1 - chance)).clamp(max=len(totals) - 1)
        return drawn if tokens is None else tokens[drawn]


_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "seed",
)


def _add(scores: Tensor, amounts: dict[int, float]) -> None:
    tokens = torch.tensor(list(amounts), dtype=torch.int64, device=scores.device)
    scores[tokens] += scores.new_tensor(list(amounts.values()))
