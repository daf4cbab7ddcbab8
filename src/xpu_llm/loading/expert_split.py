"""Chooses the experts that stay on the host, where a mixture is too large for its GPUs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..kv.memory import normal_bytes
from ..quant.convert import Target, pack
from ..quant.host_experts import routed_experts
from .offloading import place_of

# Unless the caller knows better, a GPU keeps room for a cache of this many tokens.
CACHE_TOKENS = 8192


def packed_sizes(targets: Iterable[Target]) -> dict[str, int]:
    """For the targets of a model on the meta device."""
    return {
        name: pack(each, getattr(each.module, each.attribute), "auto").nbytes
        for each in targets
        for name in each.names
    }


@dataclass(frozen=True)
class Weights:
    """The bytes of a model's parameters as they will be stored."""

    others: dict[str, int]
    experts: dict[str, int]
    """Of each module that could stay on the host."""

    @classmethod
    def of(cls, model: Any, packed: Mapping[str, int]) -> "Weights":
        """`packed` are the sizes that replace the model's own."""
        others = {
            name: packed.get(name, each.nbytes)
            for name, each in model.named_parameters(remove_duplicate=False)
            if name not in model.all_tied_weights_keys
        }
        experts = {
            path: sum(others.pop(name, 0) for name, _ in module.named_parameters(path))
            for path, module in routed_experts(model).items()
        }
        return cls(others, experts)

    @property
    def total(self) -> int:
        return sum(self.others.values()) + sum(self.experts.values())

    def beyond(self, room: float) -> dict[str, int]:
        """The last experts, without which the rest fits in `room`. All, if it does not even so."""
        excess, found = self.total - room, {}
        for name, size in reversed(self.experts.items()):
            if excess > 0:
                found[name], excess = size, excess - size
        return found

    def at(self, device_map: Mapping[str, Any], place: Any) -> "Weights":
        def own(sizes: dict[str, int]) -> dict[str, int]:
            return {name: n for name, n in sizes.items() if place_of(device_map, name) == place}

        return Weights(own(self.others), own(self.experts))


class AutoSplit:
    """Amends what Transformers infers for `device_map="auto"`, which moves only whole layers."""

    def __init__(self, model: Any, weights: Weights, max_memory: dict[Any, Any]) -> None:
        self._weights, self._host_room = weights, max_memory.get("cpu", weights.total)
        gpus = {key: size for key, size in max_memory.items() if isinstance(key, int) and size > 0}
        self._memory = memory = sum(gpus.values())
        self._shares = {key: size / memory for key, size in gpus.items()}
        self._room = memory
        if gpus and weights.experts:
            config = model.config.get_text_config()
            longest = getattr(config, "max_position_embeddings", None) or CACHE_TOKENS
            self._room -= normal_bytes(model, min(longest, CACHE_TOKENS))

    @property
    def is_needed(self) -> bool:
        """Where not even the other weights fit, whole layers have to be offloaded."""
        weights = self._weights
        return bool(weights.beyond(self._room)) and sum(weights.others.values()) < self._memory

    def max_memory(self) -> dict[Any, Any]:
        """Limits under which the GPUs get all layers, each by its share of the memory."""
        limits = {key: int(share * self._weights.total) for key, share in self._shares.items()}
        return limits | {max(limits): 4 * self._weights.total}

    def places(self, device_map: Mapping[str, Any]) -> dict[str, str]:
        """For the experts that do not fit beside the layers that `device_map` gives each GPU."""
        places, room = {}, self._host_room
        for gpu, share in self._shares.items():
            for name, size in self._weights.at(device_map, gpu).beyond(share * self._room).items():
                room -= size
                places[name] = "cpu" if room >= 0 else "disk"
        return places
