"""How a family describes its decoder, in terms that the plan builder knows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..backends.ops import Activation, BlockPattern, Heads, Norm, Routing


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
class LayerSpec:
    """For attention and then the MLP: x += residual_scale * output_norm(block(norm(x)))"""

    attention: AttentionSpec
    mlp: MlpSpec | ExpertsSpec
    attention_norm: Norm | None = None
    mlp_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    residual_scale: float = 1
    parallel: bool = False
    """Both blocks read the layer's input."""
    norms_follow_sums: bool = False
    """x = output_norm(x + block(norm(x)))"""


@dataclass(frozen=True)
class Family:
    """How to read one model type. The strings name children of its decoder."""

    read_layer: Callable[[Any, Any, int], LayerSpec | None]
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
