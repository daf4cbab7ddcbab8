"""Matrix products in 16 bits, on a CPU that lacks the instructions for them.

PyTorch's are then up to 60 times slower than in float32. They sum in float32 anyway, so widening
the operands and rounding the result changes only the time.
"""

from typing import Any

import torch
from torch import Tensor

from . import internals

_HALVES = (torch.bfloat16, torch.float16)


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    is_native = dtype == torch.bfloat16 and internals.CPU_HAS_BFLOAT16
    return device.type == "cpu" and dtype in _HALVES and not is_native


def widened(value: Any) -> Any:
    """With float32 in the place of each 16-bit tensor in it."""
    return internals.map_only(Tensor, lambda x: x.float() if x.dtype in _HALVES else x, value)


def product(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Call one of ATen's products, in float32 if that is the faster way."""
    tensors = [each for each in internals.leaves((args, kwargs)) if isinstance(each, Tensor)]
    dtype = tensors[0].dtype
    if not is_emulated(dtype, tensors[0].device) or any(each.dtype != dtype for each in tensors):
        return func(*args, **kwargs)
    options = {name: each for name, each in kwargs.items() if name != "out"}
    result = func.overloadpacket(*widened(args), **widened(options))
    out = kwargs.get("out")
    return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)
