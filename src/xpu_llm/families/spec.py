"""How a family describes its decoder, in terms that the plan builder knows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..backends.ops import Activation, BlockPattern, DeltaHeads, Heads, Norm, Routing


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


@dataclass(frozen=True)
class DeltaNetSpec:
    """A gated delta net. `ops.CausalConv` and `ops.DeltaRule` say what the fields do."""

    qkvz: tuple[nn.Module, ...]
    """Linears that give the queries, keys, values and output gates."""
    ba: tuple[nn.Module, ...]
    output: nn.Module
    heads: DeltaHeads
    conv_weight: Tensor
    activation: Activation
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    """Of each head's output, which the SiLU of its gates then multiplies."""
    grouped: bool = False
    """The linears give all that belongs to each key head in turn."""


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


@dataclass(frozen=True)
class ExpertsSpec:
    router: nn.Module
    """Its `weight`, and its `bias` if it has one, give the logits."""
    routing: Routing
    experts: nn.Module
    """With `gate_up_proj` and `down_proj` stacks, as Transformers' experts have."""
    gating: Gating
    shared: MlpSpec | None = None
    shared_gate: nn.Module | None = None
    """A linear of one row, whose sigmoid multiplies the shared expert's output."""


@dataclass(frozen=True)
class CallSpec:
    """A module that Python calls. It has no state, and treats each token by itself."""

    module: nn.Module


Mixer = AttentionSpec | DeltaNetSpec


@dataclass(frozen=True)
class Block:
    body: Mixer | MlpSpec | ExpertsSpec | CallSpec
    norm: Norm | None = None
    output_norm: Norm | None = None


@dataclass(frozen=True)
class BlockList:
    """A layer. For each block in turn: x += residual_scale * output_norm(body(norm(x)))"""

    blocks: tuple[Block, ...]
    residual_scale: float = 1
    parallel: bool = False
    """All blocks read the layer's input."""
    norms_follow_sums: bool = False
    """x = output_norm(x + body(norm(x)))"""


def bodies_of(layer: BlockList, kind: Any) -> list[Any]:
    return [block.body for block in layer.blocks if isinstance(block.body, kind)]


def mixer_of(layer: BlockList) -> Mixer:
    """The block that has the layer's state."""
    mixers = bodies_of(layer, Mixer)
    if len(mixers) != 1:
        raise NotFusable(f"a layer has {len(mixers)} blocks with state, and the cache has one")
    return mixers[0]


def rope_in(layer: BlockList) -> Rope | None:
    return getattr(mixer_of(layer), "rope", None)


@dataclass(frozen=True)
class LayerSpec:
    """The usual `BlockList`: attention, and then the MLP."""

    attention: AttentionSpec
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
