"""Keeps a layer's attention, adapters and float linears fast while it trains in 16 bits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from .. import internals
from ..encoded_tensor import EncodedTensor
from ..half_precision import is_emulated, widened
from ..mixins import Mixin, extend

_PRODUCTS = {F.linear, F.scaled_dot_product_attention, torch.einsum, Tensor.__matmul__} | {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("matmul", "mm", "bmm", "addmm", "baddbmm")
}


def _floats_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    leaves = internals.leaves((args, kwargs))
    return [each for each in leaves if isinstance(each, Tensor) and each.is_floating_point()]


def _emulated_dtype(floats: list[Tensor]) -> torch.dtype | None:
    """The dtype that a product of these would have, if the processor is slow in it."""
    if not floats or floats[0].dtype == torch.float64:
        return None
    is_cast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if is_cast else floats[0].dtype
    return dtype if is_emulated(dtype, floats[0].device) else None


class _Float32Products(TorchFunctionMode):
    """Every result keeps its dtype. Autograd records the float32 op, so backward is fast too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        floats = _floats_in(args, kwargs) if func in _PRODUCTS and "out" not in kwargs else []
        dtype = _emulated_dtype(floats)
        if dtype is None or any(isinstance(each, EncodedTensor) for each in floats):
            return func(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            return func(*widened(args), **widened(kwargs)).to(dtype)


class TrainingLayer(Mixin, nn.Module):
    """On the layer and not the model, since checkpointing runs a layer's forward again."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_plain = not self.training or torch.compiler.is_compiling()
        if is_plain or _emulated_dtype(_floats_in(args, kwargs)) is None:
            return super().forward(*args, **kwargs)
        with _Float32Products():
            return super().forward(*args, **kwargs)


def ready_for_training(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            extend(module, TrainingLayer)
