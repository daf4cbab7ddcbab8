"""The caches: Transformers' `DynamicCache`, with our layers for its attention layers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..backends.ops import Heads
from ..backends.step import Batch, KvTable
from . import ntk
from .layer import E5m2Layer, Fp8Layer, Int8Layer, NormalLayer

C = TypeVar("C", bound="SteppedCache")
LegacyCache = Iterable[Sequence[Tensor | None]]

_NO_TABLE = KvTable()


class SteppedCache(DynamicCache):
    """Grows in steps. Give it the model's `config`, so that sliding layers keep only a window."""

    layer_class: type[NormalLayer]
    layers: list[Any]

    def __init__(self, data: LegacyCache | None = None, config: Any = None) -> None:
        stock = DynamicCache(config=config)
        if stock.layers:
            Cache.__init__(self, layers=[self._adopt(layer) for layer in stock.layers])
        else:
            Cache.__init__(self, layer_class_to_replicate=self.layer_class)
        self._table = _NO_TABLE
        for index, (keys, values, *window) in enumerate(data or ()):
            if index == len(self.layers):
                size = int(window[0]) if window and window[0] is not None else None
                self.layers.append(self.layer_class(size))
            if keys is not None and values is not None:
                self.layers[index].update(keys, values)

    @classmethod
    def _adopt(cls, layer: Any) -> Any:
        """Our counterpart of an attention layer. Other kinds, such as recurrent state, stay."""
        is_ours = isinstance(layer, NormalLayer)
        if not is_ours and type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return layer
        ours = cls.layer_class(getattr(layer, "sliding_window", None))
        ours.record_past = getattr(layer, "record_past", False)
        if length := layer.get_seq_length():
            keys, values = layer.contents() if is_ours else (layer.keys, layer.values)
            ours.fill(keys, values, length)
        return ours

    @classmethod
    def from_legacy_cache(cls: type[C], past_key_values: Any = None, config: Any = None) -> C:
        """Convert a `DynamicCache`, another of our caches, or a (keys, values) pair per layer.

        Attention layers are copied. The state of any other kind of layer is shared.
        """
        if not isinstance(past_key_values, Cache):
            return cls(past_key_values, config)
        if not isinstance(past_key_values, DynamicCache):
            raise TypeError(
                f"Cannot convert a {type(past_key_values).__name__}: pass a DynamicCache, or a "
                "(keys, values) pair for each layer."
            )
        if not past_key_values.layers:
            return cls(config=config)
        cache = cls()
        cache.layers = [cls._adopt(layer) for layer in past_key_values.layers]
        cache.layer_class_to_replicate = (
            past_key_values.layer_class_to_replicate and cls.layer_class
        )
        ntk.carry_over(past_key_values, cache)
        return cache

    def to_legacy_cache(self) -> tuple[tuple[Tensor, Tensor], ...]:
        """A (keys, values) pair of plain float tensors for each layer."""
        return tuple((keys, values) for keys, values, _ in self)

    def __iter__(self) -> Iterator[Any]:
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            pair = (
                layer.contents() if isinstance(layer, NormalLayer) else (layer.keys, layer.values)
            )
            yield *pair, None if window is None else torch.tensor(window)

    def crop(self, tokens_to_remove: int) -> None:
        # Ask every layer first, so that a refusal leaves them all as they were.
        for layer in self.layers:
            if isinstance(layer, NormalLayer):
                layer.length_after_crop(tokens_to_remove)
        super().crop(tokens_to_remove)

    @property
    def nbytes(self) -> int:
        """The memory that keys, values and scales take, room to spare included."""
        pages = [layer.pages for layer in self.layers if isinstance(layer, NormalLayer)]
        parts = (
            part
            for each in filter(None, pages)
            for part in (each.keys, each.values, each.key_scales, each.value_scales)
        )
        return sum(part.nbytes for part in parts if part is not None)

    def fits(self, windows: Sequence[int | None]) -> bool:
        """Whether the kernels can append to the layers of a model with these windows."""
        if self.layer_class_to_replicate is not None:
            self.layers += [self.layer_class(window) for window in windows[len(self.layers) :]]
        return len(self.layers) >= len(windows) and all(
            type(layer) is self.layer_class
            and layer.length == self.layers[0].length
            and layer.sliding_window in (None, window)
            for layer, window in zip(self.layers, windows, strict=False)
        )

    def reserve(
        self, heads: Sequence[Heads], sequences: int, tokens: int, likes: Sequence[Tensor]
    ) -> KvTable:
        """Make room for `tokens` in every layer, and give the kernels' view of the cache.

        A new layer gets the dtype and the device of its entry in `likes`.
        """
        used = self.layers[: len(heads)]
        pages = [layer.pages for layer in used]
        if pages != self._table.layers or not all(layer.has_room(tokens) for layer in used):
            # First, or the old storage of all layers would outlive the growth of each.
            self._table = _NO_TABLE
            pages.clear()
            for layer, shape, like in zip(used, heads, likes, strict=True):
                layer.initialize_for(shape, sequences, like)
                pages.append(layer.reserve(tokens))
            self._table = KvTable(pages)
        used[0].check_batch(sequences)
        return self._table

    def batch(self, sequences: int, tokens: int) -> Batch:
        """Where the kernels find each sequence, once `reserve` has made room for `tokens`."""
        return Batch.dense(sequences, tokens, self.get_seq_length() + tokens)

    def advance(self, layers: int, tokens: int) -> None:
        for layer in self.layers[:layers]:
            layer.advance(tokens)
        # The table must not keep storage alive that a sliding layer has just given back.
        if tokens > 1:
            self._table = _NO_TABLE


class DynamicNormalCache(SteppedCache):
    """Keys and values in the model's dtype."""

    layer_class = NormalLayer


class DynamicFp8Cache(SteppedCache):
    """Keys and values as E4M3 codes, with a scale for each token and head."""

    layer_class: type[NormalLayer] = Fp8Layer


class DynamicFp8E5m2Cache(DynamicFp8Cache):
    """The FP8 cache with E5M2 codes, which have one bit less precision and widen more cheaply."""

    layer_class = E5m2Layer


class DynamicInt8Cache(SteppedCache):
    """Keys and values as 8-bit integers, with a scale for each token and head."""

    layer_class = Int8Layer
