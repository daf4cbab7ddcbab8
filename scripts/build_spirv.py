"""Compile the SYCL kernels to the SPIR-V files that the package ships.

    python scripts/build_spirv.py --dpcpp DIR [--check]

DIR holds DPC++, which one command installs on x86-64 Linux:

    micromamba create -y -p DIR -c conda-forge dpcpp_linux-64=2025.3.2
"""

import argparse
import hashlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SPIRV = ROOT / "src/xpu_llm/backends/sycl/spirv"
SOURCES_HASH = SPIRV / "sources.sha256"
ENTRY = "csrc/sycl/kernels/all.cpp"

# The launcher passes every argument, so the compiler must drop none.
COMMON_FLAGS = [
    *("-fsycl", "-std=c++17", "-O2", "-fp-model=precise", "-Icsrc", "-fPIC", "-shared"),
    *("-fno-sycl-dead-args-optimization", "-fsycl-device-code-split=per_kernel"),
    *("-Wall", "-Wextra", "-Werror"),
]
# Any other extension would tie the files to newer drivers.
SPIRV_EXTENSIONS = "+SPV_INTEL_subgroups"
_SPIRV_FLAGS = [
    "-fno-sycl-instrument-device-code",
    *("-Xspirv-translator", f"--spirv-ext=-all,{SPIRV_EXTENSIONS}"),
]


def sources_hash() -> str:
    shared = [*sorted((ROOT / "csrc").glob("*.h")), ROOT / "csrc/sycl/arguments.h"]
    digest = hashlib.sha256(" ".join(COMMON_FLAGS + _SPIRV_FLAGS).encode())
    for path in [*shared, *sorted((ROOT / ENTRY).parent.iterdir())]:
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def compile_kernels(dpcpp: Path) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        dump = [f"-save-offload-code={scratch}", "-o", f"{scratch}/unused.so"]
        command = [dpcpp / "bin/icpx", *COMMON_FLAGS, *_SPIRV_FLAGS, ENTRY, *dump]
        subprocess.run(command, cwd=ROOT, check=True)
        modules = [path.read_bytes() for path in Path(scratch).glob("*.spv")]
    # The entry point is the first mangled name in a module.
    names = (re.search(rb"_ZTS\d+(\w+)", module) for module in modules)
    return {f"{name[1].decode()}.spv": module for name, module in zip(names, modules, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dpcpp", type=Path, required=True, help="where DPC++ is installed")
    parser.add_argument("--check", action="store_true", help="fail if the shipped files differ")
    options = parser.parse_args()

    built = compile_kernels(options.dpcpp.resolve())
    built[SOURCES_HASH.name] = f"{sources_hash()}\n".encode()
    shipped = {path.name: path.read_bytes() for path in SPIRV.glob("*")}
    stale = sorted(name for name in built | shipped if built.get(name) != shipped.get(name))
    if options.check and stale:
        sys.exit(f"Stale: {', '.join(stale)}. Run scripts/build_spirv.py, and commit the result.")
    SPIRV.mkdir(exist_ok=True)
    for name in stale:
        if name in built:
            (SPIRV / name).write_bytes(built[name])
        else:
            (SPIRV / name).unlink()
    print(f"{len(built) - 1} kernels, {len(stale)} files changed")


if __name__ == "__main__":
    main()
