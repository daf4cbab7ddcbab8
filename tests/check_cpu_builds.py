"""Runs the op cases on builds of the CPU kernels that cannot be loaded into Python.

    python tests/check_cpu_builds.py sanitized   # ASan and UBSan, and AVX-VNNI through SIMDe
    python tests/check_cpu_builds.py arm         # under qemu-user

They need Debian's cmake and libsimde-dev, and g++-aarch64-linux-gnu and qemu-user.
"""

import argparse
import ctypes
import os
import struct
import subprocess
from pathlib import Path

from support.foreign_memory import ForeignMemory
from support.op_cases import CPU
from xpu_llm.backends import structs
from xpu_llm.backends.native import NativePlan

TESTS = Path(__file__).resolve().parent
OPTIONS = {
    "sanitized": ["-DCMAKE_CXX_FLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"],
    "arm": [
        *("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DXPU_LLM_WERROR=ON"),
        *("-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "-DCMAKE_BUILD_TYPE=Release"),
    ],
}
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
ALLOCATE, WRITE, READ, RELEASE, RUN = range(5)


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

    def _launch(self, ops_address, count, step):
        server = self.server
        if step.layers:
            step.layers = server.copy_in(step.layers, ctypes.sizeof(step.encoded_kv.layers))
        ops = server.copy_in(ops_address, count * structs.OP_SIZE)
        remote_step = server.copy_in(ctypes.addressof(step), ctypes.sizeof(step))
        server.ask(RUN, ops, count, remote_step, self.isa)
        for address in filter(None, (ops, remote_step, step.layers)):
            server.ask(RELEASE, address)


def run_cases(server, isa):
    return server.run_cases(lambda ops: RemotePlan(ops, server, isa))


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
    else:
        check_that_the_sanitizer_notices(program)
        server = Server(program)
    for isa in server.isas:
        print(f"{build}, {isa}: {run_cases(server, isa)} cases pass", flush=True)
    server.process.stdin.close()
    raise SystemExit(server.process.wait())


if __name__ == "__main__":
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    main()
