"""Run Python in this checkout's own environment, which is made and kept up to date on the way.

    python3 scripts/run.py examples/generate.py
    python3 scripts/run.py -m pytest
    python3 scripts/run.py benchmarks/compare.py

The environment is .venv. It gets PyTorch's XPU build if there is an Intel GPU.
"""

import hashlib
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
TORCH = "torch==2.13.0"
# The extra to install when an argument holds one of these words.
EXTRAS = {"pytest": "test", "benchmarks": "benchmark", "ruff": "lint", "mypy": "lint"}
INTEL = "8086"


def has_intel_gpu(drm=Path("/sys/class/drm")):
    if sys.platform == "win32":
        query = ["powershell", "-Command", "(Get-CimInstance Win32_VideoController).PNPDeviceID"]
        return f"VEN_{INTEL}" in subprocess.run(query, capture_output=True, text=True).stdout
    return any(INTEL in path.read_text() for path in drm.glob("renderD*/device/vendor"))


def succeeds(*arguments, **options):
    return subprocess.run([PYTHON, *arguments], cwd=ROOT, **options).returncode == 0


def pip_install(*arguments, **options):
    return succeeds("-m", "pip", "install", "--disable-pip-version-check", *arguments, **options)


def install_torch():
    build = "xpu" if has_intel_gpu() else "cpu"
    print(f"Installing PyTorch's {build.upper()} build in {VENV} ...", flush=True)
    index = f"https://download.pytorch.org/whl/{build}"
    if pip_install("--quiet", "--retries=1", "--index-url", index, TORCH, capture_output=True):
        return
    if build == "xpu":
        sys.exit(f"Could not install it. To see why: {PYTHON} -m pip install {TORCH} -i {index}")
    print(f"It is not to be had from {index}, so taking pip's default build.", flush=True)
    if not pip_install("--quiet", TORCH):
        sys.exit("Could not install PyTorch: see pip's message above.")


def build_inputs_hash():
    sources = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *sorted(ROOT.glob("csrc/**/*.*"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def prepare(extras):
    stamp, wanted = VENV / "xpu-llm-installed", {build_inputs_hash(), *extras}
    installed = set(stamp.read_text().split()) if stamp.exists() else set()
    if wanted <= installed:
        return
    if not installed:
        venv.create(VENV, with_pip=True)
    if not succeeds("-c", "import torch", capture_output=True):
        install_torch()
    print("Installing xpu_llm, and compiling its kernels ...", flush=True)
    if not pip_install("--quiet", "--editable", f".[{','.join(extras)}]" if extras else "."):
        sys.exit("Could not install xpu_llm. It needs a C++ compiler: see pip's message above.")
    stamp.write_text(" ".join(wanted | installed if build_inputs_hash() in installed else wanted))


def main(arguments):
    if not arguments:
        sys.exit(__doc__)
    prepare(sorted({extra for word, extra in EXTRAS.items() if word in " ".join(arguments[:2])}))
    sys.exit(subprocess.run([PYTHON, *arguments]).returncode)


if __name__ == "__main__":
    main(sys.argv[1:])
