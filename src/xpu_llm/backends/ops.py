"""The ops that a plan is made of. Backends know these, and nothing about models.

Ops read and write buffers: float32 matrices with one row for each token of a step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

TILE_ROWS = 16
BLOCK = 32
MAX_HEAD_DIM = 512

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "quick_gelu"]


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

    Stored column `i` multiplies `x[permutation[i]] * column_scale[i]`. Floats may be stored
    column by column, with `data` a transposed view.
    """

    data: Tensor
    format: WeightFormat
    rows: int
    columns: int
    bias: Tensor | None = None
    column_scale: Tensor | None = None
    permutation: Tensor | None = None

    def expert(self, index: int) -> "Segment":
        """One of a stack, whose tensors all have the expert as their first dimension."""
        tensors = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        picked: dict[str, Any] = {name: each[index] for name, each in tensors.items()}
        return replace(self, **picked)


@dataclass(frozen=True, eq=False)
class Norm:
    kind: Literal["rms", "layer"]
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    weight_offset: float = 0
    """Added to the weight."""


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int
    grouped: bool = False
    """A row holds each KV head's queries, key and value in turn, instead of q|k|v."""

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
    """`norm(input) * scale`, which replaces the output or is added to it. They may be one buffer.

    Only `columns` take part, as `groups` equal runs that each have statistics of their own.
    """

    norm: Norm
    input: Buffer
    output: Buffer
    adds: bool = False
    scale: float = 1
    columns: range | None = None
    groups: int = 1

    @property
    def span(self) -> range:
        return range(self.input.width) if self.columns is None else self.columns


@dataclass(frozen=True, eq=False)
class Linear:
    """`activation(segments @ norm(input) + bias)`, with the segments' results side by side.

    If `gated`, there are two segments, and the result is `activation(first) * second`. Times
    `scale`, it replaces the output, or is added to it or multiplied into it, as `combine` says.
    Native backends round the input of a segment of integer levels to int8, in blocks of 32.
    Where a block holds a huge activation, they round and multiply its remainder too.
    """

    segments: tuple[Segment, ...]
    input: Buffer
    output: Buffer
    norm: Norm | None = None
    activation: Activation = "none"
    gated: bool = False
    combine: Literal["store", "add", "multiply"] = "store"
    scale: float = 1
    first_column: int | None = None
    """Where the result starts, if it is only a part of the output."""


@dataclass(frozen=True, eq=False)
class Gate:
    """`activation(gate) * (up + up_offset)`, for each of `groups` runs of gate|up in a row.

    If `interleaved`, gates and ups alternate. `limit` bounds finite gates from above, and finite
    ups on both sides. An input as wide as the output has no ups, and gives `activation(gate)`.
    """

    input: Buffer
    output: Buffer
    activation: Activation
    groups: int = 1
    interleaved: bool = False
    limit: float | None = None
    up_offset: float = 0


@dataclass(frozen=True, eq=False)
class Routing:
    """How a router's logits choose and weigh experts.

    A weight is `scale` times the expert's score, over the chosen ones' sum if `normalizes`. The
    `bias` is added to the scores for the choice alone. With a bias, the experts can form equal
    `groups`, of which only those with the best sums of their top two are open to the choice.
    """

    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalizes: bool = True
    scale: float = 1
    bias: Tensor | None = None
    groups: int = 1
    open_groups: int = 1


@dataclass(frozen=True, eq=False)
class Route:
    """Write the weights of each token's best experts, and then their indices, the best first."""

    logits: Buffer
    output: Buffer
    routing: Routing


@dataclass(frozen=True, eq=False)
class ExpertLinear:
    """Multiply by each expert that `routes` names, with the results side by side.

    `experts` is a stack. A row of the input is one vector for them all, or one for each.
    """

    experts: Segment
    input: Buffer
    routes: Buffer
    output: Buffer


@dataclass(frozen=True, eq=False)
class Mix:
    """The sum of the vectors in a row, each times its entry of `weights`, all times `scale`."""

    input: Buffer
    weights: Buffer
    output: Buffer
    adds: bool = False
    scale: float = 1


@dataclass(frozen=True, eq=False)
class RopeAppend:
    """Rotate the queries of a qkv buffer in place, and append the rotated k, and v, to the cache.

    The norms come first, on each head. The first `angles.width` channels of a head rotate, each
    paired with the one half that far on, or if `interleaved` with its neighbour. Last, a token's
    queries are multiplied by its entry of `query_scales`.
    """

    qkv: Buffer
    angles: Buffer | None
    heads: Heads
    layer: int
    interleaved: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    query_scales: Buffer | None = None


@dataclass(frozen=True)
class BlockPattern:
    """Head h in query block q sees key block k if it is near, or on one of the head's verticals.

    That is, if `q - k < local`, or `(k + h * head_step + 1) % stride == 0`.
    """

    size: int
    local: int
    stride: int
    head_step: int
    first_head: int = 0
    """Its h, where the heads are only some of a layer's."""


@dataclass(frozen=True, eq=False)
class Attention:
    """Attend from the queries in each row to a layer's cache.

    A window counts the query's own key. A query that sees no key gives zeros. A score becomes
    `softcap * tanh(score / softcap)`, less the head's slope times the key's distance. A head's
    sink is one more score in the softmax.
    """

    queries: Buffer
    output: Buffer
    heads: Heads
    layer: int
    scale: float
    window: int | None = None
    causal: bool = True
    softcap: float | None = None
    sinks: Tensor | None = None
    slopes: Tensor | None = None
    blocks: BlockPattern | None = None

    @property
    def uses_positions(self) -> bool:
        return self.slopes is not None or self.blocks is not None


@dataclass(frozen=True, eq=False)
class Call:
    """`function(input) * scale`, which replaces the output or is added to it.

    Python runs it, so only a `SplitPlan` takes one. The function may overwrite its input.
    """

    function: Callable[[Tensor], Tensor]
    input: Buffer
    output: Buffer
    adds: bool = False
    scale: float = 1


Op = (
    Embed
    | RopeTable
    | Normalize
    | Linear
    | Gate
    | Route
    | ExpertLinear
    | Mix
    | RopeAppend
    | Attention
    | Call
)


def buffers_of(op: Op) -> list[Buffer]:
    return [value for value in vars(op).values() if isinstance(value, Buffer)]
