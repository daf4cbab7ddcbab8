"""A weight with leading dimensions that only repeat it.

`matmul` and `linear` expand their matrix this way for a strided input, and then call `bmm`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..encoded_tensor import EncodedTensor

aten = torch.ops.aten


class RepeatedWeight(EncodedTensor):
    weight: EncodedTensor

    def __new__(cls, weight: EncodedTensor, leading: Sequence[int]) -> "RepeatedWeight":
        shape, strides = (*leading, *weight.shape), (*[0] * len(leading), *weight.stride())
        self = internals.make_wrapper(cls, shape, strides, weight.dtype, weight.device)
        self.weight = weight
        return self

    def dequantize(self) -> Tensor:
        return self.weight.dequantize().expand(self.shape)

    def assign(self, values: Tensor) -> None:
        self.weight.assign(values.flatten(0, -3)[0])

    def report_float_product(self) -> None:
        self.weight.report_float_product()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.weight!r}, repeated to {list(self.shape)}"


def repeated(weight: EncodedTensor, shape: Sequence[int], **_: Any) -> Any:
    leading = shape[:-2]
    is_repeat = tuple(shape[-2:]) == weight.shape and leading and min(leading) > 0
    return RepeatedWeight(weight, leading) if is_repeat else NotImplemented


def _view(tensor: RepeatedWeight, shape: Sequence[int], *_: Any) -> Any:
    is_same_count = torch.Size(shape).numel() == tensor.numel()
    return repeated(tensor.weight, shape) if is_same_count else NotImplemented


def _bmm(a: Tensor, b: Tensor) -> Any:
    if a.ndim != 3 or b.ndim != 3 or len(a) != len(b):
        return NotImplemented
    if isinstance(b, RepeatedWeight) and not isinstance(a, EncodedTensor):
        return torch.mm(a.flatten(0, 1), b.weight).unflatten(0, a.shape[:2])
    if isinstance(a, RepeatedWeight) and not isinstance(b, EncodedTensor):
        product = torch.mm(b.mT.flatten(0, 1), a.weight.t())
        return product.unflatten(0, b.shape[::2]).mT.contiguous()
    return NotImplemented


RepeatedWeight.handlers = {
    aten.view.default: _view,
    internals.RESHAPE_ALIAS: _view,
    aten.bmm.default: _bmm,
}
