"""The bytes that a model's cache will take, found by filling one that has no memory."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from .. import internals
from ..backends.step import KvPages
from ..families.registry import family_of
from ..kv import CACHES
from ..kv.layer import NormalLayer
from ..kv.recurrent import RecurrentLayer
from ..patches.arguments import cache_argument
from ..runtime.runner import CHUNK_TOKENS


def _tensor_bytes(value: Any) -> int:
    return sum(each.nbytes for each in internals.leaves(value) if isinstance(each, Tensor))


class CacheSizes:
    """One token through the `empty` model shows what each layer keeps, whatever its design."""

    def __init__(self, empty: Any, kind: str) -> None:
        self._layer_class = CACHES[kind].layer_class
        self._sample = CACHES["normal"](config=empty.config)
        self._is_fused = any(map(family_of, empty.modules()))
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
        # With one, some models look for it among the ids.
        empty.config.pad_token_id = None
        ids = torch.zeros(1, 1, dtype=torch.long, device="meta")
        empty.eval()(ids, use_cache=True, **{cache_argument(type(empty)): self._sample})

    def _fill_by_config(self, empty: Any) -> None:
        config = empty.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        states = torch.empty(1, heads, 1, dim, dtype=empty.dtype, device="meta")
        self._sample = CACHES["normal"](config=empty.config)
        for layer in self._sample.parts:
            if isinstance(layer, NormalLayer):
                layer.lazy_initialization(states, states)

    def _layer_bytes(self, pages: KvPages, window: int | None, steps: list[int]) -> int:
        layer = self._layer_class(window)
        layer.lazy_initialization(pages.keys, pages.values)
        for count in steps:
            layer.make_room(count)
            layer.advance(count)
        assert layer.pages is not None
        return _tensor_bytes(layer.pages.parts)

    def after(self, tokens: int) -> int:
        """For one prompt, with the room to spare that the cache keeps."""
        steps, parts = [tokens], self._sample.parts
        grows = all(isinstance(each, NormalLayer) and not each.is_sliding for each in parts)
        if self._is_fused and not grows:
            # As the fused tier reads it, so that no window ever holds the whole prompt.
            steps = [min(CHUNK_TOKENS, tokens - at) for at in range(0, tokens, CHUNK_TOKENS)]
        total, known = 0, {}
        for part in parts:
            if type(part) in (LinearAttentionLayer, RecurrentLayer):
                matrices = part.recurrent_states
                if self._is_fused:
                    matrices = internals.map_only(Tensor, Tensor.float, matrices)
                total += _tensor_bytes([part.conv_states, matrices])
            elif not isinstance(part, NormalLayer):
                growing = [getattr(part, name, None) for name in ("keys", "values")]
                total += _tensor_bytes(vars(part)) + (tokens - 1) * _tensor_bytes(growing)
            elif (pages := part.pages) is not None:
                kind = part.sliding_window, pages.keys.shape, pages.values.shape
                if kind not in known:
                    known[kind] = self._layer_bytes(pages, part.sliding_window, steps)
                total += known[kind]
        return total
