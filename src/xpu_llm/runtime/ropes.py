"""Ropes that change with a sequence's length: each request gets the angles that it would alone."""

from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..compiler import rotary
from ..families.spec import Rope
from ..kv.ntk import ntk_factors
from ..mixins import original_class


def _kind(module: Any, layer_type: str | None) -> str:
    return module.rope_type[layer_type] if layer_type else module.rope_type


def steady_length(module: Any, layer_type: str | None = None) -> int:
    """Sequences up to this length all get the same angles. 0 for a rope that we don't know."""
    for name in ("short_length", "seq_length"):
        if hasattr(module, name):
            return getattr(module, name)
    if _kind(module, layer_type) == "longrope":
        parameters = module.config.rope_parameters
        return parameters.get(layer_type, parameters)["original_max_position_embeddings"]
    return module.original_max_seq_len if _kind(module, layer_type) == "dynamic" else 0


def ropes_of(model: Any) -> Iterator[tuple[Any, str | None, str]]:
    """Each rotary module, with each of its types of layer and the kind of rope for that."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", {})
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            yield module, layer_type, kind


def context_length(model: Any) -> int | None:
    """How many positions the model has. None if its rope may reach past the config's number."""
    if any(kind in ("linear", "yarn", "dynamic", "dynamic_ntk") for *_, kind in ropes_of(model)):
        return None
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def restart_length(model: Any) -> int | None:
    """Past this length, Phi-3's `generate` computes all keys again, under the long rope."""
    is_long = any(kind == "longrope" for *_, kind in ropes_of(model))
    if is_long and internals.STEP_METHODS[0] in vars(original_class(model)):
        return getattr(model.config, "original_max_position_embeddings", None)
    return None


class RopeByRequest:
    def __init__(self, rope: Rope) -> None:
        self._rope = rope
        self.has_two_states = _kind(rope.module, rope.layer_type) == "longrope"
        self.steady = steady_length(rope.module, rope.layer_type)

    def _length(self, position: int, prompt: int) -> int:
        """One that gives the angles of the forward in which `generate` would run this token."""
        length = prompt if self._rope.takes_cache else max(prompt, position + 1)
        if length <= self.steady:
            return 0
        return self.steady + 1 if self.has_two_states else length

    def _call(self, positions: list[int], length: int, device: torch.device) -> Tensor:
        factors = None
        if self._rope.takes_cache:
            factors = ntk_factors(torch.arange(length, device=device)[None], None, self.steady)
        cache = SimpleNamespace(get_seq_length=lambda: 1, ntk_factors=factors)
        # The module takes the length from the largest position.
        row = torch.tensor([[*positions, max(length - 1, 0)]], device=device)
        return rotary.call(self._rope, row, cache)[0, :-1]

    def angles(self, row: Tensor, prompts: list[int]) -> Tensor:
        """For a row of positions, given the length of each one's prompt."""
        positions, device = row[0].tolist(), row.device
        by_length = defaultdict(list)
        for token, length in enumerate(map(self._length, positions, prompts)):
            by_length[length].append(token)
        width = rotary.width_of(self._rope)
        angles = torch.empty(len(positions), width, dtype=torch.float32, device=device)
        for length, tokens in by_length.items():
            angles[tokens] = self._call([positions[token] for token in tokens], length, device)
        return angles[None]
