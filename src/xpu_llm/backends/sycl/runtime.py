"""Finds the SYCL runtime, and builds the launcher against it."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from ...errors import BackendUnavailableError

_HERE = Path(__file__).parent
# A wheel has the sources beside this file, and a checkout at its root.
SOURCES = _HERE / "csrc" if (_HERE / "csrc").is_dir() else _HERE.parents[3] / "csrc"
_ENTRY = "sycl/launcher/exports.cpp"
_MAPS = Path("/proc/self/maps")


@dataclass(frozen=True)
class Runtime:
    root: Path
    library: Path
    """What the launcher links: libsycl.so.N, or sycl.lib on Windows."""

    def cpu_driver(self) -> Path | None:
        found = [*self.root.glob("lib/libintelocl.so"), *self.root.glob("bin/intelocl64.dll")]
        return found[0] if found else None


def cache_folder() -> Path:
    if folder := os.environ.get("XPU_LLM_CACHE"):
        return Path(folder).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "xpu_llm"


def _wheel_root() -> Path | None:
    try:
        files = metadata.files("intel-sycl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    headers = (file for file in files if file.parts[-3:] == ("include", "sycl", "sycl.hpp"))
    return next((Path(file.locate()).resolve().parents[2] for file in headers), None)


def _loaded_libraries() -> set[str]:
    maps = _MAPS.read_text(errors="replace") if _MAPS.exists() else ""
    return set(re.findall(r"/(libsycl\.so\.\d+)", maps))


def find_runtime() -> Runtime:
    chosen = os.environ.get("XPU_LLM_SYCL_ROOT") or _wheel_root() or os.environ.get("CMPLR_ROOT")
    if not chosen:
        raise BackendUnavailableError(
            "The sycl backend needs Intel's SYCL runtime. For an Intel GPU, install PyTorch's XPU "
            "build, which brings it: `pip install torch --index-url "
            "https://download.pytorch.org/whl/xpu`. To run the kernels on an x86-64 CPU: "
            "`pip install intel-sycl-rt intel-opencl-rt`."
        )
    root = Path(chosen)
    libraries = [*root.glob("lib/libsycl.so.[0-9]"), *root.glob("lib/libsycl.so.[0-9][0-9]")]
    libraries += root.glob("lib/sycl.lib")
    if not libraries or not (root / "include/sycl/sycl.hpp").exists():
        raise BackendUnavailableError(
            f"{root} lacks the SYCL library or its headers. Reinstall intel-sycl-rt, in the "
            "version that PyTorch asks for."
        )
    loaded = _loaded_libraries()
    usable = [library for library in libraries if not loaded or library.name in loaded]
    if not usable:
        raise BackendUnavailableError(
            f"This process has loaded {min(loaded)}, but {root} has {libraries[0].name}, and a "
            "queue cannot pass between them. Use a shell without oneAPI's setvars, or point "
            "XPU_LLM_SYCL_ROOT at the runtime that PyTorch uses."
        )
    return Runtime(root, usable[0])


def build_command(runtime: Runtime, source: Path, output: Path, msvc: bool) -> list[str]:
    include, lib = runtime.root / "include", runtime.library.parent
    if msvc:
        return [
            *("cl", "/nologo", "/LD", "/MD", "/O1", "/EHsc", "/std:c++17", "/Zc:__cplusplus"),
            *(f"/I{SOURCES}", f"/I{include}", f"/I{include / 'sycl'}", str(source)),
            *(f"/Fe{output}", "/link", str(runtime.library)),
        ]
    found = next(filter(shutil.which, ("g++", "c++", "clang++")), "g++")
    return [
        *shlex.split(os.environ.get("CXX") or found),
        *("-std=c++17", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-w"),
        *(f"-I{SOURCES}", "-isystem", str(include), "-isystem", str(include / "sycl")),
        *(str(source), "-o", str(output), f"-L{lib}", f"-l:{runtime.library.name}"),
        *("-Xlinker", f"-rpath={lib}"),
    ]


def compile_library(runtime: Runtime, source: Path, output: Path) -> None:
    msvc = sys.platform == "win32"
    command = build_command(runtime, source, output, msvc)
    if shutil.which(command[0]) is None:
        remedy = (
            "Install Visual Studio's C++ build tools, and use their x64 Native Tools prompt"
            if msvc
            else "Install one, for example with `sudo apt install g++`"
        )
        raise BackendUnavailableError(
            f"The sycl backend needs a C++ compiler once, and {command[0]} was not found. {remedy}."
        )
    done = subprocess.run(command, capture_output=True, cwd=output.parent, check=False)
    if done.returncode:
        log = (done.stdout + done.stderr).decode(errors="replace")[-1500:]
        raise BackendUnavailableError(
            f"The SYCL launcher did not compile. It needs C++17: set CXX to g++ 11 or newer.\n"
            f"{shlex.join(command)}\n{log}"
        )


def launcher_key(runtime: Runtime) -> str:
    """Changes with the launcher's sources, and with the runtime."""
    stat = runtime.library.stat()
    digest = hashlib.sha256(f"{runtime.library} {stat.st_size} {stat.st_mtime_ns}".encode())
    for pattern in ("*.h", "sycl/*.h", "sycl/launcher/*"):
        for path in sorted(SOURCES.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def launcher_library(runtime: Runtime) -> Path:
    """Build the launcher, or find an earlier build. Safe when several processes start at once."""
    suffix = ".dll" if sys.platform == "win32" else ".so"
    library = cache_folder() / f"launcher-{launcher_key(runtime)}{suffix}"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The lock saves repeated work. The rename is what keeps a half-written file from use.
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                    compile_library(runtime, SOURCES / _ENTRY, Path(scratch, library.name))
                    Path(scratch, library.name).replace(library)
    except OSError as error:
        raise BackendUnavailableError(
            f"Cannot write the SYCL launcher ({error}). Set XPU_LLM_CACHE to a writable folder."
        ) from error
    return library
