"""Generates text with an installed wheel, on the CPU kernels and on each SYCL major's runtime.

    python scripts/check_installed.py [--only-sycl] [--register-driver]

It installs those runtimes, so run it in an environment that was made for it.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import metadata
from pathlib import Path

PROGRAM = Path(sysconfig.get_path("scripts"), "xpu-llm")
PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
# Of each major, one that is later than its launcher was built against.
RUNTIMES = "2025.3.2", "2026.2.1"
_OVERRIDES = "CXX", "XPU_LLM_SYCL_ROOT", "CMPLR_ROOT"


def check_answer(program: Path, backend: str, **variables: str) -> None:
    command = program, "generate", *PROMPT, "--backend", backend
    environment = {name: each for name, each in os.environ.items() if name not in _OVERRIDES}
    done = subprocess.run(
        [*command, "--max-new-tokens", "10"],
        cwd=tempfile.gettempdir(),
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    print(output := done.stdout, flush=True)
    assert done.returncode == 0 and "Paris" in output and f", fused, backend {backend} (" in output
    assert "Warning" not in output and "(portable" not in output


@contextmanager
def registered(driver: Path) -> Iterator[None]:
    """For an administrator, Windows' OpenCL loader ignores the variable that names a driver."""
    import winreg

    with winreg.CreateKey(winreg.HKEY_LOCAL_MACHINE, r"SOFTWARE\Khronos\OpenCL\Vendors") as key:
        winreg.SetValueEx(key, str(driver), 0, winreg.REG_DWORD, 0)
        try:
            yield
        finally:
            winreg.DeleteValue(key, str(driver))


def check_sycl(version: str, registers: bool) -> None:
    print(f"With intel-sycl-rt {version}, and no compiler:", flush=True)
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
    subprocess.run([*pip, f"intel-sycl-rt=={version}", f"intel-opencl-rt=={version}"], check=True)
    # On Windows, the CPU device looks for TBB on PATH. Elsewhere there is no such folder.
    libraries = Path(sys.prefix, "Library", "bin")
    registration = registered(libraries / "intelocl64.dll") if registers else nullcontext()
    with registration, tempfile.TemporaryDirectory() as cache:
        check_answer(PROGRAM, "sycl", PATH=str(libraries), XPU_LLM_CACHE=cache)
        assert not list(Path(cache).glob("launcher-*")), "A launcher was compiled."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only-sycl", action="store_true", help="leave out the CPU kernels")
    parser.add_argument(
        "--register-driver",
        action="store_true",
        help="as a Windows administrator: list the CPU device in the registry while it is used",
    )
    options = parser.parse_args()
    if list(metadata.distributions(name="intel-sycl-rt")):
        sys.exit("This would replace the environment's intel-sycl-rt. Use a new environment.")
    if not options.only_sycl:
        check_answer(PROGRAM, "cpu")
    for version in RUNTIMES:
        check_sycl(version, options.register_driver)


if __name__ == "__main__":
    main()
