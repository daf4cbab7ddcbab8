"""The caches: Transformers' `DynamicCache`, with our layers for its attention layers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DummyLayer,
    DynamicCache,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from ..backends.step import Batch, KvTable
from . import beams, ntk
from .hybrid import HybridLayer, IndexedLayer, JointLayer, NGramLayer, copied, parts_of
from .index import IndexLayer
from .layer import E5m2Layer, Fp8Layer, Int8Layer, NormalLayer
from .recurrent import RecurrentLayer, with_own_state
from .specs import IndexSpec, KvSpec, LayerState, StateSpec

C = TypeVar("C", bound="SteppedCache")
LegacyCache = Iterable[Sequence[Tensor | None]]

_NO_TABLE = KvTable()


class SteppedCache(DynamicCache):
    """Grows in steps. Give it the model's `config`, so that sliding layers keep only a window."""

    layer_class: type[NormalLayer]
    layers: list[Any]
    keeps_all_keys = False
    """Whether new sliding layers do, as in a `DynamicCache` that was made without a config."""

    def __init__(self, data: LegacyCache | None = None, config: Any = None) -> None:
        stock = DynamicCache(config=config)
        if stock.layers:
            Cache.__init__(self, layers=[self._adopt(layer) for layer in stock.layers])
        else:
            Cache.__init__(self, layer_class_to_replicate=self.layer_class)
        self._forget_table()
        for index, (keys, values, *window) in enumerate(data or ()):
            if index == len(self.layers):
                size = int(window[0]) if window and window[0] is not None else None
                self.layers.append(self.layer_class(size))
            if keys is not None and values is not None:
                self.layers[index].update(keys, values)
                self.layers[index].is_edited = True

    def _forget_table(self) -> None:
        self._table = _NO_TABLE
        # The storage that the table shows, and whether it shows it cut into pages.
        self._shown: tuple[list[Any], bool] = [], False

    def __getstate__(self) -> dict[str, Any]:
        # In a copy, the table's views would no longer be views of the layers' storage.
        return vars(self) | {"_table": _NO_TABLE, "_shown": ([], False)}

    @classmethod
    def _adopt(cls, layer: Any) -> Any:
        """Our counterpart of an attention layer, or a copy of recurrent state. Other kinds stay."""
        if type(layer) in (LinearAttentionLayer, RecurrentLayer):
            return with_own_state(layer)
        if type(layer) is IndexLayer:
            return copied(layer)
        if isinstance(layer, JointLayer):
            return type(layer)(*map(cls._adopt, layer.parts))
        if type(layer) is LinearAttentionAndFullAttentionLayer and layer.number_of_states == 1:
            return HybridLayer(cls._with_keys_of(layer), HybridLayer.recurrent_part_of(layer))
        is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        return cls._with_keys_of(layer) if is_plain or isinstance(layer, NormalLayer) else layer

    @classmethod
    def _with_keys_of(cls, layer: Any) -> NormalLayer:
        is_ours = isinstance(layer, NormalLayer)
        ours = cls.layer_class(getattr(layer, "sliding_window", None))
        ours.record_past = getattr(layer, "record_past", False)
        if length := layer.get_seq_length():
            keys, values = layer.contents() if is_ours else (layer.keys, layer.values)
            ours.fill(keys, values, length)
            ours.is_edited = getattr(layer, "is_edited", True)
        return ours

    @classmethod
    def from_legacy_cache(cls: type[C], past_key_values: Any = None, config: Any = None) -> C:
        """Convert a `DynamicCache`, another of our caches, or a (keys, values) pair per layer.

        Keys, values and recurrent state are copied. Any other kind of layer is shared.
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
        if vars(past_key_values).get("is_out_of_step"):
            cache.is_out_of_step = True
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

    @property
    def parts(self) -> list[Any]:
        """The layers, with one for each kind of state that they hold."""
        return parts_of(self.layers)

    def get_compression_tail(self, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer := self.layers[layer_idx], IndexedLayer):
            return layer.parts[1].unfinished_group()
        return super().get_compression_tail(layer_idx, *args, **kwargs)

    def update_compressed_states(
        self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        if isinstance(layer := self.layers[layer_idx], IndexedLayer):
            return layer.parts[1].update_groups(states, *args, **kwargs)
        return super().update_compressed_states(states, layer_idx, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        # Ask every layer first, so that a refusal leaves them all as they were.
        for layer in self.parts:
            if isinstance(layer, NormalLayer | RecurrentLayer):
                layer.length_after_crop(tokens_to_remove)
        super().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Between fused steps, this copies no more than each sequence's last page."""
        try:
            self._reorder(beam_idx)
        except (KeyboardInterrupt, MemoryError, torch.OutOfMemoryError):
            self.is_out_of_step = True
            raise

    def _reorder(self, beam_idx: Tensor) -> None:
        recurrent = [layer for layer in self.parts if isinstance(layer, RecurrentLayer)]
        layers = [layer for layer in self.parts if layer not in recurrent and _is_in_use(layer)]
        if (parents := _parents_in_place(layers, beam_idx)) is None:
            return super().reorder_cache(beam_idx)
        moves = [(row, parent) for row, parent in enumerate(parents) if row != parent]
        if moves:
            ancestry = beams.reordered(layers[0].ancestry, parents, layers[0].length)
            rows, sources = torch.tensor(moves, device=layers[0].device).T.contiguous()
            for layer in layers:
                layer.reorder_in_place(ancestry, rows, sources)
            for layer in recurrent:
                layer.reorder_cache(beam_idx)

    @property
    def nbytes(self) -> int:
        """The memory that keys, values, scales and recurrent state take, room to spare included."""
        pages = [layer.pages for layer in self.parts if isinstance(layer, NormalLayer)]
        parts = (part for each in filter(None, pages) for part in each.parts)
        states = (layer.nbytes for layer in self.parts if isinstance(layer, RecurrentLayer))
        return sum(part.nbytes for part in parts if part is not None) + sum(states)

    def _serves(self, part: Any, spec: StateSpec) -> bool:
        if isinstance(spec, KvSpec):
            return type(part) is self.layer_class and part.sliding_window in (None, spec.window)
        if isinstance(spec, IndexSpec):
            return type(part) is IndexLayer and part.take_on(spec)
        return RecurrentLayer.take_over(part)

    def _new_part(self, spec: StateSpec) -> Any:
        if isinstance(spec, KvSpec):
            return self.layer_class(None if self.keeps_all_keys else spec.window)
        return IndexLayer(spec) if isinstance(spec, IndexSpec) else RecurrentLayer()

    def _new_layer(self, state: LayerState) -> Any:
        parts = list(map(self._new_part, state))
        if len(parts) < 2:
            return parts[0] if parts else DummyLayer()
        if isinstance(state[1], IndexSpec):
            return IndexedLayer(*parts)
        return HybridLayer(*parts) if isinstance(state[0], KvSpec) else NGramLayer(*parts)

    def _replace_unused(self, layout: Sequence[LayerState]) -> None:
        """What some of Transformers' layers hold depends on the model, which only `layout` says."""
        for index, (layer, state) in enumerate(zip(self.layers, layout, strict=False)):
            has_several = type(layer) is LinearAttentionLayer and layer.number_of_states > 1
            is_indexed = type(layer) is DynamicCompressedLayer and IndexSpec in map(type, state)
            if (has_several or is_indexed) and not layer.get_seq_length():
                ours = self.layers[index] = self._new_layer(state)
                if layer.record_past:
                    kept = getattr(layer, "recurrent_states_to_keep", 0)
                    ours.activate_past_recording(recurrent_states_to_keep=kept)

    def fits(self, layout: Sequence[LayerState]) -> bool:
        """Whether the kernels can use these layers for a model whose layers have such state."""
        if self.layer_class_to_replicate is not None:
            self.layers += map(self._new_layer, layout[len(self.layers) :])
        self._replace_unused(layout)
        layers = self.layers[: len(layout)]
        parts, specs = parts_of(layers), [spec for state in layout for spec in state]
        return (
            [type(layer) is DummyLayer for layer in layers] == [not state for state in layout]
            and len(parts) == len(specs)
            and all(map(self._serves, parts, specs))
            and len({part.length for part in parts}) == 1
        )

    def reserve(
        self, specs: Sequence[StateSpec], sequences: int, tokens: int, likes: Sequence[Tensor]
    ) -> KvTable:
        """Make room for `tokens` in each of its `parts`, and give the kernels' view of the cache.

        A new layer gets the dtype and the device of its entry in `likes`.
        """
        used = self.parts[: len(specs)]
        keyed = [layer for layer in used if isinstance(layer, NormalLayer)]
        ancestry = keyed[0].ancestry if keyed else None
        is_paged = ancestry is not None and all(layer.ancestry is ancestry for layer in keyed)
        is_settled = is_paged or all(layer.ancestry is None for layer in keyed)
        is_shown = is_settled and self._shown == ([layer.pages for layer in used], is_paged)
        if not (is_shown and all(layer.has_room(tokens) for layer in used)):
            # First, or the old storage of all layers would outlive the growth of each.
            self._forget_table()
            if is_paged:
                NormalLayer.line_up(keyed, tokens)
            for layer, spec, like in zip(used, specs, likes, strict=True):
                if not (is_paged and layer.ancestry):
                    layer.initialize_for(spec, sequences, like)
                    layer.make_room(tokens)
            views = [beams.as_pages(each.pages) if each.ancestry else each.pages for each in used]
            self._table, self._shown = KvTable(views), ([each.pages for each in used], is_paged)
        if keyed:
            keyed[0].check_batch(sequences)
        return self._table

    def batch(self, sequences: int, tokens: int) -> Batch:
        """Where the kernels find each sequence, once `reserve` has made room for `tokens`."""
        length, (_, is_paged) = self.get_seq_length() + tokens, self._shown
        if not is_paged:
            return Batch.dense(sequences, tokens, length)
        layer = next(each for each in self.parts if each.ancestry)
        table = layer.ancestry.block_table(layer.pages, length)
        return Batch.packed([tokens] * sequences, [length] * sequences, table, layer.device)

    def advance(self, layers: int, tokens: int) -> None:
        for layer in self.parts[:layers]:
            layer.advance(tokens)
        # The table must not keep storage alive that a sliding layer has just given back.
        if tokens > 1:
            self._forget_table()

    def snapshot(self) -> Callable[[], None]:
        """Copy what `crop` cannot bring back. The result returns the cache to its present state."""
        length = self.get_seq_length()
        copies = {index: copied(each) for index, each in enumerate(self.layers) if _forgets(each)}

        def restore() -> None:
            if (surplus := self.get_seq_length() - length) < 0:
                raise RuntimeError(
                    f"The cache has been cropped to less than its snapshot's {length} tokens. Run "
                    "them again."
                )
            self._forget_table()
            for index, layer in enumerate(self.layers):
                if index in copies:
                    self.layers[index] = copied(copies[index])
                else:
                    layer.crop(-surplus)

        return restore


def _forgets(layer: Any) -> bool:
    if isinstance(layer, JointLayer):
        return any(map(_forgets, layer.parts))
    return isinstance(layer, LinearAttentionLayer) or getattr(layer, "is_sliding", False)


def _is_in_use(layer: Any) -> bool:
    return not isinstance(layer, NormalLayer) or layer.pages is not None


def _parents_in_place(layers: Sequence[Any], indices: Any) -> list[int] | None:
    """`indices` as a list, if one table can reorder all of `layers` by them."""
    if not layers or not all(
        isinstance(layer, NormalLayer) and layer.can_reorder_in_place for layer in layers
    ):
        return None
    # A page's number depends on how many heads a row has.
    kinds = {(each.length, *each.pages.keys.shape[:2], id(each.ancestry)) for each in layers}
    (_, sequences, _, _), *other_kinds = kinds
    is_index = isinstance(indices, Tensor) and indices.dtype in (torch.int32, torch.int64)
    if other_kinds or not is_index or indices.shape != (sequences,):
        return None
    # In this mode, PyTorch's GPU kernels write through a copy, which views that overlap defeat.
    if torch.are_deterministic_algorithms_enabled() and not all(
        layer.pages.keys.is_cpu for layer in layers
    ):
        return None
    parents = indices.tolist()
    return parents if all(0 <= parent < sequences for parent in parents) else None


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
