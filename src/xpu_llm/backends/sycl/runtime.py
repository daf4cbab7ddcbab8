"""Finds and loads the SYCL runtime, and finds or builds a launcher for it."""

import ctypes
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

import psutil
from filelock import FileLock

from ...errors import BackendUnavailableError
from .sources import ENTRY, SOURCES, sources_digest

_PREBUILT = Path(__file__).with_name("prebuilt")
_LIBRARY_NAME = re.compile(r"libsycl\.so\.(\d+)|sycl(\d+)\.dll", re.IGNORECASE)
_REINSTALL = "Reinstall intel-sycl-rt, in the version that PyTorch asks for."


def _major_of(library: Path) -> int | None:
    found = _LIBRARY_NAME.match(library.name)
    return int(found[1] or found[2]) if found else None


@dataclass(frozen=True)
class Runtime:
    root: Path
    library: Path
    """libsycl.so.N, or syclN.dll."""

    @property
    def major(self) -> int | None:
        return _major_of(self.library)

    @property
    def launcher_suffix(self) -> str:
        return ".dll" if self.library.suffix == ".dll" else ".so"

    def cpu_driver(self) -> Path | None:
        found = [*self.root.glob("lib/libintelocl.so"), *self.root.glob("bin/intelocl64.dll")]
        return found[0] if found else None


def cache_folder() -> Path:
    if folder := os.environ.get("XPU_LLM_CACHE"):
        return Path(folder).expanduser().absolute()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "xpu_llm"


def _wheel_root() -> Path | None:
    try:
        files = metadata.files("intel-sycl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    headers = (file for file in files if file.parts[-3:] == ("include", "sycl", "sycl.hpp"))
    return next((Path(file.locate()).resolve().parents[2] for file in headers), None)


def _loaded_libraries() -> list[Path]:
    mapped = (Path(each.path) for each in psutil.Process().memory_maps())
    return [path for path in mapped if _major_of(path)]


def find_runtime() -> Runtime:
    chosen = os.environ.get("XPU_LLM_SYCL_ROOT") or _wheel_root() or os.environ.get("CMPLR_ROOT")
    if not chosen:
        raise BackendUnavailableError(
            "The sycl backend needs Intel's SYCL runtime. For an Intel GPU, install PyTorch's XPU "
            "build, which brings it: `pip install torch --index-url "
            "https://download.pytorch.org/whl/xpu`. To run the kernels on an x86-64 CPU: "
            "`pip install intel-sycl-rt intel-opencl-rt`."
        )
    root = Path(chosen).absolute()
    candidates = sorted([*root.glob("lib/libsycl.so.*"), *root.glob("bin/sycl*.dll")])
    libraries = [path for path in candidates if _LIBRARY_NAME.fullmatch(path.name)]
    if not libraries:
        raise BackendUnavailableError(f"{root} lacks the SYCL library. {_REINSTALL}")
    loaded = _loaded_libraries()
    usable = [each for each in libraries if not loaded or _major_of(each) in map(_major_of, loaded)]
    if not usable:
        raise BackendUnavailableError(
            f"This process has loaded {loaded[0].name}, but {root} has {libraries[0].name}, and a "
            "queue cannot pass between them. Use a shell without oneAPI's setvars, or point "
            "XPU_LLM_SYCL_ROOT at the runtime that PyTorch uses."
        )
    return Runtime(root, usable[0])


def load_runtime(runtime: Runtime) -> None:
    """A prebuilt launcher holds no path to libsycl, and binds to the one that is loaded."""
    if sys.platform == "win32":
        os.add_dll_directory(str(runtime.library.parent))
    # PyTorch may have it from another folder, and a process must not have two.
    if runtime.major in map(_major_of, _loaded_libraries()):
        return
    try:
        ctypes.CDLL(str(runtime.library))
    except OSError as error:
        raise BackendUnavailableError(
            f"{runtime.library} does not load ({error}). {_REINSTALL}"
        ) from error


def build_command(runtime: Runtime, source: Path, output: Path, msvc: bool) -> list[str]:
    include, lib = runtime.root / "include", runtime.root / "lib"
    if msvc:
        # The 2025.1 wheel has some of its headers outside Library.
        folders = SOURCES, include, include / "sycl", runtime.root.parent / "include"
        return [
            *("cl", "/nologo", "/LD", "/MD", "/O1", "/EHsc", "/std:c++17", "/bigobj"),
            *("/permissive-", "/Zc:__cplusplus", "/Zc:lambda", "/Zc:preprocessor"),
            # Otherwise a mutex crashes where the process has an msvcp140.dll from before 14.40.
            "/D_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR",
            *(f"/I{folder}" for folder in folders),
            *(str(source), f"/Fe{output}", "/link", str(lib / "sycl.lib")),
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
    if not (runtime.root / "include/sycl/sycl.hpp").exists():
        raise BackendUnavailableError(f"{runtime.root} lacks the SYCL headers. {_REINSTALL}")
    msvc = sys.platform == "win32"
    command = build_command(runtime, source, output, msvc)
    if shutil.which(command[0]) is None:
        remedy = (
            "Install Visual Studio's C++ build tools, and use their x64 Native Tools prompt"
            if msvc
            else "Install one, for example with `sudo apt install g++`"
        )
        raise BackendUnavailableError(
            f"This installation has no launcher for {runtime.library.name}, so it needs a C++ "
            f"compiler once, and {command[0]} was not found. {remedy}."
        )
    done = subprocess.run(command, capture_output=True, cwd=output.parent, check=False)
    if done.returncode:
        log = (done.stdout + done.stderr).decode(errors="replace")[-1500:]
        remedy = "use Visual Studio 2022 or newer" if msvc else "set CXX to g++ 11 or newer"
        raise BackendUnavailableError(
            f"The SYCL launcher did not compile. It needs C++17: {remedy}.\n"
            f"{shlex.join(command)}\n{log}"
        )


def launcher_key(runtime: Runtime) -> str:
    """Changes with the launcher's sources, and with the runtime."""
    stat = runtime.library.stat()
    identity = runtime.library, stat.st_size, stat.st_mtime_ns, sources_digest()
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]


def prebuilt_launcher(runtime: Runtime) -> Path | None:
    """The wheel's. Its name says which sources it was built from, so no other is ever found."""
    library = _PREBUILT / f"sycl{runtime.major}-{sources_digest()}{runtime.launcher_suffix}"
    return library if library.exists() else None


def launcher_library(runtime: Runtime) -> Path:
    """The wheel's launcher if it loads, as it may not on an older runtime. Else a compiled one."""
    if (prebuilt := prebuilt_launcher(runtime)) is None:
        return compiled_launcher(runtime)
    load_runtime(runtime)
    try:
        ctypes.CDLL(str(prebuilt))
    except OSError as refusal:
        try:
            return compiled_launcher(runtime)
        except BackendUnavailableError as error:
            raise BackendUnavailableError(
                f"The wheel's SYCL launcher does not load ({refusal}). {error}"
            ) from error
    return prebuilt


def compiled_launcher(runtime: Runtime) -> Path:
    """Build the launcher, or find an earlier build. Safe when several processes start at once."""
    library = cache_folder() / f"launcher-{launcher_key(runtime)}{runtime.launcher_suffix}"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The lock saves repeated work. The rename is what keeps a half-written file from use.
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                    compile_library(runtime, ENTRY, Path(scratch, library.name))
                    Path(scratch, library.name).replace(library)
    except OSError as error:
        raise BackendUnavailableError(
            f"Cannot write the SYCL launcher ({error}). Set XPU_LLM_CACHE to a writable folder."
        ) from error
    return library
