"""One layer of a cache, as Transformers uses it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .states import CachedStates
from .storage import LayerStorage, map_pages


class NormalLayer(LayerStorage, DynamicLayer):
    """Keys and values in the model's dtype.

    It skips the stock constructor, which only assigns `keys` and `values`: properties here.
    """

    is_edited = False

    def _check_fits(self, states: Tensor, stored: Tensor) -> None:
        shape, wanted = ((*t.shape[:2], *t.shape[3:]) for t in (states, stored))
        if shape != wanted or states.device != stored.device:
            raise ValueError(
                f"This cache holds [batch, heads, dim] = {list(wanted)} on {stored.device}, and "
                f"got {list(shape)} on {states.device}. Use a new cache for another batch or model."
            )

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.pages is None:
            self.lazy_initialization(key_states, value_states)
        assert self.pages is not None
        self._check_fits(key_states, self.pages.keys)
        self._check_fits(value_states, self.pages.values)
        count, graph = key_states.shape[2], self._graph
        self._write(key_states, value_states)
        keys, values = self._states(self._window_start(self.length), self.length + count)
        self._is_read_by_row = True
        self.advance(count)
        if torch.is_grad_enabled():
            # Also without a gradient of their own: autograd may save them, and later appends
            # would count as changes to a view.
            old_keys, old_values = graph or (None, None)
            keys = _with_graph(keys, old_keys, key_states)
            values = _with_graph(values, old_values, value_states)
            if keys.requires_grad or values.requires_grad:
                self._graph = keys, values
        return keys, values

    @property
    def keys(self) -> Tensor | None:
        return self._visible(0)

    @keys.setter
    def keys(self, keys: Tensor) -> None:
        self._replace(0, keys)

    @property
    def values(self) -> Tensor | None:
        return self._visible(1)

    @values.setter
    def values(self, values: Tensor) -> None:
        self._replace(1, values)

    def _visible(self, which: int) -> Tensor | None:
        if which in self._assigned or self.pages is None:
            return self._assigned.get(which)
        self._is_lent = True
        return self._states(self._oldest_needed(), self.length)[which]

    def _replace(self, which: int, states: Tensor) -> None:
        """Code that prunes a cache assigns keys, then values. A new shape waits for both."""
        self._assigned[which] = states
        keys, values = self.keys, self.values
        if keys is not None and values is not None and keys.shape[:3] == values.shape[:3]:
            self.fill(keys, values, max(self.length * self.is_sliding, keys.shape[2]))
            self.is_edited = True

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        offset = self._window_start(self.length)
        return self.length - offset + query_length, offset

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keep keys that leave the window until the next `crop`, which may need them back."""
        self.record_past = True

    def length_after_crop(self, tokens: int) -> int:
        """A negative count removes that many tokens, and a positive one keeps at most that many."""
        length = min(int(tokens), self.length) if tokens > 0 else max(0, self.length + int(tokens))
        if length and self._window_start(length) < self._oldest:
            raise RuntimeError(
                f"Cannot crop to {length} tokens: the sliding window has dropped keys that would "
                "be needed. Call activate_past_recording() on the cache before running them."
            )
        return length

    def crop(self, tokens_to_remove: int) -> None:
        self.length = self.length_after_crop(tokens_to_remove)
        self._graph = None
        if self.length == 0:
            return self.reset()
        self.settle()
        if self._is_lent:
            # The next tokens would overwrite the end of someone's view.
            self._reallocate(0)
        if self.is_sliding:
            recording, self.record_past = self.record_past, False
            self._release_past()
            self.record_past = recording

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        self.settle()
        if self.pages is not None:
            self.pages = map_pages(self.pages, change, self.pages.first)
        if self._graph is not None:
            self._graph = change(self._graph[0]), change(self._graph[1])

    def batch_select_indices(self, indices: Any) -> None:
        if isinstance(indices, Tensor) and self.pages is not None:
            indices = indices.to(self.device)
        self._change_batch(lambda tensor: tensor[indices])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)
        if isinstance(beam_idx, Tensor) and beam_idx.ndim == 1:
            # That made a copy, of which nobody has a view.
            self._is_lent = self._is_read_by_row = False

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batch(lambda tensor: tensor.repeat_interleave(repeats, 0))


# These hold 8-bit codes, with a float32 scale for each token and head.
class Fp8Layer(NormalLayer):
    code_dtype = torch.float8_e4m3fn


class E5m2Layer(NormalLayer):
    code_dtype = torch.float8_e5m2


class Int8Layer(NormalLayer):
    code_dtype = torch.int8


def _with_graph(stored: Tensor, old: Tensor | None, new: Tensor) -> Tensor:
    """A copy of `stored`, whose gradient flows to `new` and to the `old` states before it."""
    past = stored.shape[2] - new.shape[2]
    if isinstance(stored, CachedStates):
        stored = stored.dequantize()
        new = stored[:, :, past:] + (new - new.detach())
    before = stored[:, :, :past] if old is None else old[:, :, old.shape[2] - past :]
    return torch.cat([before, new], 2)
