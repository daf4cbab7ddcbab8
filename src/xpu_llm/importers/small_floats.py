"""FP8, MXFP4 and NVFP4, whose codes every writer lays out alike."""

import torch
from torch import Tensor

from .layout import Layout, count, take_per_block, unpacked
from .quantized import Quantized, Reader
from .stored import FLOATS, Layer

MX_BLOCK, NV_BLOCK = (1, 32), (1, 16)

_FP8_FORMATS = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}
# The bits that are all set in an infinity or a NaN.
_NOT_FINITE = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_BYTES = (torch.uint8,)


def _as_scales(stored: Tensor) -> Tensor:
    return stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored


def read_fp8(layer: Layer, part: str, block: tuple[int, int], divides: bool = False) -> Reader:
    weight = layer.take("weight", tuple(_FP8_FORMATS), layer.shape)
    scales = _as_scales(take_per_block(layer, part, FLOATS + _EXPONENTS, block))
    kind, mask = _FP8_FORMATS[weight.dtype], _NOT_FINITE[weight.dtype]

    def codes(rows: slice) -> Tensor:
        some = weight[rows].view(torch.uint8)
        if (some & mask).max() == mask:
            raise layer.damaged("weight", "holds a value that is not finite")
        return some

    return lambda: Quantized(kind, 8, codes, block, 1 / scales.float() if divides else scales)


def _mxfp4(layer: Layer, pairs: Tensor, part: str) -> Reader:
    scales, columns = _as_scales(take_per_block(layer, part, _EXPONENTS, MX_BLOCK)), layer.shape[1]
    return lambda: Quantized("mxfp4", 4, lambda r: unpacked(pairs[r], 4, columns), MX_BLOCK, scales)


def _pairs(layer: Layer, part: str) -> Tensor:
    return layer.take(part, _BYTES, (layer.shape[0], count(layer.shape[1], 2)))


def read_mxfp4(layer: Layer) -> Reader:
    return _mxfp4(layer, _pairs(layer, "weight_packed"), "weight_scale")


def read_nvfp4(
    layer: Layer, part: str = "weight_packed", global_part: str = "weight_global_scale"
) -> Reader:
    """compressed-tensors divides by its global scale. ModelOpt multiplies by `weight_scale_2`."""
    pairs, columns = _pairs(layer, part), layer.shape[1]
    scales = take_per_block(layer, "weight_scale", (torch.float8_e4m3fn,), NV_BLOCK)
    whole = layer.take(global_part, FLOATS, (), (1,), (1, 1))

    def read() -> Quantized:
        if scales.view(torch.uint8).max() > 128:
            raise layer.damaged("weight_scale", "holds a negative scale")
        found = Quantized("nvfp4", 4, lambda r: unpacked(pairs[r], 4, columns), NV_BLOCK, scales)
        found.column_scale = whole.float() ** (-1 if global_part == "weight_global_scale" else 1)
        return found

    return read


class Mxfp4(Layout):
    """The experts of gpt-oss."""

    markers = ("blocks",)
    keys = ""

    def read(self, layer: Layer) -> Reader:
        # These have outputs first, though the model's parameters do not.
        layer.is_turned = False
        (rows, columns), width = layer.shape, MX_BLOCK[1]
        blocks = layer.take("blocks", _BYTES, (rows, count(columns, width), width // 2))
        return _mxfp4(layer, blocks.flatten(1), "scales")
