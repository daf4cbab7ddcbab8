"""What changes from one run of a plan to the next: tokens, buffers and caches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .ops import Buffer
from .pages import raw


@dataclass(slots=True)
class Batch:
    """Sequences whose new tokens lie one after another. Those are each sequence's last keys.

    Build one with `dense` or `packed`.
    """

    query_counts: Sequence[int]
    key_counts: Sequence[int]
    pages_used: int
    starts: Tensor | None = None
    lengths: Tensor | None = None
    block_table: Tensor | None = None
    slots: Tensor | None = None
    """Where each sequence has its recurrent state. By default, at its own index."""
    slots_used: int = 0

    @classmethod
    def dense(cls, sequences: int, queries: int, length: int) -> "Batch":
        """Sequences of one size, where sequence `s` is page `s` of the cache."""
        return cls([queries] * sequences, [length] * sequences, sequences)

    @classmethod
    def packed(
        cls,
        query_counts: Sequence[int],
        key_counts: Sequence[int],
        block_table: Sequence[Sequence[int]] | None,
        device: torch.device,
        slots: Sequence[int] | None = None,
    ) -> "Batch":
        """Sequences of any sizes. `block_table[s]` lists the pages of sequence `s`, in order."""
        sequences = len(query_counts)
        if len(key_counts) != sequences or len(block_table or key_counts) != sequences:
            raise ValueError("A packed batch needs counts and pages for each of its sequences.")

        def on_device(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        starts = on_device([0, *accumulate(query_counts)])
        batch = cls(list(query_counts), list(key_counts), sequences, starts, on_device(key_counts))
        if block_table is not None:
            if min(map(min, block_table)) < 0:
                raise ValueError("A block table cannot hold a negative page.")
            batch.block_table = on_device(block_table)
            batch.pages_used = max(map(max, block_table)) + 1
        if slots is not None:
            if len(set(slots)) != sequences or min(slots) < 0:
                raise ValueError("Each sequence of a batch needs a slot of its own.")
            batch.slots, batch.slots_used = on_device(slots), max(slots) + 1
        return batch

    @property
    def sequences(self) -> int:
        return len(self.query_counts)

    @property
    def tokens(self) -> int:
        return sum(self.query_counts)


@dataclass(frozen=True, eq=False)
class KvPages:
    """One layer's keys and values as [page, head, slot, dim], with scales for 8-bit codes."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    first: int = 0
    """The index in the sequence of slot 0. A sliding layer has dropped the keys before it."""
    key_profile: Tensor | None = None
    """Float32 [2, head, dim] centers and spreads, if the codes are of (key - center) / spread."""

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self.keys, self.values, self.key_scales, self.value_scales

    def __reduce__(self) -> tuple[Any, ...]:
        # PyTorch cannot unpickle 8-bit floats, so they travel as bytes.
        scales = self.key_scales, self.value_scales
        return _restore_pages, (
            raw(self.keys),
            raw(self.values),
            self.keys.dtype,
            *scales,
            self.first,
            self.key_profile,
        )


def _restore_pages(keys: Tensor, values: Tensor, dtype: torch.dtype, *rest: Any) -> KvPages:
    return KvPages(keys.view(dtype), values.view(dtype), *rest)


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """One recurrent block's state, which has the same size for a sequence of any length."""

    inputs: Tensor
    """[slot, channel, token]: the convolution's last inputs."""
    matrices: Tensor | None
    """Float32 [slot, head, row, column]. A convolution alone has none."""
    history: Tensor | None = None
    """Gets the matrices as they were before each of a sequence's last tokens in the step."""

    @property
    def parts(self) -> tuple[Tensor, Tensor | None]:
        return self.inputs, self.matrices


class KvTable:
    """Every layer's state. Reuse one while they stay the same: backends keep work in `memo`."""

    def __init__(self, layers: Sequence[KvPages | RecurrentState] = ()) -> None:
        self.layers: list[Any] = list(layers)
        self.memo: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The memo holds addresses, which a copy must not inherit.
        return KvTable, (self.layers,)


@dataclass(slots=True)
class Step:
    batch: Batch
    buffers: dict[Buffer, Tensor]
    kv: KvTable = field(default_factory=KvTable)
    ids: Tensor | None = None
    positions: Tensor | None = None
    """One for each token, or three for a multimodal rope. By default, its index in its sequence."""
    mask: Tensor | None = None
    """Boolean [sequence, query or 1, key]: false hides a key."""
    dtype: torch.dtype = torch.float32
    """The model's. A backend may multiply matrices in it."""
    key_positions: Tensor | None = None
    """Int32 [sequence, key], never negative and never falling, for ALiBi and block patterns.

    By default, a key's index in its sequence.
    """

    def at_length(self, length: int) -> "Step":
        """The same dense step, once each sequence has this many keys."""
        batch = Batch.dense(self.batch.sequences, self.batch.query_counts[0], length)
        return replace(
            self, batch=batch, mask=None if self.mask is None else self.mask[..., :length]
        )
