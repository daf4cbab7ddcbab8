"""What `register_family` takes, and the readers that fill it. docs/models.md has an example."""

from ..backends.ops import BlockPattern, DeltaHeads, Heads, Norm, Routing
from .llama import LlamaLayer
from .reading import (
    activation_of,
    attention_of,
    experts_of,
    mlp_of,
    norm_of,
    rope_of,
    window_of,
)
from .registry import register_family
from .spec import (
    AttentionSpec,
    Block,
    BlockList,
    CallSpec,
    DeltaNetSpec,
    ExpertsSpec,
    Family,
    Gating,
    LayerSpec,
    MlpSpec,
    NotFusable,
    Rope,
)

__all__ = [
    "AttentionSpec",
    "Block",
    "BlockList",
    "BlockPattern",
    "CallSpec",
    "DeltaHeads",
    "DeltaNetSpec",
    "ExpertsSpec",
    "Family",
    "Gating",
    "Heads",
    "LayerSpec",
    "LlamaLayer",
    "MlpSpec",
    "Norm",
    "NotFusable",
    "Rope",
    "Routing",
    "activation_of",
    "attention_of",
    "experts_of",
    "mlp_of",
    "norm_of",
    "register_family",
    "rope_of",
    "window_of",
]
