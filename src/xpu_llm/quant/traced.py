"""A packed matrix's kernels as PyTorch ops with fakes, which `torch.compile` puts in its graphs."""

from typing import Any

import torch
from torch import Tensor

from .formats import FORMATS
from .matrix import PackedMatrix


def _matrix(data: Tensor, format: str, rows: int, columns: int, backend: str) -> PackedMatrix:
    return PackedMatrix.holding(data, FORMATS[format], rows, columns, backend)


@torch.library.custom_op("xpu_llm::multiply", mutates_args=())
def _multiply(
    x: Tensor, data: Tensor, format: str, rows: int, columns: int, backend: str
) -> Tensor:
    return _matrix(data, format, rows, columns, backend).multiply(x)


@_multiply.register_fake
def _(x: Tensor, data: Tensor, format: str, rows: int, columns: int, backend: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows, dtype=torch.float32)


@torch.library.custom_op("xpu_llm::lookup", mutates_args=())
def _lookup(
    ids: Tensor, data: Tensor, format: str, rows: int, columns: int, backend: str
) -> Tensor:
    return _matrix(data, format, rows, columns, backend).lookup(ids)


@_lookup.register_fake
def _(ids: Tensor, data: Tensor, format: str, rows: int, columns: int, backend: str) -> Tensor:
    return ids.new_empty(*ids.shape, columns, dtype=torch.float32)


@torch.library.custom_op("xpu_llm::decode", mutates_args=())
def _decode(
    dtype: torch.dtype, data: Tensor, format: str, rows: int, columns: int, backend: str
) -> Tensor:
    return _matrix(data, format, rows, columns, backend).decode(dtype)


@_decode.register_fake
def _(
    dtype: torch.dtype, data: Tensor, format: str, rows: int, columns: int, backend: str
) -> Tensor:
    return data.new_empty(rows, columns, dtype=dtype)


def _is_traced(matrix: PackedMatrix) -> bool:
    return type(matrix.data) is not Tensor


def _facts(m: PackedMatrix) -> tuple[Any, ...]:
    return m.data, m.format.name, m.rows, m.columns, m.backend


def multiply(matrix: PackedMatrix, x: Tensor) -> Tensor:
    return _multiply(x, *_facts(matrix)) if _is_traced(matrix) else matrix.multiply(x)


def lookup(matrix: PackedMatrix, ids: Tensor) -> Tensor:
    return _lookup(ids, *_facts(matrix)) if _is_traced(matrix) else matrix.lookup(ids)


def decode(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    return _decode(dtype, *_facts(matrix)) if _is_traced(matrix) else matrix.decode(dtype)
