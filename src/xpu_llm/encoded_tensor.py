"""Tensors that hold codes, and give floats to the ops that don't know them."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from . import half_precision, internals

_PRODUCTS = {
    getattr(torch.ops.aten, name)
    for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "matmul", "linear", "einsum")
}


class EncodedTensor(Tensor):
    __torch_function__ = internals.NO_TORCH_FUNCTION
    handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}
    """The ops that need no floats. A handler may return NotImplemented."""
    last_write: ClassVar[object] = None
    """Replaced by each write. Aliases share their codes, so it is one for all tensors."""

    def dequantize(self) -> Tensor:
        """The values, as a plain tensor."""
        raise NotImplementedError

    def assign(self, values: Tensor) -> None:
        """Take the result of an op that writes in place."""
        raise NotImplementedError

    def write(self, values: Tensor) -> None:
        """`assign`, after which views read their values again. A refused op changed those too."""
        try:
            self.assign(values)
        finally:
            EncodedTensor.last_write = object()

    def report_float_product(self) -> None:
        """Called when a matrix product has had to dequantize this tensor, or a view of it."""

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dequantize())

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        # It is a copy, so a write to it would be lost.
        array.flags.writeable = False
        return array

    def _needs_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("Low-bit data has no floats in memory. Call .dequantize() first.")

    # These go past the dispatcher, and would follow a null pointer.
    apply_ = map_ = map2_ = share_memory_ = __dlpack__ = _needs_memory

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
        if func.overloadpacket in _PRODUCTS:
            # Gradients always come from dequantized values.
            for source, _ in () if internals.is_in_backward() else decoded.values():
                _root_of(source).report_float_product()
            result = half_precision.product(func, plain_args, plain_kwargs)
        else:
            result = func(*plain_args, **plain_kwargs)
        for written in internals.written_tensors(func, args, kwargs):
            if isinstance(written, EncodedTensor):
                written.write(decode(written))
        return internals.map_only(Tensor, tie_to_source, result)


class _View(EncodedTensor):
    """Part of an encoded tensor's values. Without it, `weight[3] = row` would be lost silently."""

    part: Tensor
    root: EncodedTensor
    read_after: object

    def __new__(cls, part: Tensor, root: EncodedTensor) -> "_View":
        self = internals.make_wrapper(cls, part.shape, part.stride(), part.dtype, part.device)
        self.part, self.root, self.read_after = part, root, cls.last_write
        return self

    def _part_of(self, whole: Tensor) -> Tensor:
        part = self.part
        memory = part.new_empty(0).set_(whole.untyped_storage())
        return memory.as_strided(part.shape, part.stride(), part.storage_offset())

    def dequantize(self) -> Tensor:
        if self.read_after is not self.last_write:
            self.read_after, self.part = self.last_write, self._part_of(self.root.dequantize())
        return self.part

    def assign(self, values: Tensor) -> None:
        whole = self.root.dequantize()
        self._part_of(whole).copy_(values)
        self.root.assign(whole)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().clone().__reduce_ex__(protocol)


def _root_of(tensor: EncodedTensor) -> EncodedTensor:
    return tensor.root if isinstance(tensor, _View) else tensor
