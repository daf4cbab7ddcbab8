"""What a parameter that stacks experts is on a converted module."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import internals
from ..encoded_tensor import EncodedTensor
from .stack import ExpertStack
from .weight import COMMON_HANDLERS, PackedWeight, Requantize, parameter_like

aten = torch.ops.aten


class PackedExperts(PackedWeight):
    """[expert, output, input], or [expert, input, output] if `transposed`.

    `experts[e]` is a `PackedWeight` over the same memory, so a model's own loop over its chosen
    experts runs on the kernels. If `flat`, the first two dimensions are one, as in DBRX.
    """

    matrix: ExpertStack  # type: ignore[assignment]
    flat: bool
    matrix_class = ExpertStack
    handlers: ClassVar[dict[Any, Callable[..., Any]]]

    def __new__(
        cls,
        matrix: Any,
        dtype: Any = None,
        transposed: bool = False,
        flat: bool = False,
        **options: Any,
    ) -> Any:
        if isinstance(matrix, Tensor):
            return parameter_like(matrix, **options)
        first, last = (matrix.rows, matrix.columns)[:: -1 if transposed else 1]
        shape = (matrix.count * first, last) if flat else (matrix.count, first, last)
        self = internals.make_wrapper(cls, shape, None, dtype, matrix.data.device)
        self.matrix, self.transposed, self.flat = matrix, transposed, flat
        return self

    @property
    def _form(self) -> tuple[bool, ...]:
        return self.transposed, self.flat

    def expert(self, index: int) -> PackedWeight:
        return PackedWeight(self.matrix.expert(index), self.dtype, self.transposed)

    def _as_stored(self, values: Tensor) -> Tensor:
        stack = values.unflatten(0, (self.matrix.count, -1)) if self.flat else values
        return stack.mT if self.transposed else stack

    def dequantize(self) -> Tensor:
        values = self.matrix.decode(self.dtype)
        return (values.mT.contiguous() if self.transposed else values).view(self.shape)

    def _matrix_of(self, values: Tensor, quantize: Requantize) -> ExpertStack:
        old = self.matrix
        new = ExpertStack.empty(
            old.format, old.count, old.rows, old.columns, old.backend, self.device, old.extras
        )
        for index, each in enumerate(self._as_stored(values)):
            new.expert(index).take(quantize(old.expert(index), each))
        return new

    def resized_to(self, values: Tensor) -> PackedWeight:
        return self.encode_like(values)


def _select(experts: PackedExperts, dim: int, index: int) -> Any:
    if experts.flat or dim not in (0, -3):
        return NotImplemented
    return experts.expert(index + experts.matrix.count if index < 0 else index)


def _transpose(experts: PackedExperts, a: int, b: int) -> Any:
    if experts.flat or {a % 3, b % 3} != {1, 2}:
        return NotImplemented
    return PackedExperts(experts.matrix, experts.dtype, not experts.transposed)


def _view(experts: PackedExperts, shape: list[int]) -> Any:
    stacked = PackedExperts(experts.matrix, experts.dtype, experts.transposed)
    fits = len(shape) == 3 and shape[0] in (-1, len(stacked)) and stacked.shape[1:] == (*shape[1:],)
    return stacked if fits else NotImplemented


def _bmm(x: Tensor, experts: Tensor) -> Any:
    """Llama 4 gives every token to every expert, as zeros where it was not chosen."""
    if isinstance(x, EncodedTensor) or not isinstance(experts, PackedExperts) or experts.flat:
        return NotImplemented
    if x.ndim != 3 or x.shape[::2] != experts.shape[:2]:
        return NotImplemented
    out, chosen = x.new_zeros(*x.shape[:2], experts.shape[2]), (x != 0).any(2)
    for index in chosen.any(1).nonzero()[:, 0].tolist():
        tokens = chosen[index].nonzero()[:, 0]
        out[index, tokens] = torch.mm(x[index, tokens], experts.expert(index))
    return out


PackedExperts.handlers = COMMON_HANDLERS | {
    aten.select.int: _select,
    aten.transpose.int: _transpose,
    aten.view.default: _view,
    aten.bmm.default: _bmm,
}
