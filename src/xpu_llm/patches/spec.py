"""How a family describes its decoder, in terms that the plan builder knows."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from ..backends.ops import Activation, Heads, Norm


class NotFusable(Exception):
    """The fused tier cannot run this model. The message says why."""


@dataclass(frozen=True)
class LayerSpec:
    """x += attention(norm(x)); x += mlp(norm(x))"""

    attention_norm: Norm
    qkv: tuple[nn.Module, ...]
    heads: Heads
    scale: float
    attention_output: nn.Module
    mlp_norm: Norm
    mlp_input: tuple[nn.Module, ...]
    """Gate and up, or up alone."""
    activation: Activation
    mlp_output: nn.Module
    window: int | None = None


@dataclass(frozen=True)
class DecoderSpec:
    embedding: nn.Embedding
    rotary: nn.Module
    layers: dict[nn.Module, LayerSpec]
    final_norm: tuple[nn.Module, Norm]


@dataclass(frozen=True)
class Family:
    read: Callable[[nn.Module], DecoderSpec]
    merges: dict[str, tuple[str, ...]]
    """Each merged linear's name, and the names of the siblings that make it up."""


_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}


def activation_of(module: nn.Module) -> Activation:
    name = type(module).__name__
    if name not in _ACTIVATIONS:
        raise NotFusable(f"the kernels have no {name}")
    return _ACTIVATIONS[name]
