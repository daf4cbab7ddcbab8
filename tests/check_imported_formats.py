"""Runs the self-test of every SYCL kernel for the formats that only importers give.

    python tests/check_imported_formats.py ["gemv_q2_k_*"]

The ordinary tests leave out most of those for several tokens, since each takes seconds to compile.
"""

import sys
from fnmatch import fnmatchcase

import torch

from support import outside_queue
from support.op_cases import ALL_FORMATS
from support.reference import IMPORTED_LAYOUTS

KERNELS = "decode_rows_{}", "gemv_{}_1", "gemv_{}_4", "gemv_{}_8"


def main(pattern="*"):
    torch.set_grad_enabled(False)
    names = [kernel.format(format) for format in IMPORTED_LAYOUTS for kernel in KERNELS]
    names = [name for name in names if fnmatchcase(name, pattern)]
    self_test = outside_queue.backend().self_test
    self_test.compile_apart(names, afresh=True)
    faults = [fault for name in names if (fault := self_test.fault(name, ALL_FORMATS, afresh=True))]
    print(f"{len(names) - len(faults)} of {len(names)} kernels pass", *faults, sep="\n")
    sys.exit(bool(faults) or not names)


if __name__ == "__main__":
    main(*sys.argv[1:])
