"""Compile the shipped SPIR-V to Xe code, fail on a register spill, and count the hot loops.

    python scripts/xe_report.py --dpcpp DIR

It needs `ocloc`, from Debian's intel-opencl-icd, and DPC++ as scripts/build_spirv.py describes.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from build_spirv import SPIRV, SPIRV_EXTENSIONS

DEVICES = ("acm-g10", "tgllp", "pvc")
MUST_NOT_SPILL = ("acm-g10", "pvc")
HOT_KERNELS = (
    *("gemv_sym_int4_1", "gemv_sym_int4_8", "gemv_sym_int8_1"),
    *("gemv_q4_k_1", "gemv_q6_k_1", "gemv_nf4_1"),
    *("attention_fp16_1", "attention_fp16_4", "attention_e4m3_4", "attention_int8_4"),
)
# The Arc A770 (acm-g10): 512 vector engines at 2.1 GHz, each eight 32-bit lanes wide.
A770_CYCLES_PER_SECOND = 512 * 2.1e9
A770_LANES = 8
A770_BYTES_PER_SECOND = 560e9
LEAST_INT4_HEADROOM = 2

# A loop with fewer multiplications than this only prepares data.
_LEAST_PRODUCTS = 7
_INSTRUCTION = re.compile(r"\s*(?:\([^)]*\)\s*)?([a-z][\w.]*)\s*(?:\((\d+)\|M\d+\))?")
_LOAD = re.compile(r"load\.ugm\.d(\d+)\w*?(?:x(\d+))?(t?)\.")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    lanes: int

    @property
    def cycles(self):
        """As if nothing issued together, which integer and float instructions can."""
        is_message = self.opcode.startswith(("load", "store", "send"))
        return 1 if is_message else -(-self.lanes // A770_LANES)

    @property
    def loaded_bytes(self):
        """From global memory."""
        load = _LOAD.match(self.opcode)
        return int(load[1]) // 8 * int(load[2] or 1) * self.lanes if load else 0


def innermost_loops(assembly):
    instructions, labels, spans = [], {}, []
    for line in assembly.splitlines():
        code = line.partition("//")[0].strip()
        if code.endswith(":"):
            labels[code[:-1]] = len(instructions)
        elif parsed := _INSTRUCTION.match(code):
            instructions.append(Instruction(parsed[1], int(parsed[2] or 1)))
            if parsed[1] in ("jmpi", "goto", "goto.b", "while"):
                behind = [labels[word] for word in code.split() if word in labels]
                spans += [(start, len(instructions)) for start in behind[:1]]
    for span in spans:
        if not any(span != other and span[0] <= other[0] < other[1] <= span[1] for other in spans):
            yield instructions[slice(*span)]


def hot_loops(kernel, assembly):
    """The loops that stream weights, or keys and then values."""
    opcode = "dp4a" if kernel.startswith("gemv") else "mad"
    loops = [
        loop
        for loop in innermost_loops(assembly)
        if sum(each.opcode == opcode for each in loop) >= _LEAST_PRODUCTS
        and any(each.loaded_bytes for each in loop)
    ]
    return dict(zip(["weights"] if opcode == "dp4a" else ["keys", "values"], loops, strict=True))


def spilled_bytes(assembly):
    found = re.search(r"//\.spill size (\d+)", assembly)
    return int(found[1]) if found else 0


def compile_kernel(path, dpcpp):
    """The kernel's assembly for each device."""
    with tempfile.TemporaryDirectory() as scratch:

        def call(*command, **environment):
            done = subprocess.run(
                command, cwd=scratch, env=os.environ | environment, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(f"{path.name}: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")

        # Debian's ocloc crashes on a module that has not been through this round trip.
        translator = dpcpp / "bin/compiler/llvm-spirv"
        call(translator, "-r", path, "-o", "kernel.bc")
        call(translator, f"--spirv-ext={SPIRV_EXTENSIONS}", "kernel.bc", "-o", "kernel.spv")
        assemblies = {}
        for device in DEVICES:
            command = "ocloc", "compile", "-spirv_input", "-file", "kernel.spv", "-device", device
            call(*command, IGC_ShaderDumpEnable="1", IGC_DumpToCustomDir=device)
            # After a spill the compiler tries again, and a later file is the one that it kept.
            assemblies[device] = max(Path(scratch, device).glob("*.asm")).read_text()
        return assemblies


def print_loops(assemblies):
    """Returns how many times over an A770's arithmetic could keep up with each loop's memory."""
    print("| Kernel | Loop over | Instructions | Loads, in bytes | For each byte | A770 estimate |")
    print("|---|---|--:|---|--:|--:|")
    headroom = {}
    for kernel in HOT_KERNELS:
        for what, loop in hot_loops(kernel, assemblies[kernel]["acm-g10"]).items():
            loads = Counter(each.loaded_bytes for each in loop if each.loaded_bytes)
            size, cycles = (
                sum(each.loaded_bytes for each in loop),
                sum(each.cycles for each in loop),
            )
            headroom[kernel] = A770_CYCLES_PER_SECOND / cycles * size / A770_BYTES_PER_SECOND
            widths = " + ".join(
                f"{count} x {width}" for width, count in sorted(loads.items())[::-1]
            )
            cells = len(loop), widths, f"{len(loop) / size:.2f}", f"{headroom[kernel]:.1f}x"
            print(f"| `{kernel}` | {what} | {' | '.join(map(str, cells))} |")
    return headroom


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dpcpp", type=Path, required=True, help="where DPC++ is installed")
    parser.add_argument("--keep", type=Path, help="a folder to write the assembly to")
    options = parser.parse_args()

    paths = sorted(SPIRV.glob("*.spv"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = pool.map(lambda path: compile_kernel(path, options.dpcpp.resolve()), paths)
        assemblies = dict(zip((path.stem for path in paths), compiled, strict=True))
    faults = []
    for kernel, by_device in assemblies.items():
        for device, assembly in by_device.items():
            if options.keep:
                options.keep.mkdir(parents=True, exist_ok=True)
                (options.keep / f"{kernel}.{device}.asm").write_text(assembly)
            if spilled := spilled_bytes(assembly):
                print(f"{kernel} spills {spilled} bytes on {device}")
                faults += [f"{kernel} spills on {device}"] * (device in MUST_NOT_SPILL)
    print(f"{len(paths)} kernels compile for {', '.join(DEVICES)}.\n")
    if print_loops(assemblies)["gemv_sym_int4_1"] < LEAST_INT4_HEADROOM:
        faults.append("the int4 GEMV has too little arithmetic to spare")
    if faults:
        sys.exit(f"Failed: {'; '.join(faults)}.")


if __name__ == "__main__":
    main()
