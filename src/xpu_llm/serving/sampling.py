"""How one request chooses its tokens, from its fields and the model's generation config."""

import random
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..runtime import sampler
from .generation_config import processors_of


@dataclass(frozen=True)
class Sampling(sampler.Sampling):
    logit_bias: dict[int, float] = field(default_factory=dict)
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
        # A client may send any integer.
        given["seed"] = given.get("seed", random.getrandbits(63)) % 2**63
        return cls(logit_bias=bias, processors=processors_of(defaults), **values | given)

    @property
    def all_processors(self) -> tuple[Any, ...]:
        return (*self.processors, self._add_bias) if self.logit_bias else self.processors

    def _add_bias(self, ids: Tensor, scores: Tensor) -> Tensor:
        scores[0, list(self.logit_bias)] += scores.new_tensor(list(self.logit_bias.values()))
        return scores


_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "seed",
)
