"""What an 8-bit cache hands to attention."""

import torch
from torch import Tensor

from .. import internals
from ..backends import pages
from ..encoded_tensor import EncodedTensor


class CachedStates(EncodedTensor):
    """Keys or values. Our attention reads the codes, and anything else sees floats."""

    codes: Tensor
    scales: Tensor
    profile: Tensor | None

    def __new__(
        cls, codes: Tensor, scales: Tensor, dtype: torch.dtype, profile: Tensor | None = None
    ) -> "CachedStates":
        self = internals.make_wrapper(cls, codes.shape, None, dtype, codes.device)
        self.codes, self.scales, self.profile = codes, scales, profile
        return self

    def dequantize(self) -> Tensor:
        return pages.read(self.codes, self.scales, ..., self.dtype, self.profile)

    def assign(self, values: Tensor) -> None:
        pages.write(self.codes, self.scales, ..., values, self.profile)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CachedStates({self.codes.dtype}, {list(self.shape)}, {self.dtype}, {self.device})"
