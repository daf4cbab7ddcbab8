"""Spends a budget of bits where they lower the expected KL divergence most."""

import heapq
import math
from collections.abc import Mapping
from statistics import median

from torch import nn

from ..convert import packed_weights
from ..encoding import packed_bytes
from ..formats import FORMATS
from ..weight import PackedWeight

# Each format's squared error on normal weights, as a share of their variance.
RELATIVE_ERRORS = {
    "rot_tcq2": 0.080,
    "rot_tcq3": 0.020,
    "rot_int4": 0.0063,
    "rot_int5": 0.0016,
    "rot_int6": 0.0004,
    "sym_int8": 0.00003,
}
_LADDER = list(RELATIVE_ERRORS)
# Text says nothing of a vision tower. Its weights count as this much more sensitive than most.
_UNMEASURED = 8
# The same for a table that is only looked up. The text has few of its rows, and the error in one
# rare token's can spoil all that follows it.
_LOOKED_UP = 8


class Budget:
    def __init__(self, stand_in: nn.Module, bits: float) -> None:
        """`bits` counts all weights, those that stay floats too."""
        self._names: dict[int, list[str]] = {}
        self._counts, self._sizes = dict[int, int](), dict[int, list[int]]()
        for name, weight in packed_weights(stand_in):
            key = id(weight)
            self._names.setdefault(key, []).append(name)
            self._counts[key] = weight.numel()
            self._sizes[key] = [
                packed_bytes(FORMATS[each], weight.matrix.sizes) for each in _LADDER
            ]
        self._tables = {
            key
            for key, names in self._names.items()
            if all(
                isinstance(stand_in.get_submodule(each.rpartition(".")[0]), nn.Embedding)
                for each in names
            )
        }
        every = list(stand_in.parameters())
        count = sum(each.numel() for each in every)
        floats = sum(each.nbytes for each in every if not isinstance(each, PackedWeight))
        least = floats + sum(sizes[0] for sizes in self._sizes.values())
        self._spare = bits * count / 8 - least
        if self._spare < 0:
            raise ValueError(
                f"This model does not fit in {bits:g} bits a weight. The least is "
                f"{math.ceil(800 * least / count) / 100:g}, with the weights that stay floats."
            )

    def spend(self, sensitivities: Mapping[str, float]) -> dict[str, str]:
        """Each weight's format, under each of its names."""
        costs = {
            key: sum(sensitivities.get(name, 0) for name in names)
            * (_LOOKED_UP if key in self._tables else 1)
            for key, names in self._names.items()
        }
        known = {key: cost for key, cost in costs.items() if 0 < cost < math.inf}
        usual = median([cost / self._counts[key] for key, cost in known.items()] or [1])
        errors = list(RELATIVE_ERRORS.values())
        rungs, spare = dict.fromkeys(self._sizes, 0), self._spare

        def upgrade(order: int, key: int) -> tuple[float, int, int, int]:
            rung, cost = rungs[key], known.get(key, _UNMEASURED * usual * self._counts[key])
            price = self._sizes[key][rung + 1] - self._sizes[key][rung]
            return cost * (errors[rung + 1] - errors[rung]) / max(price, 1), order, key, price

        best_first = sorted(upgrade(*each) for each in enumerate(rungs))
        while best_first:
            _, order, key, price = heapq.heappop(best_first)
            if price <= spare:
                rungs[key], spare = rungs[key] + 1, spare - price
                if rungs[key] + 1 < len(_LADDER):
                    heapq.heappush(best_first, upgrade(order, key))
        return {name: _LADDER[rungs[key]] for key, names in self._names.items() for name in names}
