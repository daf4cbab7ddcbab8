"""What is installed, and what stands between this machine and its Intel GPU."""

import ctypes.util
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import torch

_DRM = Path("/sys/class/drm")
_RENDER_NODES = Path("/dev/dri")
_IPEX = "intel-extension-for-pytorch"
_PACKAGES = ("xpu-llm", "torch", "transformers", "intel-sycl-rt", "intel-opencl-rt", _IPEX)
_XPU_TORCH = (
    "Install its XPU build: pip install --force-reinstall torch --index-url "
    "https://download.pytorch.org/whl/xpu"
)
_DRIVER = "Install Intel's GPU driver: " + (
    "https://www.intel.com/content/www/us/en/download/785597/intel-arc-graphics-windows.html"
    if sys.platform == "win32"
    else "https://dgpu-docs.intel.com/driver/client/overview.html"
)


def _version(package: str) -> str | None:
    # Never by importing it: a mismatched intel-extension-for-pytorch ends the process.
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    found = {package: _version(package) for package in _PACKAGES}
    return {"system": platform.platform(), "python": platform.python_version(), **found}


def ipex_problem() -> str | None:
    ipex = _version(_IPEX)
    if ipex is None or ipex.split(".")[:2] == torch.__version__.split(".")[:2]:
        return None
    return (
        f"{_IPEX} {ipex} does not match torch {torch.__version__}, so a script that imports it "
        f"will stop. xpu_llm does not need it: pip uninstall {_IPEX}"
    )


def _intel_render_nodes() -> list[Path]:
    vendors = _DRM.glob("renderD*/device/vendor")
    return [_RENDER_NODES / each.parents[1].name for each in vendors if "8086" in each.read_text()]


def gpu_problems() -> list[str]:
    """Why PyTorch does not see the GPU. Empty if it does, or if there seems to be none."""
    nodes = _intel_render_nodes()
    if torch.xpu.is_available() or not (nodes or torch.version.xpu):
        return []
    problems = []
    if not torch.version.xpu:
        problems.append(f"There is an Intel GPU, and this PyTorch cannot use it. {_XPU_TORCH}")
    if nodes and not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        problems.append(
            f"You may not open {nodes[0]}. Run `sudo usermod -aG render $USER`, and log in again. "
            "A container needs `--device /dev/dri`."
        )
    if sys.platform == "linux" and not ctypes.util.find_library("ze_intel_gpu"):
        problems.append(f"The Level Zero driver, libze_intel_gpu, is missing. {_DRIVER}")
    return problems or [f"PyTorch finds no Intel GPU that it supports. {_DRIVER}"]
