"""Runs the op cases and the self-tests on every XMX kernel, with the matrix instruction emulated.

python tests/check_xmx.py --dpcpp DIR [--kernels "xmx8_*"]

A kernel takes seconds to compile, so by default each runs in only one of its two forms.
"""

import argparse
import itertools
import os
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
sys.path.append(str(Path(__file__).resolve().parents[1] / "scripts"))

import pytest
import torch

import build_spirv
from support import emulated_xmx, outside_queue
from support.op_cases import ALL_FORMATS
from xpu_llm.backends.sycl import self_test

IN_FORM_8 = ("*asym*", "*zp_int4", "*fp4", "*q5_k", "*e5m2", "*f*_128", "*e?m?_256", "*int8_128")


def is_chosen(name, pattern):
    if name.endswith(("_stage", "_sort")):
        return True
    if pattern:
        return fnmatchcase(name, pattern)
    return name.startswith("xmx8_") == any(fnmatchcase(name, each) for each in IN_FORM_8)


def failed_cases(modules):
    kernels, device_sizes = (
        emulated_xmx.XmxOnly(outside_queue.queue),
        itertools.cycle([4, 4096, 64]),
    )
    tested = outside_queue.backend().self_test.kernels
    for name in modules:
        kernels.adopt(name.removesuffix(".spv"), tested)
    cases = emulated_xmx.cases_for(modules)
    for name, (case, names) in cases.items():
        torch.manual_seed(0)
        kernels.sub_groups = next(device_sizes)
        try:
            case(emulated_xmx.machine_for(kernels.plan, names))
        except AssertionError as error:
            yield f"{name}: {error}"
    print(f"{len(cases)} cases, on {len(modules)} kernels", flush=True)


def failed_self_tests(modules, patch):
    for name in sorted(modules):
        judge = outside_queue.backend().self_test
        if fault := judge.fault(name.removesuffix(".spv"), ALL_FORMATS):
            yield fault
    # The ordinary tests do this to a GEMM.
    for name in modules.keys() & {"xmx8_attention_bf16_128.spv", "xmx16_attention_int8_256.spv"}:
        emulated_xmx.emulate(patch, modules | {name: emulated_xmx.with_wrong_layout(modules[name])})
        judge = outside_queue.backend.__wrapped__().self_test
        if "wrong results" not in (judge.fault(name.removesuffix(".spv"), ALL_FORMATS) or ""):
            yield f"{name} passes its self-test with a wrong operand layout"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dpcpp", type=Path, required=True, help="where DPC++ is installed")
    parser.add_argument("--kernels", metavar="PATTERN", help="all that match, such as '*'")
    options = parser.parse_args()
    built = build_spirv.compile_kernels(
        options.dpcpp.resolve(), build_spirv.EMULATE, build_spirv.XMX_ENTRY
    )
    modules = {
        name: module
        for name, module in built.items()
        if is_chosen(name.removesuffix(".spv"), options.kernels)
    }
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as verdicts, pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_test, "cache_folder", lambda: Path(verdicts))
        emulated_xmx.emulate(patch, built)
        faults = 0
        for fault in itertools.chain(failed_cases(modules), failed_self_tests(modules, patch)):
            print("FAILED:", fault, flush=True)
            faults += 1
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
