"""A packed weight in a state dict that others will save as floats."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..encoded_tensor import EncodedTensor
from .weight import PackedWeight


class DequantizedWeight(EncodedTensor):
    """Pickles, copies and shows its memory as floats, which it makes only when they are read."""

    weight: PackedWeight

    def __new__(cls, weight: PackedWeight) -> "DequantizedWeight":
        self = internals.make_wrapper(cls, weight.shape, None, weight.dtype, weight.device)
        self.weight = weight.over(weight.matrix)
        return self

    def dequantize(self) -> Tensor:
        return self.weight.dequantize().contiguous()

    def assign(self, values: Tensor) -> None:
        self.weight.assign(values)

    @cached_property
    def _memory(self) -> Tensor:
        return self.dequantize()

    # Safetensors reads a tensor through these two.
    def data_ptr(self) -> int:
        return self._memory.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._memory.untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.dequantize()


DequantizedWeight.handlers = {
    torch.ops.aten.detach.default: lambda tensor: DequantizedWeight(tensor.weight)
}
