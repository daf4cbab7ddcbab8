"""How fast this machine reads memory and multiplies: the ceilings on decode and on prefill."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from engines import Engine

_BYTES = 1 << 30
_PASSES = 10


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


def arithmetic_peaks(threads):
    """Multiply-adds a second in int8 and in float32, without AMX. Needs x86-64 and a compiler."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.cpp"), Path(folder, "peak")
        flags = "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"
        subprocess.run([os.getenv("CXX", "c++"), *flags, source, "-o", program], check=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        runs = [subprocess.check_output([program], env=environment).split() for _ in range(3)]
    return [max(map(float, each)) for each in zip(*runs, strict=True)]
