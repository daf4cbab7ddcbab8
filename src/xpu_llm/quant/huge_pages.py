"""Host memory for weights, on huge pages where Linux gives them for the asking.

Decoding reads every weight once a token, so with 4 KB pages it misses the TLB all the time.
"""

import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
# Tensors share a block, which is freed with the last of them. Untouched pages cost nothing.
_BLOCK = 64 << 20
_SMALLEST = 32 << 10
ALIGNMENT = 64


class _Blocks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def take(self, size: int) -> tuple[mmap.mmap, int]:
        with self._lock:
            block = self._current() if self._current else None
            if block is None or self._used + size > len(block):
                length = -(-max(size, _BLOCK) // _HUGE_PAGE) * _HUGE_PAGE
                block = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                # A kernel without huge pages refuses the advice, and the memory is still good.
                with suppress(OSError):
                    block.madvise(mmap.MADV_HUGEPAGE)
                self._current, self._used = weakref.ref(block), 0
            offset = self._used
            self._used += -(-size // ALIGNMENT) * ALIGNMENT
            return block, offset


_blocks = _Blocks()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    count = math.prod(shape)
    size = count * dtype.itemsize
    if device.type == "cpu" and size >= _SMALLEST and hasattr(mmap, "MADV_HUGEPAGE"):
        # Out of memory, PyTorch's allocator gives the usual error.
        with suppress(OSError):
            block, offset = _blocks.take(size)
            return (
                torch.frombuffer(block, dtype=dtype, count=count, offset=offset)
                .view(*shape)
                .detach()
            )
    return torch.empty(shape, dtype=dtype, device=device)
