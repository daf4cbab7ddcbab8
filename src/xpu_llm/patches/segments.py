"""The weights of modules, as the segments that ops read."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..backends.ops import Segment
from ..mixins import original_class
from ..quant import LowBitEmbedding, LowBitLinear, PackedExperts, PackedWeight
from ..quant.formats import PLAIN_FORMATS
from .spec import NotFusable


def _floats(weight: Tensor, transposed: bool) -> Segment:
    if type(weight) is not nn.Parameter or weight.dtype not in PLAIN_FORMATS:
        raise NotFusable(f"the kernels cannot read a {weight.dtype} {type(weight).__name__}")
    data = weight.detach().mT if transposed else weight.detach()
    return Segment(data, PLAIN_FORMATS[weight.dtype], data.shape[-2], data.shape[-1])


def _with_bias(segment: Segment, bias: Tensor | None) -> Segment:
    return segment if bias is None else replace(segment, bias=bias.detach())


def weights_of(module: Any, transposed: bool = False) -> Segment:
    """Its `weight` and `bias`, whatever its forward does with them."""
    weight = module.weight
    is_packed = isinstance(weight, PackedWeight) and weight.transposed == transposed
    segment = weight.matrix.segment() if is_packed else _floats(weight, transposed)
    return _with_bias(segment, getattr(module, "bias", None))


def linear(module: Any) -> Segment:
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
    weight, transposed = getattr(module, name), getattr(module, "is_transposed", False)
    if isinstance(weight, PackedExperts) and weight.transposed == transposed:
        segment = weight.matrix.segment()
    else:
        segment = _floats(weight, transposed)
    return _with_bias(segment, getattr(module, f"{name}_bias", None))
