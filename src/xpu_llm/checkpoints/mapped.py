"""Gives back the pages of a mapped checkpoint file once their tensor has been used.

They count as the process's memory, so loading would otherwise peak at the float model's size.
"""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

_MAPS = Path("/proc/self/maps")


class MappedFiles:
    """Does nothing where there is no /proc. On Windows, Transformers does not map files."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = {str(path.resolve()) for path in paths}
        self._ranges: list[range] | None = None

    def _find(self) -> list[range]:
        lines = _MAPS.read_text(errors="replace").splitlines() if _MAPS.exists() else []
        fields = (line.split(maxsplit=5) for line in lines)
        spans = (each[0].split("-") for each in fields if each[-1] in self._paths)
        return [range(int(start, 16), int(end, 16)) for start, end in spans]

    def holds(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or not tensor.is_cpu or not tensor.is_contiguous():
            return False
        # By the first tensor, the loader has mapped every file.
        if self._ranges is None:
            self._ranges = self._find()
        start = tensor.data_ptr()
        return any(start in each and start + tensor.nbytes <= each.stop for each in self._ranges)

    def release_file(self, tensor: Tensor) -> None:
        """Drop all the pages of the mapping that holds `tensor`, none of which may have changed."""
        if self.holds(tensor):
            found = next(each for each in self._ranges or () if tensor.data_ptr() in each)
            _drop(found.start, found.stop)

    def release(self, tensor: Tensor) -> None:
        """Drop the pages that lie wholly within `tensor`, which must not be needed again."""
        if not self.holds(tensor):
            return
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        _drop(start, end)


def _drop(start: int, end: int) -> None:
    if start < end:
        size = ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
