"""Norms in plain PyTorch."""

import torch
from torch import Tensor

from .ops import Norm


def normalize(norm: Norm | None, x: Tensor, groups: int = 1) -> Tensor:
    if norm is None:
        return x
    x = x.unflatten(-1, (groups, -1))
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)).flatten(-2)
    if norm.weight is not None:
        x = x * (norm.weight.float() + norm.weight_offset)
    return x if norm.bias is None else x + norm.bias
