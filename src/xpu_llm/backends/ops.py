"""The schema of each op. Backends know these, and nothing about models.

Ops read and write buffers: float32 matrices with one row for each token of a step. The structs of
csrc/op_structs.h, their encoding and the checks before it all follow from these classes.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any, Literal

from torch import Tensor

from .operands import (
    Buffer,
    Indices,
    Op,
    Record,
    Rules,
    Segment,
    Stack,
    Table,
    WeightFormat,
    derived,
)

__all__ = ["Buffer", "Op", "Segment", "WeightFormat"]

TILE_ROWS = 16
BLOCK = 32
MAX_HEAD_DIM = 512
MAX_SEGMENTS = 3
MAX_CONV_KERNEL = 8
MAX_LATENT_KEY = 1024
POSITION_AXES = 3
SAMPLING_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("low_seed", "high_seed", "draws"),
)
NOT_A_NUMBER, NOTHING_ALLOWED = -1, -2

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "quick_gelu"]
Combine = Literal["store", "add", "multiply"]
NormKind = Literal["none", "rms", "layer"]
Precision = Literal["float32", "float16", "bfloat16"]
Scoring = Literal["softmax", "sigmoid"]


@dataclass(frozen=True, eq=False)
class Norm(Record):
    kind: NormKind
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    weight_offset: float = 0
    """Added to the weight."""


@dataclass(frozen=True)
class Heads(Record):
    """Under GQA, there are fewer `keys` than `queries`."""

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

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """The cache's heads, and the channels of a key and of a value."""
        return self.keys, self.dim, self.dim

    def rules(self) -> Rules:
        yield min(self.queries, self.keys, self.dim) > 0, f"{self} is empty"
        yield self.queries % self.keys == 0, f"{self} makes unequal groups"
        yield self.dim <= MAX_HEAD_DIM, f"{self} is too wide"


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """Look up the step's ids. The rows come out multiplied by the table's column scales."""

    table: Table
    output: Buffer

    def sizes(self) -> dict[str, Any]:
        return {"table": self.output.width}

    def rules(self) -> Rules:
        is_plain = self.table.bias is self.table.permutation is None
        yield is_plain, "an embedding table has a bias or a permutation"


@dataclass(frozen=True, eq=False)
class RopeTable(Op):
    """Write each token's cosines, then its sines, of position times frequency, times `scale`."""

    frequencies: Tensor
    scale: float
    output: Buffer
    axes: Indices | None = None
    """Multimodal rope: which of a token's three positions each frequency takes."""

    def sizes(self) -> dict[str, Any]:
        half = self.output.width // 2
        return {"frequencies": half, "output": 2 * half, "axes": (half, POSITION_AXES)}


@dataclass(frozen=True, eq=False)
class Normalize(Op):
    """`norm(input) * scale`, which replaces the output or is added to it. They may be one buffer.

    Only `columns` take part, as `groups` equal runs that each have statistics of their own.
    """

    norm: Norm
    input: Buffer
    output: Buffer
    adds: bool = False
    scale: float = 1
    columns: range | None = field(default=None, metadata={"native": False})
    groups: int = 1
    groups_share_norm: bool = False
    """The norm's weight is as wide as one group."""
    may_work_in_place = True

    @property
    def span(self) -> range:
        return range(self.input.width) if self.columns is None else self.columns

    @derived
    def first_column(self) -> int:
        return self.span.start

    @derived
    def group_width(self) -> int:
        return len(self.span) // self.groups

    def sizes(self) -> dict[str, Any]:
        width = self.group_width if self.groups_share_norm else len(self.span)
        return {"norm": width, "output": self.input.width}

    def rules(self) -> Rules:
        span = self.span
        fits = span.step == 1 and 0 <= span.start < span.stop <= self.input.width
        yield fits and self.groups > 0 and len(span) % self.groups == 0, "a norm's columns are odd"


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """`activation(segments @ norm(input) + bias)`, with the segments' results side by side.

    If `gated`, there are two segments, and the result is `activation(first) * second`. Times
    `scale`, it replaces the output, or is added to it or multiplied into it, as `combine` says.
    Native backends round the input of a segment of integer levels to int8, in blocks of 32 (W4A8).
    Where a block holds a huge activation, they round and multiply its remainder too.
    """

    segments: tuple[Segment, ...]
    input: Buffer
    output: Buffer
    norm: Norm | None = None
    activation: Activation = "none"
    gated: bool = False
    combine: Combine = "store"
    scale: float = 1
    first_column: int | None = None
    """Where the result starts, if it is only a part of the output."""

    @derived
    def segment_count(self) -> int:
        return len(self.segments)

    def sizes(self) -> dict[str, Any]:
        return {"segments": self.input.width, "norm": self.input.width}

    def rules(self) -> Rules:
        rows = [segment.rows for segment in self.segments]
        yield 0 < len(rows) <= MAX_SEGMENTS, f"a linear has {len(rows)} segments"
        if self.gated:
            kinds = {(segment.rows, segment.format.name) for segment in self.segments}
            yield len(rows) == 2 and len(kinds) == 1, "a gated linear needs two like segments"
        spare = self.output.width - (rows[0] if self.gated else sum(rows))
        fits = spare == 0 if self.first_column is None else 0 <= self.first_column <= spare
        yield fits, f"a linear's results do not fit {self.output}"


@dataclass(frozen=True, eq=False)
class Gate(Op):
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
    may_work_in_place = True

    def rules(self) -> Rules:
        width = self.output.width
        yield self.groups > 0 and width % self.groups == 0, "a gate's groups are unequal"
        widths = (2 * width,) if self.interleaved else (width, 2 * width)
        yield self.input.width in widths, "a gate's input has the wrong width"
        yield self.limit is None or self.limit > 0, "a gate's limit is not positive"


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """`activation` of equal runs of the input's columns, combined with the output.

    If it `broadcasts`, the one column at each start fills its run.
    """

    input: Buffer
    output: Buffer
    starts: Indices
    activation: Activation = "none"
    combine: Combine = "store"
    broadcasts: bool = False

    @derived
    def run(self) -> int:
        return self.output.width // len(self.starts)

    def sizes(self) -> dict[str, Any]:
        reach = 0 if self.broadcasts else self.run - 1
        return {"starts": (len(self.starts), self.input.width - reach)}

    def rules(self) -> Rules:
        yield len(self.starts) and self.output.width % len(self.starts) == 0, "runs are unequal"


@dataclass(frozen=True, eq=False)
class Scale(Op):
    """Multiply in place by `scale`, and equal runs of columns by an entry of `factors` each."""

    output: Buffer
    factors: Tensor | None = None
    scale: float = 1

    @derived
    def run(self) -> int:
        return self.output.width // (1 if self.factors is None else len(self.factors))

    def sizes(self) -> dict[str, Any]:
        return {"factors": self.output.width // self.run}

    def rules(self) -> Rules:
        yield self.run and self.output.width % self.run == 0, "runs are unequal"


@dataclass(frozen=True, eq=False)
class Routing(Record):
    """How a router's logits choose and weigh experts.

    A weight is `scale` times the expert's score, over the chosen ones' sum if `normalizes`. The
    `bias` is added to the scores, or to the logits, for the choice alone. The experts can form
    equal `groups`, of which only those with the best sums of their top two, or with the best top
    one, are open to the choice. Last, `expert_scales` multiply the weights.
    """

    chosen: int
    scoring: Scoring = "softmax"
    normalizes: bool = True
    scale: float = 1
    bias: Tensor | None = None
    groups: int = 1
    open_groups: int = 1
    groups_rank_by_best: bool = False
    biases_logits: bool = False
    expert_scales: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Route(Op):
    """Write the weights of each token's best experts, and then their indices, the best first."""

    logits: Buffer
    output: Buffer
    routing: Routing

    def sizes(self) -> dict[str, Any]:
        return {"routing": self.logits.width, "output": 2 * self.routing.chosen}

    def rules(self) -> Rules:
        rule = self.routing
        size, rest = divmod(self.logits.width, max(rule.groups, 1))
        are_sane = 0 < rule.open_groups <= rule.groups <= 16 and not rest and size < 2**20
        can_rank = rule.open_groups == rule.groups or size > 1
        yield are_sane and can_rank, "the groups of experts are unequal, or cannot be ranked"
        yield rule.chosen <= size * rule.open_groups, "more experts are chosen than there are"


@dataclass(frozen=True, eq=False)
class ExpertLinear(Op):
    """Multiply by each expert that `routes` names, with the results side by side.

    `experts` is a stack. A row of the input is one vector for them all, or one for each. Without
    `routes`, every token takes all the experts in order.
    """

    experts: Stack
    input: Buffer
    routes: Buffer | None
    output: Buffer

    @derived
    def chosen(self) -> int:
        return len(self.experts.data) if self.routes is None else self.routes.width // 2

    def sizes(self) -> dict[str, Any]:
        chosen, stack = self.chosen, self.experts
        return {"experts": stack.columns, "routes": 2 * chosen, "output": chosen * stack.rows}

    def rules(self) -> Rules:
        widths = self.experts.columns, self.chosen * self.experts.columns
        yield self.input.width in widths, "experts get a wrong width"


@dataclass(frozen=True, eq=False)
class Mix(Op):
    """The sum of the vectors in a row, each times any entry of `weights`, all times `scale`."""

    input: Buffer
    weights: Buffer | None
    output: Buffer
    adds: bool = False
    scale: float = 1

    def rules(self) -> Rules:
        parts, rest = divmod(self.input.width, self.output.width)
        has_weights = self.weights is None or parts <= self.weights.width
        yield rest == 0 and has_weights, "a mix lacks a weight for some part"


@dataclass(frozen=True, eq=False)
class RopeAppend(Op):
    """Rotate the queries of a qkv buffer in place, and append the rotated k, and v, to the cache.

    The norms come first, on each head. The first `angles.width` channels of a head rotate, each
    paired with the one half that far on, or if `interleaved` with its neighbour. Last, a token's
    queries are multiplied by its entry of `query_scales`.

    A backend may fuse it with an `Attention` that follows at once, and then leaves `qkv` as it was.
    """

    qkv: Buffer
    angles: Buffer | None
    heads: Heads
    layer: int
    interleaved: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    query_scales: Buffer | None = None

    def sizes(self) -> dict[str, Any]:
        norms = dict.fromkeys(["query_norm", "key_norm"], self.heads.dim)
        return norms | {"qkv": self.heads.qkv_width, "query_scales": 1}

    def rules(self) -> Rules:
        width = 0 if self.angles is None else self.angles.width
        yield width % 2 == 0 and width <= self.heads.dim, "the rotary width is odd, or too wide"


@dataclass(frozen=True, eq=False)
class Rotate(Op):
    """`RopeAppend`'s work on the queries, for `count` heads that start a row. Nothing is cached.

    The first `skipped` channels of a head take no part. If it `separates` interleaved pairs, they
    come out half the rotary width apart.
    """

    output: Buffer
    angles: Buffer | None
    count: int
    dim: int
    skipped: int = 0
    interleaved: bool = False
    separates: bool = False
    norm: Norm | None = None

    def sizes(self) -> dict[str, Any]:
        return {"norm": self.dim - self.skipped}

    def rules(self) -> Rules:
        width, rest = 0 if self.angles is None else self.angles.width, self.dim - self.skipped
        yield 0 < self.count * self.dim <= self.output.width, "the heads do not fit in their row"
        yield 0 < rest <= MAX_HEAD_DIM, "a head has too few or too many channels"
        yield width % 2 == 0 and width <= rest, "the rotary width is odd, or too wide"


@dataclass(frozen=True)
class BlockPattern(Record):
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
class Attention(Op):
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

    def sizes(self) -> dict[str, Any]:
        each_head = dict.fromkeys(["sinks", "slopes"], self.heads.queries)
        return each_head | {"output": self.heads.query_width}

    def rules(self) -> Rules:
        heads = self.heads
        least = heads.qkv_width if heads.grouped else heads.query_width
        yield self.queries.width >= least, "the queries' buffer is too narrow"
        yield self.window is None or self.window > 0, "a window is not positive"
        yield self.softcap is None or self.softcap > 0, "a soft cap is not positive"
        if self.blocks is not None:
            *counts, step, first = astuple(self.blocks)
            is_sane = 0 < min(counts) <= max(counts) < 2**24 and 0 <= first < 2**24
            is_sane = is_sane and 0 <= step * (first + heads.queries) < 2**24
            yield is_sane, f"{self.blocks} is out of range"


@dataclass(frozen=True)
class LatentHeads(Record):
    """MLA: all query heads share one key, of a latent and a rotary part.

    The cache has the latent as its keys and the rotary part as its values, as in Transformers.
    """

    queries: int
    latent_dim: int
    rope_dim: int

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        return 1, self.latent_dim, self.rope_dim

    def rules(self) -> Rules:
        yield min(astuple(self)) > 0, f"{self} is empty"
        yield self.latent_dim + self.rope_dim <= MAX_LATENT_KEY, f"{self} is too wide"


@dataclass(frozen=True, eq=False)
class LatentAppend(Op):
    """Append each row, a latent and then its rotary part, to the cache. It may change the row."""

    input: Buffer
    heads: LatentHeads
    layer: int

    def sizes(self) -> dict[str, Any]:
        return {"input": self.heads.latent_dim + self.heads.rope_dim}


@dataclass(frozen=True, eq=False)
class LatentAttention(Op):
    """Causal attention in the latent's space, where the latent is also the value.

    `absorbed` has each head's query of the latent. Each head of `queries` ends in its rotary part.
    A token's scores are multiplied by `scale`, and by its entry of `query_scales`.
    """

    absorbed: Buffer
    queries: Buffer
    output: Buffer
    heads: LatentHeads
    layer: int
    scale: float
    query_scales: Buffer | None = None

    def sizes(self) -> dict[str, Any]:
        width = self.heads.queries * self.heads.latent_dim
        return {"absorbed": width, "output": width, "query_scales": 1}

    def rules(self) -> Rules:
        dim, rest = divmod(self.queries.width, self.heads.queries)
        yield rest == 0 and dim >= self.heads.rope_dim, "the queries lack their rotary parts"


@dataclass(frozen=True, eq=False)
class CausalConv(Op):
    """`activation` of a depthwise convolution over time, of the columns from `first_column` on.

    The layer's state holds each sequence's last inputs. A token that the mask hides is zeros.
    """

    input: Buffer
    output: Buffer
    weight: Tensor
    """[channel, tap], with the newest token's tap last."""
    layer: int
    activation: Activation = "none"
    bias: Tensor | None = None
    first_column: int = 0

    @derived
    def taps(self) -> int:
        return self.weight.shape[-1]

    def sizes(self) -> dict[str, Any]:
        return {"weight": (self.output.width, self.taps), "bias": self.output.width}

    def rules(self) -> Rules:
        yield 0 < self.taps <= MAX_CONV_KERNEL, f"a convolution has {self.taps} taps"
        end = self.first_column + self.output.width
        yield end <= self.input.width, "a convolution has too few channels"


@dataclass(frozen=True)
class DeltaHeads(Record):
    """Neighbouring value heads share a query and a key."""

    keys: int
    values: int
    key_dim: int
    value_dim: int

    @property
    def value_width(self) -> int:
        return self.values * self.value_dim

    @property
    def qkv_width(self) -> int:
        return 2 * self.keys * self.key_dim + self.value_width

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.values, self.key_dim, self.value_dim

    def rules(self) -> Rules:
        yield min(astuple(self)) > 0, f"{self} is empty"
        yield self.values % self.keys == 0, f"{self} makes unequal groups"


@dataclass(frozen=True, eq=False)
class DeltaRule(Op):
    """The gated delta rule, on the layer's [key_dim, value_dim] matrix S for each value head.

    With q and k scaled to length 1, each token does `S *= exp(-exp(a_log) * softplus(a + dt_bias))`
    and `S += outer(k, sigmoid(b) * (v - k @ S))`, and gives `q @ S / sqrt(key_dim)`. A row of
    `gates` is b|a, which counts as zeros for a token that the mask hides.

    `a` and `dt_bias` have an entry for each head, or for each of its rows of S (Kimi's KDA). With a
    `lowest_decay`, the exponent is `lowest_decay * sigmoid(exp(a_log) * (a + dt_bias))` instead.
    `beta_scale` multiplies sigmoid(b).
    """

    qkv: Buffer
    gates: Buffer
    output: Buffer
    heads: DeltaHeads
    a_log: Tensor
    dt_bias: Tensor
    layer: int
    beta_scale: float = 1
    lowest_decay: float | None = None

    @derived
    def decays_rows(self) -> bool:
        return len(self.dt_bias) != self.heads.values

    def sizes(self) -> dict[str, Any]:
        heads = self.heads
        decays = heads.values * (heads.key_dim if self.decays_rows else 1)
        widths = {"qkv": heads.qkv_width, "gates": heads.values + decays}
        return widths | {"output": heads.value_width, "a_log": heads.values, "dt_bias": decays}


@dataclass(frozen=True)
class ScanHeads(Record):
    """Neighbouring heads form `groups`, which each share a B and a C."""

    count: int
    groups: int
    dim: int
    state_dim: int

    @property
    def width(self) -> int:
        return self.count * self.dim

    @property
    def xbc_width(self) -> int:
        return self.width + 2 * self.groups * self.state_dim

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.count, self.dim, self.state_dim

    def rules(self) -> Rules:
        yield min(astuple(self)) > 0, f"{self} is empty"
        yield self.count % self.groups == 0, f"{self} makes unequal groups"


@dataclass(frozen=True, eq=False)
class SelectiveScan(Op):
    """Mamba-2, on the layer's [dim, state_dim] matrix S for each head.

    A row of `xbc` is x|B|C, and a row of `steps` ends in each head's dt. With `d = softplus(dt +
    dt_bias)`, each token does `S = S * exp(-exp(a_log) * d) + outer(d * x, B)`, and gives
    `S @ C + skip * x`. For a token that the mask hides, x and dt count as zeros, and so does C.
    """

    xbc: Buffer
    steps: Buffer
    output: Buffer
    heads: ScanHeads
    a_log: Tensor
    dt_bias: Tensor
    skip: Tensor
    layer: int

    def sizes(self) -> dict[str, Any]:
        each_head = dict.fromkeys(["a_log", "dt_bias", "skip"], self.heads.count)
        return each_head | {"xbc": self.heads.xbc_width, "output": self.heads.width}

    def rules(self) -> Rules:
        yield self.steps.width >= self.heads.count, "some heads have no time step"


@dataclass(frozen=True, eq=False)
class Sample(Op):
    """Choose a token from each row of `logits`, which it overwrites.

    The logits are rounded to `precision`, `mask` is added, and the penalties apply to the tokens in
    `counts`: how often each was generated, plus a half if the prompt has it. At a temperature of 0,
    the first of the best is chosen. Otherwise top-k, top-p and min-p apply in turn, and keep ties.
    The draw is a hash of the seed and the number of draws, on the cumulative sum in token order.

    The token is counted, as is the draw. It goes to `output`, and to the step's ids if it has any.
    Where there is none, `output` gets NOT_A_NUMBER or NOTHING_ALLOWED, and the ids get 0.
    """

    logits: Buffer
    settings: Buffer
    """A column for each of SAMPLING_SETTINGS."""
    output: Buffer
    counts: Buffer | None = None
    mask: Buffer | None = None
    precision: Precision = "float32"

    def sizes(self) -> dict[str, Any]:
        each_token = dict.fromkeys(["counts", "mask"], self.logits.width)
        return each_token | {"settings": len(SAMPLING_SETTINGS), "output": 1}

    def rules(self) -> Rules:
        yield self.logits.width <= 2**24, "a float cannot hold every token's id"


@dataclass(frozen=True, eq=False)
class Call(Op):
    """`function(input) * scale`, which replaces the output or is added to it.

    Python runs it, so only a `SplitPlan` takes one. The function may overwrite its input.
    """

    function: Callable[[Tensor], Tensor]
    input: Buffer
    output: Buffer
    adds: bool = False
    scale: float = 1


def buffers_of(op: Op) -> list[Buffer]:
    return [value for value in vars(op).values() if isinstance(value, Buffer)]


def segments_of(op: Op) -> list[Segment]:
    fields = (value if isinstance(value, tuple) else [value] for value in vars(op).values())
    return [each for values in fields for each in values if isinstance(each, Segment)]


NATIVE_OPS: tuple[Any, ...] = tuple(op for op in Op.__subclasses__() if op is not Call)
"""In the order of the C++ enum."""
