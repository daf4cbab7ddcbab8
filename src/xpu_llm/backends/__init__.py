"""The ops, and the three backends that run them."""

from functools import cache

import torch

from ..errors import BackendUnavailableError, choose, warn_slow_path
from .base import Backend, Plan
from .cpu import CpuBackend
from .sycl import SyclBackend
from .torch_backend import TorchBackend

__all__ = ["BACKEND_NAMES", "Backend", "Plan", "get_backend"]

_BACKENDS: dict[str, type[Backend]] = {
    "cpu": CpuBackend,
    "sycl": SyclBackend,
    "torch": TorchBackend,
}
_NATIVE_TO = {"cpu": "cpu", "xpu": "sycl"}
BACKEND_NAMES = ("auto", *_BACKENDS)


@cache
def get_backend(name: str, device: torch.device) -> Backend:
    """A named backend runs or raises. "auto" warns, once, if it has to settle for `torch`."""
    name = choose("backend", name, BACKEND_NAMES)
    if name != "auto":
        return _BACKENDS[name](device)
    try:
        if device.type in _NATIVE_TO:
            backend = _BACKENDS[_NATIVE_TO[device.type]](device)
            backend.may_fall_back = True
            return backend
        reason = f'There are no kernels for {device.type}; backend="torch" silences this.'
    except BackendUnavailableError as error:
        reason = str(error)
    warn_slow_path(f"using the slow torch backend on {device}. {reason}")
    return get_backend("torch", device)
