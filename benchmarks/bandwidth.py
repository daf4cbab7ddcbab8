"""How fast this machine reads memory, which is the ceiling on decoding."""

import time

from engines import Engine

_BYTES = 1 << 30
_PASSES = 20


class Bandwidth(Engine):
    def load(self):
        import torch

        torch.set_num_threads(self.threads)
        self.values = torch.rand(_BYTES // 4, device=self.device)

    def rate(self, work):
        """Bytes a second that PyTorch sums."""
        start = time.perf_counter()
        for _ in range(_PASSES):
            self.values.sum().item()
        return _PASSES * _BYTES / (time.perf_counter() - start)
