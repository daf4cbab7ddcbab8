"""Runs a float16 model's own code in float32, on this thread, without changing its weights."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import internals

# Other functions widen by themselves where one argument is float32.
_NEED_ONE_DTYPE = {F.linear, F.layer_norm, F.rms_norm, F.scaled_dot_product_attention}
_NEED_ONE_DTYPE |= {torch.addmm, torch.bmm, torch.matmul, Tensor.matmul}


def _widened(value: Any) -> Any:
    def widen(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == torch.float16 else tensor

    return internals.map_only(Tensor, widen, value)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_ONE_DTYPE:
            args, kwargs = _widened((args, kwargs))
        return func(*args, **kwargs or {})


@contextmanager
def in_float32(layers: Iterable[nn.Module]) -> Iterator[None]:
    thread = threading.get_ident()

    def widen_input(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return _widened((args, kwargs)) if threading.get_ident() == thread else None

    with ExitStack() as stack, _Widening():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(widen_input, with_kwargs=True))
        yield
