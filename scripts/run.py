"""Run Python in this checkout's own environment, which is made and kept up to date on the way.

    python3 scripts/run.py examples/generate.py
    python3 scripts/run.py -m pytest
    python3 scripts/run.py benchmarks/compare.py
    python3 scripts/run.py -m xpu_llm serve MODEL
    python3 scripts/run.py -m jupyterlab

The environment is .venv. It gets PyTorch's XPU build if there is an Intel GPU. The packages that
a command needs are added by its name, and XPU_LLM_EXTRAS="test notebooks" adds others.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"
# The extra to install when an argument holds one of these words.
EXTRAS = {
    "pytest": "test",
    "check_packages": "test",
    "benchmarks": "benchmark",
    "ruff": "lint",
    "mypy": "lint",
    "xpu_llm serve": "serve",
    "qlora": "lora",
    "jupyter": "notebooks",
    "check_notebooks": "notebooks",
}
INTEL = "8086"


def has_intel_gpu(drm=Path("/sys/class/drm")):
    if sys.platform == "win32":
        query = ["powershell", "-Command", "(Get-CimInstance Win32_VideoController).PNPDeviceID"]
        return f"VEN_{INTEL}" in subprocess.run(query, capture_output=True, text=True).stdout
    return any(INTEL in path.read_text() for path in drm.glob("renderD*/device/vendor"))


def build_inputs_hash():
    """With the checkout's path, which an editable install points to."""
    sources = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *sorted(ROOT.glob("csrc/**/*.*"))]
    return hashlib.sha256(bytes(ROOT) + b"".join(path.read_bytes() for path in sources)).hexdigest()


class Environment:
    """A virtual environment that holds this checkout, as an editable install."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")

    def succeeds(self, *arguments, **options):
        return subprocess.run([self.python, *arguments], cwd=ROOT, **options).returncode == 0

    def pip_install(self, *arguments, **options):
        pip = ("-m", "pip", "install", "--disable-pip-version-check", "--quiet")
        return self.succeeds(*pip, *arguments, **options)

    def install_torch(self, torch, build):
        print(f"Installing PyTorch's {build.upper()} build in {self.folder} ...", flush=True)
        index = f"https://download.pytorch.org/whl/{build}"
        from_index = ("--upgrade", "--retries=1", "--index-url", index)
        if self.pip_install(*from_index, torch, capture_output=True):
            return
        if build == "xpu":
            again = f"{self.python} -m pip install {torch} -i {index}"
            sys.exit(f"Could not install it. To see why: {again}")
        print(f"It is not to be had from {index}, so taking pip's default build.", flush=True)
        if not self.pip_install(torch):
            sys.exit("Could not install PyTorch: see pip's message above.")

    def prepare(self, extras, torch=TORCH, build=None, pins=()):
        stamp, wanted = self.folder / "xpu-llm-installed", {build_inputs_hash(), *extras, *pins}
        installed = set(stamp.read_text().split()) if stamp.exists() else set()
        if wanted <= installed:
            return
        if not installed:
            venv.create(self.folder, with_pip=True)
        if not self.succeeds("-c", "import torch", capture_output=True):
            self.install_torch(torch, build or ("xpu" if has_intel_gpu() else "cpu"))
        print("Installing xpu_llm, and compiling its kernels ...", flush=True)
        project = f".[{','.join(extras)}]" if extras else "."
        # Kept, so that only the kernels that have changed are compiled again.
        build_folder = f"--config-settings=build-dir={self.folder / 'build'}"
        if not self.pip_install("--editable", project, build_folder, *pins):
            sys.exit("Could not install xpu_llm. It needs a C++ compiler: see pip's message above.")
        kept = installed & set(EXTRAS.values()) if build_inputs_hash() in installed else set()
        stamp.write_text(" ".join(wanted | kept))


def main(arguments):
    if not arguments:
        sys.exit(__doc__)
    environment, words = Environment(ROOT / ".venv"), " ".join(arguments[:3])
    extras = {extra for word, extra in EXTRAS.items() if word in words}
    environment.prepare(sorted(extras.union(os.environ.get("XPU_LLM_EXTRAS", "").split())))
    sys.exit(subprocess.run([environment.python, *arguments]).returncode)


if __name__ == "__main__":
    main(sys.argv[1:])
