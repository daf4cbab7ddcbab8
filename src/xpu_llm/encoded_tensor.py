"""Tensors that hold codes, and give floats to the ops that don't know them."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import internals

_PRODUCTS = {
    getattr(torch.ops.aten, name)
    for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "matmul", "linear", "einsum")
}


class EncodedTensor(Tensor):
    __torch_function__ = internals.NO_TORCH_FUNCTION
    handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}
    """The ops that need no floats. A handler may return NotImplemented."""

    def dequantize(self) -> Tensor:
        """The values, as a plain tensor."""
        raise NotImplementedError

    def assign(self, values: Tensor) -> None:
        """Take the result of an op that writes in place."""
        raise NotImplementedError

    def report_float_product(self) -> None:
        """Called when a matrix product has had to dequantize this tensor, or a view of it."""

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    @classmethod
    # After a graph break, the compiler would try to trace into this.
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in cls.handlers:
            result = cls.handlers[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} cannot reshape low-bit data. Call .dequantize() first.")
        decoded: dict[int, tuple[EncodedTensor, Tensor]] = {}

        def decode(tensor: EncodedTensor) -> Tensor:
            if id(tensor) not in decoded:
                decoded[id(tensor)] = tensor, tensor.dequantize()
            return decoded[id(tensor)][1]

        def tie_to_source(result: Tensor) -> Tensor:
            for source, floats in decoded.values():
                if result is floats:
                    return source
                if result.untyped_storage() is floats.untyped_storage():
                    return _View(result, _root_of(source))
            return result

        plain_args, plain_kwargs = internals.map_only(EncodedTensor, decode, (args, kwargs))
        # Gradients always come from dequantized values.
        if func.overloadpacket in _PRODUCTS and not internals.is_in_backward():
            for source, _ in decoded.values():
                _root_of(source).report_float_product()
        result = func(*plain_args, **plain_kwargs)
        for written in internals.written_tensors(func, args, kwargs):
            if isinstance(written, EncodedTensor):
                written.assign(decode(written))
        return internals.map_only(Tensor, tie_to_source, result)


class _View(EncodedTensor):
    """Part of an encoded tensor's values. Without it, `weight[3] = row` would be lost silently."""

    part: Tensor
    root: EncodedTensor

    def __new__(cls, part: Tensor, root: EncodedTensor) -> "_View":
        self = internals.make_wrapper(cls, part.shape, part.stride(), part.dtype, part.device)
        self.part, self.root = part, root
        return self

    def dequantize(self) -> Tensor:
        return self.part

    def assign(self, values: Tensor) -> None:
        whole, part = self.root.dequantize(), self.part
        target = part.new_empty(0)
        target.set_(whole.untyped_storage(), part.storage_offset(), part.shape, part.stride())
        target.copy_(values)
        self.root.assign(whole)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.part)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.part.clone().__reduce_ex__(protocol)


def _root_of(tensor: EncodedTensor) -> EncodedTensor:
    return tensor.root if isinstance(tensor, _View) else tensor
