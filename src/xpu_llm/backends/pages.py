"""Writing keys and values to cache pages, and reading them back, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

LARGEST_CODE = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
_TINY = 1e-30


def raw(codes: Tensor) -> Tensor:
    """A view that every indexing op takes: few of them know 8-bit floats."""
    return codes.view(torch.uint8) if codes.dtype in LARGEST_CODE else codes


def write(
    data: Tensor, scales: Tensor | None, where: Any, states: Tensor, profile: Tensor | None = None
) -> None:
    """`data[where] = states`. 8-bit codes get a scale for each token and head."""
    if scales is not None:
        states, largest = states.float(), LARGEST_CODE[data.dtype]
        if profile is not None:
            states = (states - profile[0, :, None]) / profile[1, :, None]
        scale = states.abs().amax(-1).clamp_min(_TINY) / largest
        scales[where] = scale
        states = (states / scale[..., None]).clamp(-largest, largest)
        states = states if data.is_floating_point() else states.round()
    raw(data)[where] = raw(states.to(data.dtype))


def read(
    data: Tensor,
    scales: Tensor | None,
    where: Any,
    dtype: torch.dtype,
    profile: Tensor | None = None,
) -> Tensor:
    """`data[where]`, as floats."""
    if scales is None:
        return data[where].to(dtype)
    states = raw(data)[where].view(data.dtype).float() * scales[where][..., None]
    if profile is not None:
        states = states * profile[1, :, None] + profile[0, :, None]
    return states.to(dtype)
