"""A stack of float experts that is still in a checkpoint's files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

Release = Callable[[Tensor], None]


@dataclass(frozen=True)
class Unstacked:
    """Stands for a stack of experts that would have to be made from the checkpoint's."""

    shape: tuple[int, ...]
    readers: Sequence[tuple[Callable[[], Tensor], ...]]
    """For each expert, what reads its parts."""
    join: Callable[[list[Tensor]], Tensor] = itemgetter(0)

    def experts(self, release: Release) -> Iterator[Tensor]:
        for readers in self.readers:
            parts = [read() for read in readers]
            yield self.join(parts)
            for part in parts:
                release(part)

    def stacked(self, dtype: torch.dtype, device: torch.device, release: Release) -> Tensor:
        stack = torch.empty(self.shape, dtype=dtype, device=device)
        for index, expert in enumerate(self.experts(release)):
            stack[index] = expert
        return stack
