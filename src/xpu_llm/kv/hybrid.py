"""A cache layer for attention and a recurrent block side by side, as in Falcon-H1."""

from copy import copy
from typing import Any

from transformers.cache_utils import (
    CacheLayerMixin,
    DummyLayer,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)

from .layer import NormalLayer
from .recurrent import RecurrentLayer, with_own_state


def _on_both(name: str) -> Any:
    def method(self: "HybridLayer", *args: Any, **kwargs: Any) -> None:
        for part in self.parts:
            getattr(part, name)(*args, **kwargs)

    return method


@CacheLayerMixin.register
@LinearAttentionCacheLayerMixin.register
class HybridLayer:
    """To Transformers it is both of its parts, and the keys' come first."""

    def __init__(self, keyed: NormalLayer, recurrent: RecurrentLayer) -> None:
        self.parts = keyed, recurrent

    @staticmethod
    def recurrent_part_of(stock: Any) -> RecurrentLayer:
        """A copy, from Transformers' layer of both kinds."""
        part, keyed = LinearAttentionLayer(), vars(NormalLayer()).keys() - {"record_past"}
        own = vars(stock).keys() - keyed - {"keys", "values"}
        vars(part).update({name: vars(stock)[name] for name in own})
        RecurrentLayer.take_over(part)
        return with_own_state(part)

    def __getattr__(self, name: str) -> Any:
        parts = () if name.startswith("__") else vars(self).get("parts", ())
        for part in parts:
            if hasattr(part, name):
                return getattr(part, name)
        raise AttributeError(f"A HybridLayer has no {name}.")

    def __setattr__(self, name: str, value: Any) -> None:
        owners = [part for part in vars(self).get("parts", ()) if hasattr(part, name)]
        for part in owners:
            setattr(part, name, value)
        if not owners:
            vars(self)[name] = value

    def __copy__(self) -> "HybridLayer":
        return HybridLayer(copy(self.parts[0]), with_own_state(self.parts[1]))

    activate_past_recording = _on_both("activate_past_recording")
    batch_repeat_interleave = _on_both("batch_repeat_interleave")
    batch_select_indices = _on_both("batch_select_indices")
    crop = _on_both("crop")
    reorder_cache = _on_both("reorder_cache")
    reset = _on_both("reset")


def parts_of(layers: list[Any]) -> list[Any]:
    """Each state in these layers of a cache, in the order in which ops count them."""
    return [
        part
        for layer in layers
        if type(layer) is not DummyLayer
        for part in (layer.parts if type(layer) is HybridLayer else (layer,))
    ]
