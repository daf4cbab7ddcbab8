"""One layer's keys and values, with room to spare, which the kernels append to in place."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backends import pages as page_io
from ..backends.step import KvPages
from .beams import Ancestry, page_start
from .key_profile import ENOUGH_TOKENS, profile_of
from .specs import KvSpec
from .states import CachedStates

# Room is added this many tokens at a time, or an eighth of the length if that is more.
GROWTH_STEP = 256


def map_pages(pages: KvPages, change: Callable[[Tensor], Tensor], first: int) -> KvPages:
    """Apply one change to codes and scales alike."""

    def apply(tensor: Any) -> Any:
        return None if tensor is None else change(page_io.raw(tensor)).view(tensor.dtype)

    # A tensor made in inference mode could not be appended to outside it.
    with torch.inference_mode(False):
        keys, values, key_scales, value_scales = map(apply, pages.parts)
    return KvPages(keys, values, key_scales, value_scales, first, pages.key_profile)


def _capacity_for(tokens: int) -> int:
    return -(-(tokens + max(tokens // 8, GROWTH_STEP // 4)) // GROWTH_STEP) * GROWTH_STEP


class LayerStorage:
    """With a window, only that much of the keys and values is kept."""

    code_dtype: torch.dtype | None = None

    def __init__(self, sliding_window: int | None = None) -> None:
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.pages: KvPages | None = None
        self.length = 0
        # The length at which the storage is full.
        self._end = 0
        # Whether `keys` or `values` has given out a view of the storage.
        self._is_lent = False
        # Whether `update` or `reserve` has. Their callers read it as one sequence in each row.
        self._is_read_by_row = False
        # The oldest key that is kept. The storage may start with empty slots before it.
        self._oldest = 0
        self.ancestry: Ancestry | None = None
        """Set while sequences have keys in each other's rows."""
        self.is_initialized = False
        # How many tokens the keys' profile was made from.
        self._profiled = 0
        self._assigned: dict[int, Tensor] = {}
        # While gradients flow, what `update` last returned: the storage itself has no graph.
        self._graph: tuple[Tensor, Tensor] | None = None

    def __copy__(self) -> "LayerStorage":
        """With storage of its own, since both would append to the same spare room."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), _assigned=dict(self._assigned))
        if self.pages is not None:
            twin.pages = map_pages(self.pages, Tensor.clone, self.pages.first)
            if (profile := self.pages.key_profile) is not None:
                with torch.inference_mode(False):
                    twin.pages = replace(twin.pages, key_profile=profile.clone())
        return twin

    def _empty(self, states: Tensor) -> tuple[Tensor, Tensor | None]:
        shape = (*states.shape[:2], 0, *states.shape[3:])
        scales = states.new_empty(shape[:-1], dtype=torch.float32) if self.code_dtype else None
        return states.new_empty(shape, dtype=self.code_dtype), scales

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        with torch.inference_mode(False):
            keys, key_scales = self._empty(key_states)
            values, value_scales = self._empty(value_states)
            profile = None
            if self.code_dtype and keys.ndim == 4:
                profile = keys.new_ones(2, keys.shape[1], keys.shape[3], dtype=torch.float32)
                profile[0] = 0
        self.pages = KvPages(keys, values, key_scales, value_scales, key_profile=profile)
        self.is_initialized = True

    def _window_start(self, length: int) -> int:
        """The oldest key that the token after `length` others can see."""
        return 0 if self.sliding_window is None else max(0, length - self.sliding_window + 1)

    def _oldest_needed(self) -> int:
        return max(self._oldest, 0 if self.record_past else self._window_start(self.length))

    def _reallocate(self, new_tokens: int) -> None:
        first = self._oldest_needed()
        self._move(first, _capacity_for(self.length - first + new_tokens))

    def _move(self, first: int, capacity: int) -> None:
        """To new storage, whose slot 0 is for the key at `first`."""
        assert self.pages is not None
        oldest = self._oldest_needed()
        kept = slice(oldest - self.pages.first, self.length - self.pages.first)

        def moved(old: Tensor) -> Tensor:
            new = old.new_empty((*old.shape[:2], capacity, *old.shape[3:]))
            new[:, :, oldest - first : self.length - first] = old[:, :, kept]
            return new

        self.pages = map_pages(self.pages, moved, first)
        self._oldest, self._end = oldest, first + capacity
        self._is_lent = self._is_read_by_row = False

    @property
    def room(self) -> int:
        """How many tokens the kernels can append one by one without `make_room`."""
        end = min(self._end, ENOUGH_TOKENS) if 0 < self._profiled < ENOUGH_TOKENS else self._end
        return end - self.length

    def has_room(self, new_tokens: int) -> bool:
        fits = self.length + new_tokens <= self._end
        return fits and not self._assigned and not self._has_outgrown_profile()

    def _has_outgrown_profile(self) -> bool:
        return 0 < self._profiled < ENOUGH_TOKENS <= self.length

    @property
    def wants_profile(self) -> bool:
        """Whether the next keys are the only ones, so that `make_profile` may see them first."""
        pages = self.pages
        return pages is not None and pages.key_profile is not None and self.length == self._oldest

    def make_profile(self, keys: Tensor) -> None:
        assert self.pages is not None and self.pages.key_profile is not None
        self.pages.key_profile.copy_(profile_of(keys))
        self._profiled = self.length + keys.shape[2]

    def reserve(self, new_tokens: int) -> KvPages:
        """Make room, with each sequence in its own row. Whoever fills it then calls `advance`."""
        if self.pages is not None and self.pages.first < self._oldest:
            # A caller that masks, and has no window, would read the empty slots.
            self._reallocate(new_tokens)
        pages = self.make_room(new_tokens)
        self._is_read_by_row = True
        return pages

    def make_room(self, new_tokens: int) -> KvPages:
        """`reserve`, for a caller that keeps no view, and reads nothing before the window."""
        self.settle()
        if self._assigned:
            raise ValueError("This cache's keys and values differ in length. Assign both.")
        if self._has_outgrown_profile():
            # Once, and for few tokens: they are rounded again, under a better profile.
            keys, values = self._states(self._oldest_needed(), self.length, torch.float32)
            dtype = self.dtype
            self.fill(keys.clone(), values.clone(), self.length)
            self.dtype = dtype
        if not self.has_room(new_tokens):
            self._reallocate(new_tokens)
        assert self.pages is not None
        return self.pages

    def advance(self, new_tokens: int) -> None:
        self.length += new_tokens
        self._graph = None
        if self.is_sliding:
            self._release_past()

    def _release_past(self) -> None:
        """After a long prompt, give back the memory of keys that have left the window."""
        assert self.pages is not None
        first = self._oldest_needed()
        is_wasteful = first - self.pages.first > 2 * GROWTH_STEP + (self.length - first) // 8
        if is_wasteful and self.ancestry is None:
            self._reallocate(0)

    def initialize_for(self, spec: KvSpec, sequences: int, like: Tensor) -> None:
        """For kernels, which append without any keys to take the shape from."""
        if self.pages is None:
            heads, *dims = spec.heads.cache_shape
            self.lazy_initialization(*(like.new_empty(sequences, heads, 0, dim) for dim in dims))

    def check_batch(self, sequences: int) -> None:
        if self.pages is not None and (held := self.pages.keys.shape[0]) != sequences:
            raise ValueError(
                f"This cache holds {held} sequences, and got {sequences}. Use a new cache for "
                "another batch, or batch_repeat_interleave() to share a prefix."
            )

    def _write(self, keys: Tensor, values: Tensor) -> None:
        pages = self.make_room(keys.shape[2])
        if self.wants_profile and keys.numel():
            self.make_profile(keys)
        start = self.length - pages.first
        where = slice(None), slice(None), slice(start, start + keys.shape[2])
        page_io.write(pages.keys, pages.key_scales, where, keys.detach(), pages.key_profile)
        page_io.write(pages.values, pages.value_scales, where, values.detach())

    def _states(
        self, begin: int, end: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        self.settle()
        pages = self.pages
        assert pages is not None
        held = slice(begin - pages.first, end - pages.first)
        keys, values = pages.keys[:, :, held], pages.values[:, :, held]
        if pages.key_scales is None or pages.value_scales is None:
            return keys, values
        if torch.compiler.is_compiling():
            # A graph cannot make a tensor subclass.
            dtype, profile = dtype or self.dtype, pages.key_profile
            return (
                page_io.read(keys, pages.key_scales[:, :, held], ..., dtype, profile),
                page_io.read(values, pages.value_scales[:, :, held], ..., dtype),
            )
        return (
            CachedStates(
                keys, pages.key_scales[:, :, held], dtype or self.dtype, pages.key_profile
            ),
            CachedStates(values, pages.value_scales[:, :, held], dtype or self.dtype),
        )

    def contents(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """A copy of the keys and values that are kept, as plain float tensors."""
        if self.pages is None:
            return None, None
        keys, values = self._states(self._oldest_needed(), self.length)
        return keys.clone(), values.clone()

    def fill(self, keys: Tensor, values: Tensor, length: int) -> None:
        """Replace the contents with the last keys and values of a sequence of `length` tokens."""
        dropped = length - keys.shape[2]
        if dropped > self._window_start(length):
            raise ValueError(
                f"{keys.shape[2]} keys are too few for a sliding layer of {length} tokens. To drop "
                "the last tokens, use crop()."
            )
        self.reset()
        self.lazy_initialization(keys, values)
        assert self.pages is not None
        self.pages = replace(self.pages, first=dropped)
        self.length = self._oldest = dropped
        self._write(keys, values)
        self.advance(keys.shape[2])
        if keys.requires_grad or values.requires_grad:
            self._graph = keys, values

    @property
    def can_reorder_in_place(self) -> bool:
        is_seen = self._is_lent or self._is_read_by_row or self._graph is not None
        return not is_seen and self.has_room(0)

    def reorder_in_place(self, ancestry: Ancestry | None, rows: Tensor, parents: Tensor) -> None:
        """Take on `ancestry`, which covers the full pages. `rows` get their parents' last page."""
        rows, parents = rows.to(self.device), parents.to(self.device)
        self._copy_rows(rows, parents, page_start(self.length), self.length)
        self.ancestry = ancestry

    def settle(self) -> None:
        """Bring each sequence's keys and values into its own row."""
        if self.ancestry is not None:
            for begin, end, rows in self.ancestry.between(self._oldest, self.length):
                if not isinstance(rows, range):
                    self._copy_rows(slice(None), torch.tensor(rows, device=self.device), begin, end)
            self.ancestry = None

    def _copy_rows(self, rows: Tensor | slice, sources: Tensor, begin: int, end: int) -> None:
        assert self.pages is not None
        slots = slice(max(begin, self._oldest) - self.pages.first, end - self.pages.first)
        for part in self.pages.parts:
            if part is not None:
                stretch = page_io.raw(part)[:, :, slots]
                stretch[rows] = stretch.index_select(0, sources)

    @staticmethod
    def line_up(layers: Sequence["LayerStorage"], new_tokens: int) -> None:
        """Make room, with the same slots in all layers, so that one block table serves them."""
        storages = [layer.pages for layer in layers if layer.pages is not None]
        first, end = storages[0].first, layers[0]._end
        if (
            first == page_start(first)
            and all(layer._end == end and layer.has_room(new_tokens) for layer in layers)
            and all(each.first == first and each.keys.is_contiguous() for each in storages)
        ):
            return
        storages.clear()
        first = page_start(min(layer._oldest_needed() for layer in layers))
        for layer in layers:
            layer._move(first, _capacity_for(layer.length - first + new_tokens))
