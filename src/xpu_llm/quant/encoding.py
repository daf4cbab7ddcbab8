"""Turns float weights into a `PackedMatrix` or an `ExpertStack`, a slab of rows at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.ops import TILE_ROWS
from .columns import Measures, for_8_bits, for_few_bits, sums_of
from .feedback import Feedback
from .formats import Format
from .inputs import Inputs
from .matrix import PackedMatrix
from .packed_data import P
from .rotated import RotatedFormat
from .scalings import Fp8Scales
from .stack import ExpertStack
from .tiles import TileFormat

# Columns are measured this many rows at a time, on any device, and for 8 bits in this many places.
_MEASURED_ROWS = 128
_MEASURED_RUNS = 16
# Error feedback takes a block of columns at a time, so it needs many rows to be quick.
_FEEDBACK_ELEMENTS = 1 << 23


def encode(
    name: str,
    weight: Tensor,
    format: Format,
    backend: str,
    *,
    scales_columns: bool = False,
    inputs: Inputs | None = None,
    dtype: torch.dtype | None = None,
    consumed: Callable[[Tensor], None] | None = None,
    measures: Measures | None = None,
) -> Any:
    """Pack `weight`, rounded to `dtype` first. `consumed` gets each slab after its last use.

    [expert, output, input] weights give a stack, where each expert has its own column scales.
    `measures` are those of a larger matrix, of which this is a part.
    """
    extras = extras_for(weight.shape[-2], scales_columns) if measures is None else ("column_scale",)
    kind: Any = ExpertStack if weight.ndim == 3 else PackedMatrix
    packed = kind.empty(format, *weight.shape, backend, weight.device, extras)
    if weight.is_meta:
        return packed
    if kind is PackedMatrix:
        fill(packed, name, weight, inputs, dtype, consumed, measures)
        return packed
    for index, expert in enumerate(weight):
        own = inputs and inputs.of_expert(index)
        fill(packed.expert(index), f"Expert {index} of {name}", expert, own, dtype)
        if consumed is not None:
            consumed(expert if expert.is_contiguous() else expert.T)
    return packed


def extras_for(rows: int, scales_columns: bool) -> tuple[str, ...]:
    # A few rows say little about a column, and its scale would outweigh them.
    return ("column_scale",) if scales_columns and rows >= TILE_ROWS else ()


def packed_bytes(format: Format, sizes: Sequence[int]) -> int:
    """Of a matrix or a stack, with its column scales."""
    kind: Any = ExpertStack if len(sizes) == 3 else PackedMatrix
    return kind.empty(
        format, *sizes, "auto", torch.device("meta"), extras_for(sizes[-2], True)
    ).data.nbytes


def _floats(source: Tensor, dtype: torch.dtype | None) -> Tensor:
    return source.to(dtype or source.dtype).float().contiguous()


def column_sums(weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    return sums_of(_floats(part, dtype) for part in weight.split(_MEASURED_ROWS))


def measure(
    weight: Tensor,
    format: Format,
    inputs: Inputs | None,
    dtype: torch.dtype | None,
    device: torch.device,
) -> Measures:
    known = None if inputs is None else inputs.squares.to(device)
    if inputs is not None and format.is_rotated:
        known = torch.cat([span.variances for span in inputs.spans(device)])[: weight.shape[1]]
    if format.bits < 8:
        return for_few_bits(column_sums(weight, dtype).to(device), known, format.is_rotated)
    # A sample, or all of a mapped embedding table would be in memory at once.
    parts = weight.split(_MEASURED_ROWS)
    some = parts[:: -(-len(parts) // _MEASURED_RUNS)]
    return for_8_bits((_floats(part.to(device), dtype) for part in some), known)


def _tensor_scale(weight: Tensor, column_scale: Tensor, format: Format) -> Tensor:
    """Brings the weights to the top of the format's range, where 8-bit scales are precise."""
    peaks = torch.maximum(weight.amax(0), -weight.amin(0)).float() / column_scale
    return (2 * peaks.amax() / format.largest).clamp_min(1e-20)


def fill(
    matrix: PackedMatrix,
    name: str,
    weight: Tensor,
    inputs: Inputs | None = None,
    dtype: torch.dtype | None = None,
    consumed: Callable[[Tensor], None] | None = None,
    measures: Measures | None = None,
) -> None:
    format = matrix.format
    with torch.inference_mode(False), torch.no_grad():
        scale = importance = None
        if matrix.extras:
            measures = measures or measure(weight, format, inputs, dtype, weight.device)
            scale, importance = measures.scale, measures.importance
            if isinstance(format, TileFormat) and isinstance(format.scaling, Fp8Scales):
                scale = scale * _tensor_scale(weight, scale, format)
            matrix.extra("column_scale").copy_(scale)
        encoded: Callable[[Tensor], Tensor] = partial(format.encode, importance=importance)
        at_once = None
        if inputs is not None and scale is not None and isinstance(format, RotatedFormat):
            encoded = Feedback(format, inputs.spans(weight.device), scale).encode
            at_once = _FEEDBACK_ELEMENTS
        largest = torch.zeros((), device=weight.device)
        for rows, slab in matrix.slabs(at_once):
            source = weight[rows]
            values = _floats(source, dtype) if scale is None else _floats(source, dtype) / scale
            largest = torch.maximum(largest, values.abs().amax())
            slab.copy_(encoded(values))
            if consumed is not None:
                consumed(source)
    check_range(name, float(largest), format)


def encode_like(old: P, weight: Tensor) -> P:
    if weight.ndim != len(old.sizes):
        raise ValueError(f"A weight of {list(old.sizes)} cannot become {list(weight.shape)}.")
    name = "the new weight" if isinstance(old, ExpertStack) else "The new weight"
    return encode(name, weight, old.format, old.backend, scales_columns=bool(old.extras))


def check_range(name: str, largest: float, format: Format) -> None:
    if largest != largest or largest == float("inf"):
        raise ValueError(
            f"{name} holds NaN or infinity, so it cannot be converted. The weights are damaged, "
            "or overflowed their dtype: load them again."
        )
    if largest > format.largest:
        raise ValueError(
            f"{name} holds {largest:g}, more than {format.name} can store. List its module in "
            "modules_to_not_convert."
        )
