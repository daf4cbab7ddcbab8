"""What `.weight` is on a converted module: a float tensor to its readers, packed underneath."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import internals
from ..encoded_tensor import EncodedTensor
from ..errors import warn_slow_path
from . import editing, encoding, rows, traced
from .matrix import PackedMatrix
from .packed_data import PackedData
from .repeated import repeated

aten = torch.ops.aten
_FIXED_FACTS = ("__class__", "shape", "dtype", "device")
Requantize = Callable[[PackedMatrix, Tensor], PackedMatrix]


class PackedWeight(EncodedTensor):
    """Has the logical shape and a float dtype.

    Products with a layer's inputs, and lookups, run on the kernels. Any other op gets the
    dequantized values. One that writes in place quantizes its result again, or raises if rounding
    would undo it.
    """

    matrix: PackedMatrix
    transposed: bool
    matrix_class: ClassVar[Any] = PackedMatrix

    def __new__(
        cls, matrix: Any, dtype: Any = None, transposed: bool = False, **options: Any
    ) -> Any:
        if isinstance(matrix, Tensor):
            return parameter_like(matrix, **options)
        shape, strides = (matrix.rows, matrix.columns), (matrix.columns, 1)
        if transposed:
            shape, strides = shape[::-1], strides[::-1]
        self = internals.make_wrapper(cls, shape, strides, dtype, matrix.data.device)
        self.matrix, self.transposed = matrix, transposed
        return self

    @property
    def _form(self) -> tuple[bool, ...]:
        """What the constructor takes after the dtype."""
        return (self.transposed,)

    def _as_stored(self, values: Tensor) -> Tensor:
        """A view of values of this shape, with the matrix's sizes."""
        return values.T if self.transposed else values

    def over(self, matrix: Any, dtype: torch.dtype | None = None) -> "PackedWeight":
        """The same kind of tensor, for another matrix."""
        return type(self)(matrix, dtype or self.dtype, *self._form)

    def as_parameter(self) -> torch.nn.Parameter:
        return parameter_like(self)

    def data_ptr(self) -> int:
        """Accelerate takes tensors with the same address for tied ones."""
        return self.packed.data_ptr()

    @property
    def packed(self) -> Tensor:
        return self.matrix.data

    @property
    def format(self) -> str:
        """`torch.distributed.checkpoint` looks a state dict's keys up as attributes."""
        return self.matrix.format.name

    def share_memory_(self) -> "PackedWeight":  # type: ignore[override]
        self.packed.share_memory_()
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.packed.nbytes

    def dequantize(self) -> Tensor:
        values = traced.decode(self.matrix, self.dtype)
        return values.T if self.transposed else values

    def report_float_product(self) -> None:
        warn_slow_path(
            f"a product that is no linear layer's dequantizes a weight of {list(self.shape)} on "
            "each call. To keep it float, name its module in modules_to_not_convert."
        )

    def assign(self, values: Tensor) -> None:
        """Replace the contents in place, so that tied modules and plans see the change."""
        if isinstance(values, PackedWeight) and self.has_layout_of(values):
            old, new = self.matrix, values.matrix
            if old.is_expert and new.extras != old.extras:
                # Other extras would need new memory, which the stack would not see.
                new = encoding.encode_like(old, new.decode(torch.float32))
            return old.take(new)
        if self.is_leaf and self.grad is not None:
            raise RuntimeError(
                "Low-bit weights cannot be trained, since rounding would erase each step. Leave "
                "them frozen, and train a LoRA adapter."
            )
        if (new := self.holding(values).matrix) is not self.matrix:
            self.matrix.take(new)

    def holding(self, values: Tensor, is_edit: bool = True) -> "PackedWeight":
        """A weight like this one with other values. An edit that rounding would undo raises."""
        values = values.dequantize() if isinstance(values, EncodedTensor) else values.detach()
        values = values.expand(self.shape).to(self.device, self.dtype)
        return self.over(self._matrix_of(values, editing.edited if is_edit else editing.loaded))

    def _matrix_of(self, values: Tensor, quantize: Requantize) -> Any:
        return quantize(self.matrix, self._as_stored(values))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        new = values.detach() if isinstance(values, PackedWeight) else self._replaced_by(values)
        assert isinstance(new, PackedWeight)
        PackedData.last_move = object()
        if all(getattr(new, fact) == getattr(self, fact) for fact in _FIXED_FACTS):
            self.matrix, self.transposed = new.matrix, new.transposed
        else:
            torch.utils.swap_tensors(self, new.as_parameter() if self.is_parameter else new)

    def _replaced_by(self, values: Tensor) -> "PackedWeight":
        values = values.dequantize() if isinstance(values, EncodedTensor) else values.detach()
        if self.is_meta or values.is_meta:
            return self.encode_like(values)
        old = self.with_data(self.packed.to(values.device))
        cast = old.over(old.matrix, values.dtype)
        if values.shape != self.shape:
            return cast.resized_to(values)
        # `weight.data = weight.data.float()` must not round everything a second time.
        is_cast = torch.equal(old.dequantize().to(values.dtype), values)
        return cast if is_cast else cast.holding(values)

    def resized_to(self, values: Tensor) -> "PackedWeight":
        return self.over(self._matrix_of(values, editing.resized))

    @property
    def is_parameter(self) -> bool:
        return isinstance(self, torch.nn.Parameter)

    def encode_like(self, values: Tensor) -> "PackedWeight":
        return self.over(encoding.encode_like(self.matrix, self._as_stored(values)), values.dtype)

    def has_layout_of(self, other: Tensor) -> bool:
        return (
            isinstance(other, PackedWeight)
            and type(other) is type(self)
            and (self.shape, self.transposed) == (other.shape, other.transposed)
            and self.matrix.format == other.matrix.format
        )

    def with_data(self, data: Tensor, dtype: torch.dtype | None = None) -> "PackedWeight":
        matrix = self.matrix if data is self.packed else self.matrix.with_data(data)
        return self.over(matrix, dtype)

    def on_backend(self, backend: str) -> torch.nn.Parameter:
        return self.over(self.matrix.on_backend(backend)).as_parameter()

    def __repr__(self) -> str:  # type: ignore[override]
        kind, format = type(self).__name__, self.matrix.format.name
        return f"{kind}({format}, {list(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _restore, (type(self), self.is_parameter, self.matrix, self.dtype, *self._form)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        restore, arguments = self.__reduce_ex__(None)
        return restore(*copy.deepcopy(arguments, memo))

    # With these two, `Module.to` swaps the tensor in place, which keeps ties.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["packed"], (self.matrix.facts, self.dtype, *self._form)

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Any], facts: tuple[Any, ...], *_: Any) -> Tensor:
        return cls(cls.matrix_class(inner["packed"], *facts[0]), *facts[1:])


def parameter_like(weight: Tensor, requires_grad: bool = False, **_: Any) -> torch.nn.Parameter:
    """Accelerate moves a parameter with `type(old)(new, requires_grad=...)`."""
    parameter = torch.nn.Parameter(weight, requires_grad)
    internals.mark_initialized(parameter)
    return parameter


def _restore(cls: type[PackedWeight], is_parameter: bool, *arguments: Any) -> Tensor:
    weight = cls(*arguments)
    return weight.as_parameter() if is_parameter else weight


def _move(weight: PackedWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """A move to another device stays packed. Any other copy is floats, free to be changed."""
    if dtype not in (None, weight.dtype) or device in (None, weight.device):
        return NotImplemented
    return weight.with_data(
        weight.packed.to(device, non_blocking=bool(options.get("non_blocking")))
    )


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, PackedWeight):
        return NotImplemented
    target.write(source)
    return target


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if isinstance(x, EncodedTensor) or not isinstance(weight, PackedWeight) or weight.transposed:
        return NotImplemented
    y = traced.multiply(weight.matrix, x)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    if isinstance(b, PackedWeight):
        is_gradient = internals.is_in_backward() and type(a) is Tensor and a.ndim == 2
        if is_gradient and bias is None and not b.transposed and rows.has_memory(b.matrix):
            return rows.input_gradient(a, b.matrix)
        return _linear(a, _transpose(b), bias)
    if b.ndim < 2 or bias is not None:
        return NotImplemented
    product = _linear(b.mT, a)
    return product if product is NotImplemented else product.mT.contiguous()


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    return _matmul(x, weight, bias) if beta == alpha == 1 else NotImplemented


def _transpose(weight: PackedWeight) -> PackedWeight:
    return PackedWeight(weight.matrix, weight.dtype, not weight.transposed)


def _alias(weight: PackedWeight) -> PackedWeight:
    return weight.with_data(weight.packed)


def _permute(weight: PackedWeight, dims: list[int]) -> PackedWeight:
    return _transpose(weight) if dims[0] % 2 else _alias(weight)


def _embedding(weight: PackedWeight, ids: Tensor, *_: Any) -> Any:
    if weight.transposed or "permutation" in weight.matrix.extras:
        return NotImplemented
    return traced.lookup(weight.matrix, ids).to(weight.dtype)


def _equal(a: Tensor, b: Tensor) -> Any:
    if isinstance(a, PackedWeight) and isinstance(b, PackedWeight) and a.has_layout_of(b):
        return torch.equal(a.packed, b.packed) or NotImplemented
    return NotImplemented


COMMON_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    internals.TO_COPY: _move,
    aten.copy_.default: _copy,
    aten.equal.default: _equal,
}
PackedWeight.handlers = COMMON_HANDLERS | {
    aten.t.default: _transpose,
    aten.numpy_T.default: _transpose,
    aten.permute.default: _permute,
    aten.transpose.int: lambda weight, a, b: _permute(weight, [a - b]),
    aten.linear.default: _linear,
    aten.mm.default: _matmul,
    aten.matmul.default: _matmul,
    aten.addmm.default: _addmm,
    aten.expand.default: repeated,
    aten.slice.Tensor: rows.sliced,
    aten.embedding.default: _embedding,
}
