"""How a family describes its decoder, in terms that the plan builder knows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..backends.ops import (
    Activation,
    BlockPattern,
    DeltaHeads,
    Heads,
    LatentHeads,
    Norm,
    Routing,
    ScanHeads,
)


class NotFusable(Exception):
    """The fused tier cannot run this model or layer. The message says why."""


@dataclass(frozen=True)
class Rope:
    """A rotary module like Transformers' own, and how attention applies its angles."""

    module: nn.Module
    layer_type: str | None = None
    """For a module that has frequencies for each type of layer."""
    interleaved: bool = False
    """Neighbouring channels make a pair, and not those half the rotary width apart."""
    repeats_each_angle: bool = False
    """The module gives its cosines as a a b b, and not as a b a b."""
    takes_cache: bool = False
    """The module's forward has the cache as its third argument."""
    multimodal: bool = False
    """A token has a position in time, height and width, and each frequency takes one of them."""


@dataclass(frozen=True)
class AttentionSpec:
    """`ops.RopeAppend` and `ops.Attention` say what the fields do."""

    qkv: tuple[nn.Module, ...]
    """Three linears, or one that holds them all."""
    output: nn.Module
    heads: Heads
    scale: float
    rope: Rope | None = None
    query_norm: Norm | tuple[Norm, ...] | None = None
    """Over each head or all together, by its weight's shape. A tuple has one for each head."""
    key_norm: Norm | tuple[Norm, ...] | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    slopes: Tensor | None = None
    blocks: BlockPattern | None = None
    causal: bool = True
    gated: bool = False
    """Each query head is followed by as many gates, whose sigmoid multiplies its output."""
    gate: nn.Module | None = None
    """A linear of its own for such gates, with a row for each channel or for each head."""
    value_norm: Norm | None = None
    """Over each head."""
    norms_follow_rope: bool = False
    qkv_scales: tuple[float, float, float] = (1, 1, 1)
    scales_queries: bool = True
    """Whether the family's `query_scales` apply here."""
    shared_from: int | None = None
    """The earlier layer whose keys and values it reads. `qkv` then gives only queries."""


@dataclass(frozen=True)
class SparseAttentionSpec:
    """A query sees the best groups of neighbouring keys, and its own unfinished group.

    A group's score is the sum of `relu(query @ key)` over the indexer's heads. Its key is the norm
    of its tokens' mean, rotated as its first token is.
    """

    attention: AttentionSpec
    indexer: nn.Module
    """Gives each head's query, and then one key."""
    dim: int
    query_norm: Norm
    key_norm: Norm
    group_size: int
    chosen: int
    """How many groups."""


@dataclass(frozen=True)
class LatentAttentionSpec:
    """MLA. The cache holds the latent, and `expansion` is absorbed into queries and outputs."""

    queries: nn.Module
    """Each head has the channels that meet the latent, and then its rotary ones."""
    compression: nn.Module
    """Gives the latent, and then the rotary part of the key."""
    latent_norm: Norm
    expansion: nn.Module
    """From the latent to each head's key and then its value."""
    output: nn.Module
    heads: LatentHeads
    scale: float
    rope: Rope | None = None
    separates_pairs: bool = False
    """An interleaved rope leaves its pairs half the rotary width apart."""
    query_compression: nn.Module | None = None
    """A linear before `queries`, with `query_norm` between them."""
    query_norm: Norm | None = None
    gate: nn.Module | None = None


@dataclass(frozen=True)
class DeltaNetSpec:
    """A gated delta net. `ops.CausalConv` and `ops.DeltaRule` say what the fields do."""

    qkvz: tuple[nn.Module | tuple[nn.Module, nn.Module], ...]
    """Linears that give the queries, keys, values and output gates."""
    ba: tuple[nn.Module | tuple[nn.Module, nn.Module], ...]
    """A pair is two linears, one after the other."""
    output: nn.Module
    heads: DeltaHeads
    conv_weight: Tensor
    activation: Activation
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    """Of each head's output, which the `gate_activation` of its gates then multiplies."""
    grouped: bool = False
    """The linears give all that belongs to each key head in turn."""
    gate_activation: Activation = "silu"
    beta_scale: float = 1
    lowest_decay: float | None = None


@dataclass(frozen=True)
class MambaSpec:
    """Mamba-2. `ops.CausalConv` and `ops.SelectiveScan` say what the fields do."""

    input: nn.Module
    """Gives the output gates, x, B, C and dt."""
    output: nn.Module
    heads: ScanHeads
    conv_weight: Tensor
    conv_bias: Tensor | None
    activation: Activation
    a_log: Tensor
    dt_bias: Tensor
    skip: Tensor
    norm: Norm | None = None
    """Over each of `norm_groups` runs of the output, after the SiLU of its gates multiplies it."""
    norm_groups: int = 1
    norm_precedes_gate: bool = False
    input_scale: float = 1
    input_scales: Tensor | None = None
    """For each row of `input`."""


@dataclass(frozen=True)
class ShortConvSpec:
    """`output(C * conv(B * x))`, where `input` gives B, C and x."""

    input: nn.Module
    output: nn.Module
    conv_weight: Tensor


@dataclass(frozen=True)
class Gating:
    """`activation(gate) * (up + up_offset)`, where one linear gives both. See `ops.Gate`."""

    activation: Activation
    interleaved: bool = False
    limit: float | None = None
    up_offset: float = 0


@dataclass(frozen=True)
class MlpSpec:
    inputs: tuple[nn.Module, ...]
    """Gate and up, up alone, or with a `Gating` one linear that holds both."""
    activation: Activation | Gating
    output: nn.Module
    gate_scale: float = 1
    """Before the activation."""


@dataclass(frozen=True)
class SparseMlpSpec:
    """Each gate keeps only its excess over the row's mean plus this many standard `deviations`."""

    mlp: MlpSpec
    deviations: float


@dataclass(frozen=True)
class LaurelSpec:
    """`x + norm(right(left(x)))`"""

    left: nn.Module
    right: nn.Module
    norm: Norm


@dataclass(frozen=True)
class NGramSpec:
    """`y + silu(conv(conv_norm(y)))`, where y is an embedding's value, gated for each stream.

    The gate is the sigmoid of the signed root of the score between that stream and its key.
    """

    embedding: nn.Module
    """Given a row of ids and no cache. `Family.layer_inputs` gives it the ids."""
    context: int
    """How many earlier ids it reads."""
    padding_id: int
    """Stands in for ids before the start, and for those that the mask hides."""
    keys: nn.Module
    value: nn.Module
    key_norm: Norm
    query_norm: Norm
    conv_norm: Norm
    conv_weight: Tensor
    dilation: int


@dataclass(frozen=True)
class LayerInputSpec:
    """`output(activation(gate(x)) * p)`, where p is this layer's run of `Family.layer_inputs`."""

    gate: nn.Module
    activation: Activation
    output: nn.Module
    runs: int
    """How many there are, one for each layer."""
    index: int


@dataclass(frozen=True)
class ExpertsSpec:
    router: nn.Module
    """Its `weight`, and its `bias` if it has one, give the logits."""
    routing: Routing
    experts: Any
    """With the stacks of Transformers' experts: `gate_up_proj` or `up_proj`, and `down_proj`."""
    gating: Gating
    shared: MlpSpec | None = None
    shared_gate: nn.Module | None = None
    """A linear of one row, whose sigmoid multiplies the shared expert's output."""
    latent: tuple[nn.Module, nn.Module] | None = None
    """Linears before and after the routed experts."""
    router_norm: Norm | None = None
    """The router reads the residual stream through this, instead of through the block's norm."""
    router_scale: float = 1
    weighs_inputs: bool = False
    """The router's weights multiply each expert's input, instead of its output."""


@dataclass(frozen=True)
class CallSpec:
    """A module that Python calls. It has no state, and treats each token by itself."""

    module: nn.Module


@dataclass(frozen=True)
class SumSpec:
    """The sum of blocks that each read the residual stream. The block around it has no `norm`."""

    blocks: tuple["Block", ...]


@dataclass(frozen=True)
class HyperConnection:
    """With y the norm of each stream, a block reads the mean of `y * sigmoid(up(silu(down(y))))`.

    Each stream gains its result, times `2 * sigmoid(injection(y))`. What `down` and `injection`
    give is first divided by the number of streams.
    """

    norm: Norm
    down: nn.Module
    up: nn.Module
    injection: nn.Module | None


@dataclass(frozen=True)
class AltUp:
    """Each stream gains a mix of them all, and a block reads the `active` one.

    Each then gains what the block changed, times `1 + correction(r)`, where r is the tanh of
    `router_scale * router(norm(result))`. The mix is `prediction(r)`, of the active stream's r.
    """

    active: int
    norm: Norm
    router: nn.Module
    router_scale: float
    prediction: nn.Module
    correction: nn.Module


@dataclass(frozen=True)
class Tap:
    """A block reads one stream, times `scales` for its channels, and adds to the `targets`."""

    source: int
    scales: Tensor | None
    targets: range


Connection = HyperConnection | AltUp | Tap


@dataclass(frozen=True)
class Streams:
    """A residual of several vectors side by side, which blocks meet through their `connection`.

    They start as copies of the embedding. A `mixer` reads them in the end, or else their mean does.
    """

    count: int
    mixer: HyperConnection | None = None
    projections: tuple[nn.Module, ...] = ()
    """For all streams but the first, whose magnitude they then take."""
    final_projections: tuple[nn.Module, ...] = ()
    """The same, before the mean."""
    least_magnitude: float = 0
    """A smaller projection is scaled as if it had this one."""
    stacked: bool = False
    """The model's layers pass them as [stream, batch, token, channel]."""


Recurrent = DeltaNetSpec | MambaSpec | ShortConvSpec
Mixer = AttentionSpec | SparseAttentionSpec | LatentAttentionSpec | Recurrent
FeedForward = MlpSpec | SparseMlpSpec | ExpertsSpec | LaurelSpec | LayerInputSpec | CallSpec


@dataclass(frozen=True)
class Block:
    body: "Mixer | FeedForward | NGramSpec | SumSpec | BlockList"
    """A `BlockList` needs a `connection`, and its result is its last x."""
    norm: Norm | None = None
    output_norm: Norm | None = None
    scale: float = 1
    connection: Connection | None = None
    """What it reads of the family's `streams`, and how its result goes back into them."""
    sum_scale: float = 1
    """Multiplies x, once the result has been added."""


@dataclass(frozen=True)
class BlockList:
    """A layer. For each block in turn: x += residual_scale * scale * output_norm(body(norm(x)))"""

    blocks: tuple[Block, ...]
    residual_scale: float = 1
    parallel: bool = False
    """All blocks read the layer's input."""
    norms_follow_sums: bool = False
    """x = output_norm(x + body(norm(x)))"""
    output_scale: Tensor | None = None
    """One value, which multiplies x in the end."""


def _bodies(blocks: tuple[Block, ...]) -> Iterator[Any]:
    for body in (block.body for block in blocks):
        if isinstance(body, SparseAttentionSpec):
            yield body.attention
        yield from _bodies(body.blocks) if isinstance(body, SumSpec | BlockList) else [body]


def bodies_of(layer: BlockList, kind: Any) -> list[Any]:
    return [body for body in _bodies(layer.blocks) if isinstance(body, kind)]


def attention_in(layer: BlockList) -> AttentionSpec | LatentAttentionSpec | None:
    return next(iter(bodies_of(layer, AttentionSpec | LatentAttentionSpec)), None)


def rope_in(layer: BlockList) -> Rope | None:
    return getattr(attention_in(layer), "rope", None)


@dataclass(frozen=True)
class LayerSpec:
    """The usual `BlockList`: attention or a recurrent block, and then the MLP."""

    attention: Mixer
    mlp: MlpSpec | ExpertsSpec | CallSpec
    attention_norm: Norm | None = None
    mlp_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    residual_scale: float = 1
    parallel: bool = False
    norms_follow_sums: bool = False


def as_blocks(layer: LayerSpec | BlockList) -> BlockList:
    if isinstance(layer, BlockList):
        return layer
    blocks = (
        Block(layer.attention, layer.attention_norm, layer.attention_output_norm),
        Block(layer.mlp, layer.mlp_norm, layer.mlp_output_norm),
    )
    return BlockList(blocks, layer.residual_scale, layer.parallel, layer.norms_follow_sums)


@dataclass(frozen=True)
class Family:
    """How to read one model type. The strings name children of its decoder."""

    read_layer: Callable[[Any, Any, int], LayerSpec | BlockList | None]
    """Given a layer, the decoder and the layer's index. None leaves the layer to Transformers."""
    layers: str = "layers"
    final_norm: str = "norm"
    """Empty if there is none."""
    norm_weight_offset: float = 0
    """Of the final norm."""
    output_projection: str | None = None
    """A linear after the final norm."""
    first_states: Callable[[Any, Tensor, Tensor], Tensor] | None = None
    """The first layer's input, given the decoder, the embedded tokens and their positions."""
    query_scales: Callable[[Any, Tensor], Tensor] | None = None
    """What multiplies each token's queries, given the decoder and the positions."""
    finish_logits: Callable[[Any, Tensor], Tensor] | None = None
    """All that follows the head, given the model and logits that it may overwrite."""
    positions_follow_mask: bool = False
    """Without `position_ids`, padding takes no position."""
    padding_position: int | None = None
    """What padding then gets, if not the position before it."""
    by_layer: bool = False
    """The decoder's own forward always runs, and calls the fused layers one at a time."""
    owner_adds_nothing: bool = False
    """For text tokens, a vision-language model around this decoder only applies its head."""
    layer_inputs: Callable[[Any, Tensor | None, Tensor, Tensor | None], Tensor] | None = None
    """What `LayerInputSpec`s or `NGramSpec`s read, given the decoder, the ids, the embeddings and
    the call's `layer_inputs_argument`."""
    places_are_cache_indices: bool = False
    """`query_scales` get each token's index in the cache, whatever its position is."""
    keeps_last_states: bool = False
    """The decoder may return only the states of the last `logits_to_keep` tokens."""
    owner_ids: Callable[[Any, Tensor], Tensor] | None = None
    """The ids that the model around this decoder embeds, given that model and its own."""
    owner_masks_are_causal: Callable[[Any, dict[str, Any]], bool] | None = None
    """Given a vision-language model and its call, whether its masks are the decoder's own."""
    scale_embeddings: Callable[[Any, Tensor], Tensor] | None = None
    """Like `first_states`, for what is not done to `inputs_embeds`. It gets no positions."""
    layer_inputs_argument: str = "per_layer_inputs"
    streams: Callable[[Any], Streams] | None = None
    """Given the decoder."""
    owner_embeddings: Callable[[Any, Tensor, Tensor], Tensor] | None = None
    """What the model around this decoder makes of them, given that model, the ids and them."""
    ties_last_states: bool = True
    """Unless the config says otherwise, `hidden_states` end in the decoder's output."""
    owner_steps_plainly: bool = False
    """Where Transformers overrides a model's `prepare_inputs_for_generation`, only the prompt gets
    other inputs."""
