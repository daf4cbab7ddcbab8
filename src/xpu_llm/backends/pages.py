"""Writing keys and values to cache pages, and reading them back, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0
_TINY = 1e-30


def raw(codes: Tensor) -> Tensor:
    """A view that every indexing op takes: few of them know 8-bit floats."""
    return codes.view(torch.uint8) if codes.dtype == FP8 else codes


def write(data: Tensor, scales: Tensor | None, where: Any, states: Tensor) -> None:
    """`data[where] = states`. 8-bit codes get a scale for each token and head."""
    if scales is not None:
        states = states.float()
        scale = states.abs().amax(-1).clamp_min(_TINY) / _FP8_MAX
        scales[where] = scale
        states = (states / scale[..., None]).clamp(-_FP8_MAX, _FP8_MAX)
    raw(data)[where] = raw(states.to(data.dtype))


def read(data: Tensor, scales: Tensor | None, where: Any, dtype: torch.dtype) -> Tensor:
    """`data[where]`, as floats."""
    if scales is None:
        return data[where].to(dtype)
    return (raw(data)[where].view(data.dtype).float() * scales[where][..., None]).to(dtype)
