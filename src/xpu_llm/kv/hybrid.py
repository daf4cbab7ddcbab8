"""Cache layers that hold several kinds of state side by side."""

from copy import copy
from typing import Any

from torch import Tensor
from transformers.cache_utils import (
    CacheLayerMixin,
    DummyLayer,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)

from .index import IndexLayer
from .layer import NormalLayer
from .recurrent import RecurrentLayer, with_own_state


def _on_all(name: str) -> Any:
    def method(self: "JointLayer", *args: Any, **kwargs: Any) -> None:
        for part in self.parts:
            getattr(part, name)(*args, **kwargs)

    return method


class JointLayer:
    """To Transformers it is all of its parts, and the first that has an attribute gives it."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __getattr__(self, name: str) -> Any:
        parts = () if name.startswith("__") else vars(self).get("parts", ())
        for part in parts:
            if hasattr(part, name):
                return getattr(part, name)
        raise AttributeError(f"A {type(self).__name__} has no {name}.")

    def __setattr__(self, name: str, value: Any) -> None:
        owners = [part for part in vars(self).get("parts", ()) if hasattr(part, name)]
        for part in owners:
            setattr(part, name, value)
        if not owners:
            vars(self)[name] = value

    def __copy__(self) -> "JointLayer":
        return type(self)(*map(copied, self.parts))

    activate_past_recording = _on_all("activate_past_recording")
    batch_repeat_interleave = _on_all("batch_repeat_interleave")
    batch_select_indices = _on_all("batch_select_indices")
    crop = _on_all("crop")
    reorder_cache = _on_all("reorder_cache")
    reset = _on_all("reset")


@CacheLayerMixin.register
@LinearAttentionCacheLayerMixin.register
class HybridLayer(JointLayer):
    """Keys and values, and then recurrent state, as in Falcon-H1."""

    @staticmethod
    def recurrent_part_of(stock: Any) -> RecurrentLayer:
        """A copy, from Transformers' layer of both kinds."""
        part, keyed = LinearAttentionLayer(), vars(NormalLayer()).keys() - {"record_past"}
        own = vars(stock).keys() - keyed - {"keys", "values"}
        vars(part).update({name: vars(stock)[name] for name in own})
        RecurrentLayer.take_over(part)
        return with_own_state(part)


@CacheLayerMixin.register
class IndexedLayer(JointLayer):
    """Keys and values, and then the index by which sparse attention chooses among them."""

    parts: tuple[NormalLayer, IndexLayer]


@LinearAttentionCacheLayerMixin.register
class NGramLayer(JointLayer):
    """The last ids, the inputs of their convolution, and a recurrent block's state.

    Transformers counts them the other way round, and has the ids without a dimension of channels.
    """

    number_of_states = 3

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "parts" not in vars(self):
            raise AttributeError(name)
        return getattr(self.parts[-1], name)

    @property
    def has_previous_state(self) -> list[bool]:
        return [part.has_previous_state[0] for part in self.parts[::-1]]

    @property
    def conv_states(self) -> list[Tensor | None]:
        ids, *others = (part.conv_states[0] for part in self.parts)
        return [*others[::-1], None if ids is None else ids[:, 0]]

    def update_conv_state(self, states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        ids, inputs, _ = self.parts
        if state_idx == 2:
            return ids.update_conv_state(states[:, None], **kwargs)[:, 0]
        result = self.parts[-1 - state_idx].update_conv_state(states, **kwargs)
        # Transformers pads the first ids.
        ids.length = inputs.length
        return result


def copied(layer: Any) -> Any:
    return copy(layer) if isinstance(layer, NormalLayer | JointLayer) else with_own_state(layer)


def parts_of(layers: list[Any]) -> list[Any]:
    """Each state in these layers of a cache, in the order in which ops count them."""
    return [
        part
        for layer in layers
        if type(layer) is not DummyLayer
        for part in (layer.parts if isinstance(layer, JointLayer) else (layer,))
    ]
