"""The ops that a plan is made of. Backends know these, and nothing about models.

Ops read and write buffers: float32 matrices with one row for each token of a step.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

TILE_ROWS = 16
BLOCK = 32
MAX_HEAD_DIM = 512

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu"]


class WeightFormat(Protocol):
    """How a weight matrix is stored. The first stored dimension runs over groups of rows."""

    @property
    def name(self) -> str: ...
    @property
    def stored_dtype(self) -> torch.dtype: ...
    @property
    def group_rows(self) -> int: ...
    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]: ...
    def encode(self, weight: Tensor) -> Tensor: ...
    def decode(self, data: Tensor, columns: int) -> Tensor:
        """Whole groups of rows, as float32."""

    def decode_rows(self, data: Tensor, rows: Tensor, columns: int) -> Tensor:
        """The rows at the given indices, as float32."""


@dataclass(frozen=True)
class Buffer:
    name: str
    width: int


@dataclass(frozen=True, eq=False)
class Segment:
    """Rows of a linear layer that are stored together.

    Stored column `i` multiplies `x[permutation[i]] * column_scale[i]`.
    """

    data: Tensor
    format: WeightFormat
    rows: int
    columns: int
    bias: Tensor | None = None
    column_scale: Tensor | None = None
    permutation: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Norm:
    kind: Literal["rms", "layer"]
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int

    @property
    def query_width(self) -> int:
        return self.queries * self.dim

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.keys) * self.dim


@dataclass(frozen=True, eq=False)
class Embed:
    """Look up the step's ids. The rows come out multiplied by the table's column scales."""

    table: Segment
    output: Buffer


@dataclass(frozen=True, eq=False)
class RopeTable:
    """Write each token's cosines, then its sines, of position times frequency, times `scale`."""

    frequencies: Tensor
    scale: float
    output: Buffer


@dataclass(frozen=True, eq=False)
class Normalize:
    norm: Norm
    input: Buffer
    output: Buffer


@dataclass(frozen=True, eq=False)
class Linear:
    """`activation(segments @ norm(input) + bias)`, with the segments' results side by side.

    If `gated`, there are two segments, and the result is `activation(first) * second`. It then
    replaces the output, or is added to it or multiplied into it, as `combine` says. Native
    backends round the input of a segment of integer levels to int8, in blocks of 32.
    """

    segments: tuple[Segment, ...]
    input: Buffer
    output: Buffer
    norm: Norm | None = None
    activation: Activation = "none"
    gated: bool = False
    combine: Literal["store", "add", "multiply"] = "store"


@dataclass(frozen=True, eq=False)
class RopeAppend:
    """Rotate the queries of a q|k|v buffer in place, and append the rotated k, and v, to the cache.

    The first `angles.width` channels of a head rotate, each paired with the one half that far on.
    """

    qkv: Buffer
    angles: Buffer | None
    heads: Heads
    layer: int


@dataclass(frozen=True, eq=False)
class Attention:
    """Attend from the queries at the start of each row to a layer's cache.

    A window counts the query's own key. A query that sees no key gives zeros.
    """

    queries: Buffer
    output: Buffer
    heads: Heads
    layer: int
    scale: float
    window: int | None = None
    causal: bool = True


Op = Embed | RopeTable | Normalize | Linear | RopeAppend | Attention


def buffers_of(op: Op) -> list[Buffer]:
    return [value for value in vars(op).values() if isinstance(value, Buffer)]
