"""How fast this machine reads memory, which is the ceiling on decoding."""

import time

from engines import Engine

_BYTES = 1 << 30


class Bandwidth(Engine):
    def load(self):
        import torch

        torch.set_num_threads(self.threads)
        self.matrix = torch.ones(_BYTES // 4 // 4096, 4096, device=self.device)

    def rate(self, work):
        """Bytes a second, by the quickest of three ways to read a gigabyte."""
        matrix, seconds = self.matrix, []
        for read in (matrix.sum, lambda: (matrix @ matrix[0])[0], lambda: matrix.sum(1)[0]):
            start = time.perf_counter()
            read().item()
            seconds.append(time.perf_counter() - start)
        return _BYTES / min(seconds)
