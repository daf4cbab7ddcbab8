"""compressed-tensors, which LLM Compressor writes: groups of modules, each with a scheme."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ..checkpoints.repository import Entries
from .known_keys import check_keys
from .layout import (
    FLOATS_ONLY,
    INDICES,
    WORDS,
    Layout,
    block_size,
    column_order,
    count,
    group_size,
    matches,
    take_per_block,
    unpacked,
)
from .quantized import INTEGERS, Quantized, Reader
from .small_floats import MX_BLOCK, NV_BLOCK, read_fp8, read_mxfp4, read_nvfp4
from .stored import FLOATS, Layer

_FORMATS = (
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
# These leave the format to each group, or quantize no weight.
_OTHER_FORMATS = ("mixed-precision", "dense")
_SMALL_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2)
_GROUP_KEYS = "targets weights input_activations output_activations format"
_WEIGHT_KEYS = """
    num_bits type symmetric strategy group_size block_structure actorder dynamic zp_dtype observer
    observer_kwargs
    """


@dataclass(frozen=True)
class _Scheme:
    is_float: bool
    bits: int
    is_symmetric: bool
    block: tuple[int | None, int | None]
    """None for the whole axis."""
    is_reordered: bool


def _check_format(entries: Entries) -> None:
    format = entries.get(str, "format", default="dense")
    if format not in _FORMATS + _OTHER_FORMATS:
        raise entries.unsupported(f"the {format} format", " or ".join(_FORMATS))


def _block(weights: Entries) -> tuple[int | None, int | None]:
    size = weights.get(int, "group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match weights.get(str, "strategy", default=implied):
        case "tensor":
            return None, None
        case "channel":
            return 1, None
        case "group" | "tensor_group":
            return 1, group_size(weights, "group_size")
        case "block":
            return block_size(weights, "block_structure")
        case other:
            raise weights.unsupported(f"{other} scales", "tensor, channel, group or block scales")


def _scheme(weights: Entries) -> _Scheme:
    kind, bits = weights.get(str, "type", default="int"), weights.get(int, "num_bits", default=8)
    is_symmetric = weights.get(bool, "symmetric", default=True)
    block = _block(weights)
    is_float = kind == "float" and is_symmetric
    is_fp4 = is_float and bits == 4 and block in (MX_BLOCK, NV_BLOCK)
    if not (is_fp4 or (is_float and bits == 8) or (kind == "int" and 2 <= bits <= 8)):
        raise weights.unsupported(
            f"{'' if is_symmetric else 'a'}symmetric {bits}-bit {kind} weights",
            "integers, FP8, NVFP4 or MXFP4",
        )
    if weights.values.get("strategy") == "tensor_group" and not is_fp4:
        raise weights.unsupported(f"tensor_group scales of {bits}-bit {kind} weights", "NVFP4")
    check_keys(weights, _WEIGHT_KEYS)
    is_reordered = weights.values.get("actorder") in (True, "group", "dynamic")
    return _Scheme(kind == "float", bits, is_symmetric, block, is_reordered)


def _unsigned(layer: Layer, part: str, values: Tensor, bits: int) -> Tensor:
    codes = values.view(torch.uint8) + 2 ** (bits - 1)
    if int(codes.max()) >= 2**bits:
        raise layer.damaged(part, f"holds a value that does not fit {bits} bits")
    return codes


def _codes(layer: Layer, bits: int) -> Callable[[slice], Tensor]:
    rows, columns = layer.shape
    if layer.peek("weight") is not None:
        weight = layer.take("weight", (torch.int8,), layer.shape)
        return lambda some: _unsigned(layer, "weight", weight[some], bits)
    words = layer.take("weight_packed", WORDS, (rows, count(columns * bits, 32)))
    return lambda some: unpacked(words[some], bits, columns)


def _zeros(layer: Layer, scheme: _Scheme, block: tuple[int, int]) -> Callable[[], Tensor | None]:
    part, bits = "weight_zero_point", scheme.bits
    stored = layer.peek(part)
    if stored is None and scheme.is_symmetric:
        return lambda: None
    if stored is not None and stored.dtype == torch.int8:
        values = take_per_block(layer, part, (torch.int8,), block)
        return lambda: _unsigned(layer, part, values, bits)
    rows, groups = map(count, layer.shape, block)
    words = layer.take(part, WORDS, (count(rows * bits, 32), groups))
    return lambda: unpacked(words.T, bits, rows).T


def _integers(layer: Layer, scheme: _Scheme, block: tuple[int, int]) -> Reader:
    codes = _codes(layer, scheme.bits)
    scales = take_per_block(layer, "weight_scale", FLOATS, block)
    zeros = _zeros(layer, scheme, block)
    return lambda: Quantized(INTEGERS, scheme.bits, codes, block, scales, zeros())


def _floats(layer: Layer, scheme: _Scheme, block: tuple[int, int]) -> Reader:
    if scheme.bits == 8:
        return read_fp8(layer, "weight_scale", block)
    return read_mxfp4(layer) if block == MX_BLOCK else read_nvfp4(layer)


class CompressedTensors(Layout):
    markers = ("weight_packed", "weight_scale")
    keys = """
        config_groups format sparsity_config quantization_status global_compression_ratio version
        fp8_dtype_flavor
        """

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        _check_format(entries)
        # In the dense format, pruned weights are ordinary zeros.
        sparsity = entries.child("sparsity_config").get(str, "format", default="dense")
        if sparsity != "dense":
            raise entries.unsupported(f"a {sparsity} sparsity_config", "a dense checkpoint")
        if entries.values.get("kv_cache_scheme"):
            self.notes.append(FLOATS_ONLY)
        self._schemes: dict[str, _Scheme] = {}
        groups = entries.child("config_groups")
        for group in map(groups.child, groups.values):
            _check_format(group)
            check_keys(group, _GROUP_KEYS)
            if group.values.get("input_activations") or group.values.get("output_activations"):
                self.notes.append(FLOATS_ONLY)
            if (weights := group.child("weights")).values:
                targets = map(str, group.need(list, "targets"))
                self._schemes |= dict.fromkeys(targets, _scheme(weights))
        self._patterns = sorted(each for each in self._schemes if each.startswith("re:"))

    def _scheme_for(self, layer: Layer) -> _Scheme:
        """A module's name goes before a pattern, and a pattern before its class."""
        for target in (
            layer.name,
            layer.name_in_model,
            *(each for each in self._patterns if matches(self.entries, each[3:], layer)),
            *sorted(cls.__name__ for cls in layer.kind.__mro__),
        ):
            if target in self._schemes:
                return self._schemes[target]
        # The writer may have had other names for the modules than it saved them under.
        if len(schemes := set(self._schemes.values())) == 1:
            return schemes.pop()
        raise self.entries.damaged(f"has no scheme for {layer.name}, which is stored quantized")

    def read(self, layer: Layer) -> Reader:
        if issubclass(layer.kind, Conv1D):
            raise layer.unsupported("is a Conv1D in the layout of compressed-tensors")
        if (weight := layer.peek("weight")) is not None and weight.dtype in FLOATS:
            raise layer.unsupported("belongs to a weight that was saved without compression")
        scheme, (rows, columns) = self._scheme_for(layer), layer.shape
        block = scheme.block[0] or rows, scheme.block[1] or columns
        reader = (_floats if scheme.is_float else _integers)(layer, scheme, block)
        zeros = shape = g_idx = None
        if scheme.is_float and layer.peek("weight_zero_point") is not None:
            zeros = take_per_block(layer, "weight_zero_point", _SMALL_FLOATS + FLOATS, block)
        whole, sizes = replace(layer, expert=None), [*(layer.expert or ())[1:], rows, columns]
        if whole.peek("weight_shape") is not None:
            shape = whole.take("weight_shape", INDICES, (len(sizes),))
        if layer.peek("weight_g_idx") is not None or (scheme.is_reordered and block[1] < columns):
            g_idx = layer.take("weight_g_idx", INDICES, (columns,))

        def read() -> Quantized:
            if zeros is not None and zeros.float().any():
                problem = "is not zero, though the weights are symmetric"
                raise layer.damaged("weight_zero_point", problem)
            if shape is not None and shape.tolist() != sizes:
                problem = f"says {shape.tolist()}, but the configuration makes it {sizes}"
                raise layer.damaged("weight_shape", problem)
            quantized = reader()
            # The library fills it with -1 until an algorithm reorders the columns.
            if g_idx is not None and (g_idx != -1).any():
                quantized.order = column_order(layer, "weight_g_idx", g_idx, block[1])
            return quantized

        return read
