"""What lets some of a device's ops run on the host, while the device goes on with others."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .ops import Buffer, Op, buffers_of

HOST = torch.device("cpu")


class HostBuffer(Buffer):
    """It stays in host memory, and an op that uses only such buffers runs there."""


@dataclass(frozen=True, eq=False)
class Send(Op):
    """Start one copy of both inputs, side by side. The next op on the host waits for it."""

    first: Buffer
    second: Buffer
    output: HostBuffer
    backend: str
    """The name of the one that runs those ops."""


@dataclass(frozen=True, eq=False)
class Receive(Op):
    """Queue a copy from the host, which may not write the input again before another `Send`."""

    input: HostBuffer
    output: Buffer


def is_on_host(op: Op) -> bool:
    return all(isinstance(buffer, HostBuffer) for buffer in buffers_of(op))


def host_tensor_like(tensor: Tensor) -> Tensor:
    is_pinned = tensor.device.type in ("xpu", "cuda") and torch.accelerator.is_available()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=is_pinned)


def start_copy(target: Tensor, source: Tensor) -> Callable[[], None] | None:
    """Returns what waits for the copy, if it has not ended yet."""
    if not target.is_pinned():
        target.copy_(source)
        return None
    module = torch.get_device_module(source.device)
    target.copy_(source, non_blocking=True)
    return module.current_stream(source.device).record_event().synchronize
