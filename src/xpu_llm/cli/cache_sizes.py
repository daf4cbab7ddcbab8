"""The bytes that a model's cache will take, found by filling one that has no memory."""

from typing import Any

import torch
from torch import Tensor

from ..kv import CACHES
from ..kv.layer import NormalLayer
from ..patches.arguments import cache_argument


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_tensor_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0


class CacheSizes:
    """One token through the `empty` model shows what each layer keeps, whatever its design."""

    def __init__(self, empty: Any, kind: str) -> None:
        self._kind = CACHES[kind]
        self._sample = CACHES["normal"](config=empty.config)
        self.notes: list[str] = []
        try:
            self._run(empty)
        except Exception as error:
            # A forward may read a tensor's values, which the meta device does not have.
            self._fill_by_config(empty)
            self.notes.append(
                "The cache is estimated from the config's heads, because the model does not run "
                f"without weights ({type(error).__name__})."
            )

    @torch.no_grad()
    def _run(self, empty: Any) -> None:
        # The others read which experts were chosen, or whether a mask hides anything.
        empty.set_experts_implementation("batched_mm")
        empty.set_attn_implementation("eager")
        ids = torch.zeros(1, 1, dtype=torch.long, device="meta")
        empty.eval()(ids, use_cache=True, **{cache_argument(type(empty)): self._sample})

    def _fill_by_config(self, empty: Any) -> None:
        config = empty.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        states = torch.empty(1, heads, 1, dim, dtype=empty.dtype, device="meta")
        self._sample = CACHES["normal"](config=empty.config)
        for layer in self._sample.layers:
            if isinstance(layer, NormalLayer):
                layer.lazy_initialization(states, states)

    def after(self, tokens: int) -> int:
        """For one sequence, with the room to spare that the cache keeps."""
        cache, other = self._kind(), 0
        for sample in self._sample.layers:
            if not isinstance(sample, NormalLayer):
                keys = [getattr(sample, name, None) for name in ("keys", "values")]
                other += _tensor_bytes(vars(sample)) + (tokens - 1) * _tensor_bytes(keys)
            elif sample.pages is not None:
                layer = cache.layer_class(sample.sliding_window)
                layer.lazy_initialization(sample.pages.keys, sample.pages.values)
                layer.make_room(tokens)
                layer.advance(tokens)
                cache.layers.append(layer)
        return cache.nbytes + other
