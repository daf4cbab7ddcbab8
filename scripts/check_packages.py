"""Builds the sdist, and the wheel from it, and uses the wheel in a new environment. For Linux.

python3 scripts/run.py scripts/check_packages.py [--from-git]
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

from check_installed import check_answer
from run import ROOT, TORCH, Environment

BUILD_FILES = "pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", "csrc", "src"
# The SYCL launcher is built from these where the wheel has none for the user's runtime.
LAUNCHER_FILES = ":(glob)csrc/*.h", "csrc/sycl", ":!csrc/sycl/kernels"
SYCL_MAJORS = (8, 9) if platform.machine() == "x86_64" else ()
SYSTEM_LIBRARIES = r"lib(c|m|dl|pthread|gcc_s|stdc\+\+)\.so\.\d+|ld-linux.*"
# The files that may use more than the baseline, since dispatch.cpp asks the processor first.
DISPATCHED = r"isa/(avx2|avx_vnni|avx512_vnni|neon_dot)\.cpp"


def output_of(*command: str | Path, folder: Path = ROOT, **variables: str) -> str:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, text=True, **pipes)
    if done.returncode:
        sys.exit(f"{done.stdout}\nThis failed: {' '.join(map(str, command))}")
    return done.stdout


def files_in(*paths: str) -> set[str]:
    """Those of the working tree that git does not ignore."""
    names = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", *paths)
    return {name for name in names.splitlines() if (ROOT / name).exists()}


def check_flags(log: str) -> None:
    commands = [line for line in log.splitlines() if re.search(r" -c \S+\.cpp$", line)]
    assert any(line.endswith("dispatch.cpp") for line in commands), log
    for line in commands:
        assert "=native" not in line, line
        # nanobind's -mtls-dialect picks a calling convention, and no instructions.
        assert re.search(DISPATCHED, line) or not re.search(r" -m(?!tls-)\w", line), line


def check_sdist(path: Path) -> None:
    with tarfile.open(path) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert not (missing := files_in(*BUILD_FILES) - names), f"The sdist lacks {missing}"
    litter = [name for name in names if re.search(r"^(\.venv|\.cache|build/)|\.(so|pyc)$", name)]
    assert not litter, f"The sdist holds {litter}"


def libraries_of(binary: Path) -> set[str]:
    """What it needs besides the system's."""
    dynamic = output_of("readelf", "--dynamic", binary, LC_ALL="C")
    assert not re.search(r"\((RPATH|RUNPATH)\)", dynamic), dynamic
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)
    return {name for name in needed if not re.fullmatch(SYSTEM_LIBRARIES, name)}


def check_wheel(path: Path, scratch: Path) -> None:
    with zipfile.ZipFile(path) as wheel:
        names = {name for name in wheel.namelist() if not re.search(r"\.dist-info/|/$", name)}
        binaries = sorted(name for name in names if re.search(r"\.so(\.|$)", name))
        needs = [libraries_of(Path(wheel.extract(name, scratch))) for name in binaries]
    expected = {name.removeprefix("src/") for name in files_in("src")} | set(binaries)
    expected |= {f"xpu_llm/backends/sycl/{name}" for name in files_in(*LAUNCHER_FILES)}
    assert names == expected, f"The wheel lacks {expected - names}, and adds {names - expected}"
    assert "xpu_llm/py.typed" in names and any(name.endswith(".spv") for name in names)
    # The extension, which without OpenMP would run on one thread, and then the launchers.
    launchers = [{f"libsycl.so.{major}"} for major in SYCL_MAJORS]
    assert needs == [{"libgomp.so.1"}, *launchers], dict(zip(binaries, needs, strict=True))


def build_wheel(scratch: Path) -> Path:
    """By default, `build` makes the wheel from the sdist."""
    command = sys.executable, "-m", "build", "--outdir", scratch, "-Cbuild.verbose=true"
    check_flags(output_of(*command))
    (sdist,), (wheel,) = scratch.glob("*.tar.gz"), scratch.glob("*.whl")
    check_sdist(sdist)
    check_wheel(wheel, scratch)
    for path in (sdist, wheel):
        print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB", flush=True)
    return wheel


def install(source: str | Path, folder: Path) -> None:
    # Compiling every module of the dependencies takes longer than the few that get imported.
    os.environ["PIP_COMPILE"] = "false"
    venv.create(folder, with_pip=True)
    environment = Environment(folder)
    environment.install_torch(TORCH, "cpu")
    assert environment.pip_install(source), f"Could not install {source}"


def check_cpu_backend(folder: Path) -> None:
    """The dynamic linker reports each library that the command loads."""
    reporting = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(folder / "linker")}
    check_answer(folder / "bin/xpu-llm", "cpu", **reporting)
    log = "".join(path.read_text() for path in folder.glob("linker.*"))
    loaded = {Path(name).resolve() for name in re.findall(r"calling init: (.+)", log)}
    (extension,) = (path for path in loaded if path.name.startswith("_cpu."))
    assert extension.is_relative_to(folder), extension
    runtimes = [path for path in loaded if re.match(r"lib[gi]?omp", path.name)]
    assert [path.parent for path in runtimes] == [extension.parents[2] / "torch/lib"], runtimes
    print(f"The only OpenMP runtime is PyTorch's {runtimes[0].name}.\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--from-git", action="store_true", help="install the last commit by its git URL instead"
    )
    from_git = parser.parse_args().from_git
    os.environ["XPU_LLM_LAUNCHERS"] = "ON"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        folder = scratch / "environment"
        install(f"git+{ROOT.as_uri()}" if from_git else build_wheel(scratch), folder)
        check_cpu_backend(folder)
        if SYCL_MAJORS:
            print(output_of(folder / "bin/python", "scripts/check_installed.py", "--only-sycl"))


if __name__ == "__main__":
    main()
