"""Runs the op cases under DPC++'s device address sanitizer.

    python tests/sanitize_sycl.py --dpcpp DIR

The sanitizer sees only device memory, so each tensor is copied to an allocation of its exact size.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from support import outside_queue
from support.foreign_memory import ForeignMemory
from support.op_cases import CASES, CPU
from xpu_llm.backends.sycl.kernels import KernelPlan, KernelSet
from xpu_llm.backends.sycl.launcher import Launcher
from xpu_llm.backends.sycl.runtime import find_runtime

sys.path.append(str(Path(__file__).resolve().parents[1] / "scripts"))
import build_spirv

# An instrumented kernel takes many seconds to compile. These have each kind of load between them.
FORMATS = {"sym_int4", "q6_k", "fp8_e4m3", "bf16"}
CACHES = {torch.float32, torch.float8_e4m3fn}


def is_chosen(case):
    options = case.keywords
    formats = {*options.get("formats", ()), options.get("format", "bf16")}
    return formats <= FORMATS and ("heads" not in options or options["dtype"] in CACHES)


def build(dpcpp, library):
    sanitize = ["-Xarch_device", "-fsanitize=address", "-DXPU_LLM_LINKED_KERNELS"]
    sources = [build_spirv.ENTRY, "csrc/sycl/launcher/exports.cpp"]
    command = [dpcpp / "bin/icpx", *build_spirv.COMMON_FLAGS, *sanitize, *sources, "-o", library]
    subprocess.run(command, cwd=build_spirv.ROOT, check=True)


class DeviceMemory(ForeignMemory):
    def __init__(self):
        self.library, self.queue = outside_queue.library(), outside_queue.queue()

    def copy_in(self, source, size):
        address = self.library.allocate(self.queue, size)
        self.library.copy(self.queue, address, source, size)
        return address

    def move_out(self, address, target, size):
        self.library.copy(self.queue, target, address, size)
        self.library.release(self.queue, address)


def run_cases(library, missing_bytes):
    # The sanitizer starts only if instrumented kernels are loaded before the first queue is made.
    launcher = Launcher(find_runtime(), library)
    memory, device_sizes = DeviceMemory(), itertools.cycle([4, 4096])
    memory.missing_bytes = missing_bytes
    kernels = KernelSet(launcher, CPU, outside_queue.queue, 0)

    def make_plan(ops):
        kernels.sub_groups = next(device_sizes)
        print(".", end="", flush=True)
        return KernelPlan(ops, kernels)

    cases = {name: case for name, case in CASES.items() if is_chosen(case)}
    print(f"\n{memory.run_cases(make_plan, cases)} cases pass, on {len(kernels.loaded)} kernels")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dpcpp", type=Path, required=True, help="where DPC++ is installed")
    dpcpp = parser.parse_args().dpcpp.resolve()
    environment = os.environ | {
        "XPU_LLM_SYCL_ROOT": str(dpcpp),
        "OMP_WAIT_POLICY": "PASSIVE",
        # The usual register allocator takes minutes over an instrumented kernel.
        "CL_CONFIG_LLVM_OPTIONS": "-optimize-regalloc=false",
        # DPC++'s runtime needs a newer C++ library than the one that PyTorch would load.
        "LD_PRELOAD": str(dpcpp / "lib/libstdc++.so.6"),
        "LD_LIBRARY_PATH": str(dpcpp / "lib"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "sanitized.so")
        build(dpcpp, library)

        def run(missing_bytes, **options):
            code = f"import sanitize_sycl as s; s.run_cases(s.Path('{library}'), {missing_bytes})"
            folder = Path(__file__).parent
            return subprocess.run(
                [sys.executable, "-c", code], cwd=folder, env=environment, **options
            )

        control = run(1, capture_output=True, text=True)
        if "out-of-bounds-access" not in control.stderr + control.stdout:
            sys.exit(f"The sanitizer missed a buffer that was too short.\n{control.stderr[-2000:]}")
        sys.exit(run(0).returncode)


if __name__ == "__main__":
    main()
