"""A packed matrix's kernels as PyTorch ops with fakes, which `torch.compile` puts in its graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .formats import FORMATS
from .matrix import PackedMatrix

_MATRIX = "Tensor data, str format, SymInt rows, SymInt columns, str backend"


def _traceable(
    name: str, argument_type: str, fake: Callable[[Any, Tensor, int, int], Tensor]
) -> Callable[[PackedMatrix, Any], Tensor]:
    """The matrix's method `name`. `fake` gets its argument, the data, the rows and the columns."""

    def run(x: Any, data: Tensor, format: str, *facts: Any) -> Tensor:
        return getattr(PackedMatrix.holding(data, FORMATS[format], *facts), name)(x)

    schema = f"({argument_type} x, {_MATRIX}) -> Tensor"
    op = torch.library.custom_op(f"xpu_llm::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(lambda x, data, format, rows, columns, backend: fake(x, data, rows, columns))

    def call(m: PackedMatrix, x: Any) -> Tensor:
        if type(m.data) is Tensor:
            return getattr(m, name)(x)
        return op(x, m.data, m.format.name, m.rows, m.columns, m.backend)

    return call


def _product(x: Tensor, data: Tensor, rows: int, columns: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows, dtype=torch.float32)


def _rows(ids: Tensor, data: Tensor, rows: int, columns: int) -> Tensor:
    return ids.new_empty(*ids.shape, columns, dtype=torch.float32)


def _values(dtype: torch.dtype, data: Tensor, rows: int, columns: int) -> Tensor:
    return data.new_empty(rows, columns, dtype=dtype)


multiply = _traceable("multiply", "Tensor", _product)
lookup = _traceable("lookup", "Tensor", _rows)
decode = _traceable("decode", "ScalarType", _values)
