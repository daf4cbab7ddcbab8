"""What recognition finds: names and options, from which a layer is read as a family file would."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...backends.ops import Norm, NormKind
from ...families.reading import required_norm
from ...families.spec import Block, BlockList, SumSpec

Reader = Callable[[Any, Any, int], Any]
"""Gives a block's body from its module, the decoder and the layer's index. It can be pickled."""


@dataclass(frozen=True)
class NormRecipe:
    name: str
    kind: NormKind
    weight_offset: float

    def read(self, parent: Any) -> Norm:
        norm = required_norm(getattr(parent, self.name))
        return replace(norm, kind=self.kind, weight_offset=self.weight_offset)


@dataclass(frozen=True)
class BlockRecipe:
    name: str
    reader: Reader
    norm: NormRecipe | None
    output_norm: NormRecipe | None

    def read(self, layer: Any, decoder: Any, index: int) -> Block:
        before, after = (
            each.read(layer) if each else None for each in (self.norm, self.output_norm)
        )
        return Block(self.reader(getattr(layer, self.name), decoder, index), before, after)


LayerRecipe = list[list[BlockRecipe]]
"""The blocks in each inner list read the same residual stream."""


def read_layer(recipes: list[LayerRecipe], layer: Any, decoder: Any, index: int) -> BlockList:
    groups = [tuple(each.read(layer, decoder, index) for each in group) for group in recipes[index]]
    blocks = tuple(group[0] if len(group) == 1 else Block(SumSpec(group)) for group in groups)
    return BlockList(
        blocks, getattr(layer, "residual_multiplier", getattr(layer, "residual_scale", 1))
    )


def finish_logits(model: Any, logits: Tensor) -> Tensor:
    """By the usual names. The self-check tells whether they mean the same here."""
    config = model.config.get_text_config()
    if scale := getattr(model, "logit_scale", None):
        logits.mul_(scale)
    if divisor := getattr(config, "logits_scaling", None):
        logits.div_(divisor)
    if cap := getattr(config, "final_logit_softcapping", None):
        logits.div_(cap).tanh_().mul_(cap)
    return logits
