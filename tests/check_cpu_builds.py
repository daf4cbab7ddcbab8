"""Runs the op cases on builds of the CPU kernels that cannot be loaded into Python.

    python tests/check_cpu_builds.py sanitized   # ASan and UBSan; emulates VNNI, AVX-512 and AMX
    python tests/check_cpu_builds.py arm         # under qemu-user
    python tests/check_cpu_builds.py windows     # under Wine, on two OpenMP runtimes

They need Debian's cmake, and in that order: libsimde-dev; g++-aarch64-linux-gnu and qemu-user;
g++-mingw-w64-x86-64-posix, wine and wine64.
"""

import argparse
import ctypes
import os
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import torch

from support import cpu_cases
from support.foreign_memory import ForeignMemory
from support.op_cases import CASES, CPU
from xpu_llm.backends import structs
from xpu_llm.backends.cpu import supported_isas
from xpu_llm.backends.native import NativePlan

TESTS = Path(__file__).resolve().parent
MINGW = "x86_64-w64-mingw32-g++-posix"
OPTIONS = {
    "sanitized": ["-DCMAKE_CXX_FLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"],
    "arm": [
        *("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DXPU_LLM_WERROR=ON"),
        *("-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "-DCMAKE_BUILD_TYPE=Release"),
    ],
    "windows": [
        *("-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", "-DXPU_LLM_WERROR=ON"),
        *(f"-DCMAKE_CXX_COMPILER={MINGW}", "-DCMAKE_BUILD_TYPE=Release"),
    ],
}
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
ALLOCATE, WRITE, READ, RELEASE, RUN, RUN_IN_BF16, COUNT = range(7)
# Whether each should use AMX int8, AMX bf16 and AVX-512 BF16.
EMULATED = {"emulated_avx512_bf16": [False, False, True], "emulated_amx": [True, True, True]}


class Server(ForeignMemory):
    def __init__(self, *command, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, **pipes, **options)
        self.isas = self.process.stdout.readline().decode().split()

    def ask(self, request, address=0, size=0, step=0, isa=0, data=b""):
        self.process.stdin.write(struct.pack("5Q", request, address, size, step, isa) + data)
        self.process.stdin.flush()
        data = self.process.stdout.read(size * (request == READ))
        return data, *struct.unpack("Q", self.process.stdout.read(8))

    def copy_in(self, source, size):
        return self.ask(
            WRITE, self.ask(ALLOCATE, size=size)[1], size, data=ctypes.string_at(source, size)
        )[1]

    def move_out(self, address, target, size):
        ctypes.memmove(target, self.ask(READ, address, size)[0], size)
        self.ask(RELEASE, address)


class RemotePlan(NativePlan):
    def __init__(self, ops, server, isa):
        super().__init__(ops, CPU)
        self.server, self.isa = server, server.isas.index(isa)

    def _encode(self, step, *given):
        self.request = RUN_IN_BF16 if step.dtype == torch.bfloat16 else RUN
        return super()._encode(step, *given)

    def _launch(self, ops_address, count, step):
        server = self.server
        if step.layers:
            step.layers = server.copy_in(step.layers, ctypes.sizeof(step.encoded_kv.layers))
        ops = server.copy_in(ops_address, count * structs.OP_SIZE)
        remote_step = server.copy_in(ctypes.addressof(step), ctypes.sizeof(step))
        server.ask(self.request, ops, count, remote_step, self.isa)
        for address in filter(None, (ops, remote_step, step.layers)):
            server.ask(RELEASE, address)


def run_cases(server, isa):
    cases = CASES | cpu_cases.for_isa(isa.removeprefix("emulated_"))
    count = server.run_cases(lambda ops: RemotePlan(ops, server, isa), cases)
    used = [server.ask(COUNT, size=kind)[1] > 0 for kind in range(3)]
    assert used == EMULATED.get(isa, used), f"{isa} took other paths: {used}"
    return count


def check_that_the_sanitizer_notices(program):
    server = Server(program, stderr=subprocess.PIPE)
    server.missing_bytes = 1
    try:
        run_cases(server, server.isas[0])
    except AssertionError:
        server.process.stdin.close()
        if b"heap-buffer-overflow" in server.process.stderr.read():
            return
    raise SystemExit("The sanitizer missed a buffer that was too short.")


def intel_openmp(folder):
    """The runtime that PyTorch's Windows build loads."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*download, "--platform=win_amd64", "intel-openmp==2025.1.1"], check=True)
    with zipfile.ZipFile(next(folder.glob("intel_openmp-*.whl"))) as wheel:
        (name,) = (each for each in wheel.namelist() if each.endswith("/libiomp5md.dll"))
        (library := folder / "libiomp5md.dll").write_bytes(wheel.read(name))
    return library


def under_wine(folder, *arguments):
    def folder_of(library):
        found = subprocess.check_output([MINGW, f"-print-file-name={library}"], text=True)
        return str(Path(found.strip()).resolve().parent)

    libraries = ";".join(map(folder_of, ["libgomp-1.dll", "libwinpthread-1.dll"]))
    settings = {"WINEPREFIX": str(folder / "wine"), "WINEPATH": libraries, "WINEDEBUG": "-all"}
    # Intel's runtime would otherwise ask for NUMA nodes, with a call that Wine lacks.
    settings["KMP_AFFINITY"] = "disabled"
    server = Server("wine", folder / "op_server.exe", *arguments, env=os.environ | settings)
    # MinGW's GCC 12 cannot assemble its own AMX intrinsics.
    assert set(server.isas) >= set(supported_isas()) - set(cpu_cases.HAVE_BF16), server.isas
    return server


def check(server, title, isas):
    for isa in isas:
        print(f"{title}, {isa}: {run_cases(server, isa)} cases pass", flush=True)
    server.process.stdin.close()
    if status := server.process.wait():
        raise SystemExit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("build", choices=OPTIONS)
    build = parser.parse_args().build
    folder = TESTS.parent / "build" / build
    subprocess.run(
        ["cmake", "-S", TESTS / "support/native", "-B", folder, *OPTIONS[build]], check=True
    )
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)

    program = folder / "op_server"
    if build == "arm":
        assert Server(*QEMU, "cortex-a53", program).isas == ["portable"]
        server = Server(*QEMU, "cortex-a76", program)
        assert server.isas == ["neon_dot", "portable"]
    elif build == "windows":
        server = under_wine(folder, intel_openmp(folder).name)
        check(server, "windows, on Intel's OpenMP", server.isas[:1])
        server = under_wine(folder)
    else:
        check_that_the_sanitizer_notices(program)
        server = Server(program)
    check(server, build, server.isas)


if __name__ == "__main__":
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    main()
