"""The weights of modules, as the segments that ops read."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..backends.ops import Segment
from ..families.spec import NotFusable
from ..mixins import original_class
from ..quant import LowBitEmbedding, LowBitLinear, PackedWeight
from ..quant.formats import PLAIN_FORMATS
from ..quant.mixtures import stacks_of
from . import adapters


def _segment(weight: Tensor, bias: Tensor | None, transposed: bool) -> Segment:
    """Of one matrix, or of a stack of them."""
    if isinstance(weight, PackedWeight) and weight.transposed == transposed:
        segment = weight.matrix.segment()
    elif type(weight) is nn.Parameter and weight.dtype in PLAIN_FORMATS:
        data = weight.detach().mT if transposed else weight.detach()
        segment = Segment(data, PLAIN_FORMATS[weight.dtype], data.shape[-2], data.shape[-1])
    else:
        raise NotFusable(f"the kernels cannot read a {weight.dtype} {type(weight).__name__}")
    return segment if bias is None else replace(segment, bias=bias.detach())


def weights_of(module: Any, transposed: bool = False) -> Segment:
    """Its `weight` and `bias`, whatever its forward does with them."""
    adapters.refuse(module)
    return _segment(module.weight, getattr(module, "bias", None), transposed)


def linear(module: Any) -> Segment:
    """Without its LoRA adapters, which `adapters.low_rank_terms` gives."""
    return plain_linear(module.base_layer if adapters.is_lora(module) else module)


def plain_linear(module: Any) -> Segment:
    adapters.refuse(module)
    kind = original_class(module)
    # Falcon's only adds its bias in a step of its own.
    if kind not in (nn.Linear, LowBitLinear, Conv1D) and kind.__name__ != "FalconLinear":
        raise NotFusable(f"a {kind.__name__} stands in for a plain Linear")
    return weights_of(module, transposed=kind is Conv1D)


def table(module: Any) -> Segment | None:
    """None unless a lookup is all that the embedding does."""
    is_plain = type(module) in (nn.Embedding, LowBitEmbedding) and module.max_norm is None
    return weights_of(module) if is_plain else None


def experts(module: Any, name: str) -> Segment:
    adapters.refuse(module)
    stacking = stacks_of(module).get(name)
    transposed = stacking.transposed if stacking else getattr(module, "is_transposed", False)
    return _segment(getattr(module, name), getattr(module, f"{name}_bias", None), transposed)
