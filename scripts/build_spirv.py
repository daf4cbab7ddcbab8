"""Compile the SYCL kernels to the SPIR-V files that the package ships.

    python scripts/build_spirv.py --dpcpp DIR [--check]

DIR holds DPC++, which one command installs on x86-64 Linux:

    micromamba create -y -p DIR -c conda-forge dpcpp_linux-64=2025.3.2
"""

import argparse
import hashlib
import lzma
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SPIRV = ROOT / "src/xpu_llm/backends/sycl/spirv"
SOURCES_HASH = SPIRV / "sources.sha256"
ENTRY = "csrc/sycl/kernels/all.cpp"
XMX_ENTRY = "csrc/sycl/kernels/xmx.cpp"
# For the tests: a few XMX kernels, built to run on any device.
EMULATE = "-DXPU_LLM_EMULATE_DPAS"
EMULATED_ENTRY = "tests/support/native/few_xmx.cpp"
EMULATED = ROOT / "tests/data/emulated_xmx"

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
_DRIVER_FUNCTION_WARNING = re.compile(r"warning: Undefined function \w+_matrix_mad_.*\n")


def sources_hash() -> str:
    shared = [*sorted((ROOT / "csrc").glob("*.h")), *sorted((ROOT / "csrc/sycl").glob("*.h"))]
    digest = hashlib.sha256(" ".join(COMMON_FLAGS + _SPIRV_FLAGS).encode())
    for path in [*shared, *sorted((ROOT / ENTRY).parent.iterdir()), ROOT / EMULATED_ENTRY]:
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def compile_kernels(dpcpp: Path, *inputs: str) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        dump = [f"-save-offload-code={scratch}", "-o", f"{scratch}/unused.so"]
        command = [dpcpp / "bin/icpx", *COMMON_FLAGS, *_SPIRV_FLAGS, *inputs, *dump]
        done = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
        sys.stderr.write(_DRIVER_FUNCTION_WARNING.sub("", done.stderr))
        done.check_returncode()
        modules = [path.read_bytes() for path in Path(scratch).glob("*.spv")]
    # The entry point is the first mangled name in a module.
    names = (re.search(rb"_ZTS\d+(\w+)", module) for module in modules)
    return {f"{name[1].decode()}.spv": module for name, module in zip(names, modules, strict=True)}


def read_modules(folder: Path) -> dict[str, bytes]:
    unpack = lzma.decompress if folder == EMULATED else bytes
    return {path.name.removesuffix(".xz"): unpack(path.read_bytes()) for path in folder.glob("*")}


def update(folder: Path, built: dict[str, bytes], check: bool) -> None:
    pack, suffix = (lzma.compress, ".xz") if folder == EMULATED else (bytes, "")
    kept = read_modules(folder)
    stale = sorted(name for name in built | kept if built.get(name) != kept.get(name))
    if check and stale:
        sys.exit(f"Stale: {', '.join(stale)}. Run scripts/build_spirv.py, and commit the result.")
    folder.mkdir(exist_ok=True)
    for name in stale:
        if name in built:
            (folder / f"{name}{suffix}").write_bytes(pack(built[name]))
        else:
            (folder / f"{name}{suffix}").unlink()
    print(f"{folder.relative_to(ROOT)}: {len(built)} files, {len(stale)} changed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dpcpp", type=Path, required=True, help="where DPC++ is installed")
    parser.add_argument("--check", action="store_true", help="fail if the shipped files differ")
    options = parser.parse_args()

    dpcpp = options.dpcpp.resolve()
    update(EMULATED, compile_kernels(dpcpp, EMULATE, EMULATED_ENTRY), options.check)
    built = compile_kernels(dpcpp, ENTRY) | compile_kernels(dpcpp, XMX_ENTRY)
    update(SPIRV, built | {SOURCES_HASH.name: f"{sources_hash()}\n".encode()}, options.check)


if __name__ == "__main__":
    main()
