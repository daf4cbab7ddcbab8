"""Which cards and ops the XMX kernels serve, and the scratch memory that they take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import ops
from ..step import Step

CACHE_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
}
# A float32 cache would lose digits in bfloat16, and range in float16.
_CACHE_NAMES = {dtype: name for name, dtype in CACHE_DTYPES.items() if name != "fp32"}
# These follow csrc/sycl/xmx_arguments.h.
_MOST_EXPERTS = 1024
_STAGED_ROWS = 8
_STAGED_FLOATS_A_BLOCK = 20
_WIDEST_HEADS = (128, 256)


def lanes_of(facts: Mapping[str, Any]) -> int:
    """The sub-group size of the card's matrix instruction, or 0 if it has none."""
    return 0 if not facts["has_xmx"] else 8 if facts["has_sub_group_8"] else 16


def form_of(kernel: str) -> int:
    """The lanes that a kernel is for, or 0 if it runs on any card."""
    family = kernel.partition("_")[0]
    return int(family.removeprefix("xmx")) if family.startswith("xmx") else 0


def _can_read(segment: ops.Segment) -> bool:
    if segment.format.group_rows > 1:
        # The GEMMs round no weight, and its levels are no integers.
        return segment.format.name != "nf4_g64"
    is_row_major = segment.data.stride(-1) == 1
    return segment.data.itemsize == 2 and is_row_major and segment.columns % ops.BLOCK == 0


def kernels_for(op: ops.Op, step: Step, lanes: int) -> list[str]:
    """Those that would multiply, or none if the op is not for them."""
    if isinstance(op, ops.Attention):
        dim, hides_by_query = op.heads.dim, step.mask is not None and step.mask.shape[1] > 1
        widest = next((each for each in _WIDEST_HEADS if dim <= each), None)
        cache = _CACHE_NAMES.get(step.kv.layers[op.layer].keys.dtype)
        serves = cache and widest and not (dim % 16 or op.uses_positions or hides_by_query)
        return [f"xmx{lanes}_attention_{cache}_{widest}"] if serves else []
    if isinstance(op, ops.ExpertLinear) and len(op.experts.data) > _MOST_EXPERTS:
        return []
    segments = ops.segments_of(op) if isinstance(op, ops.Linear | ops.ExpertLinear) else []
    names = [f"xmx{lanes}_gemm_{segment.format.name}" for segment in segments]
    return names if all(map(_can_read, segments)) else []


@dataclass(frozen=True)
class Staging:
    """What decides the size of a GEMM's staged input."""

    columns: int
    copies: int
    """Of each token: one for each segment, or each expert that it chooses."""
    groups: int
    """The segments or experts, whose rows are each padded."""

    @classmethod
    def of(cls, op: ops.Op) -> "Staging | None":
        if isinstance(op, ops.Linear):
            return cls(op.input.width, len(op.segments), len(op.segments))
        if isinstance(op, ops.ExpertLinear):
            return cls(op.experts.columns, op.chosen, len(op.experts.data))
        return None

    def floats(self, tokens: int) -> int:
        """An upper bound, with room for each row's scale and indices."""
        copies = tokens * self.copies
        rows = copies + _STAGED_ROWS * (min(self.groups, copies) + 1)
        return rows * (-(-self.columns // ops.BLOCK) * _STAGED_FLOATS_A_BLOCK + 6)
