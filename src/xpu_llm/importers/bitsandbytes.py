"""bitsandbytes: NF4 and FP4 in blocks that run on from row to row, and LLM.int8()."""

import json
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.repository import Entries
from ..quant.formats import FORMATS
from .layout import FLOATS_ONLY, Layout, count
from .quantized import INTEGERS, Quantized, Reader, indices
from .stored import FLOATS, Layer

_STATE = "weight.quant_state.bitsandbytes__"
_STATE_KEYS = "quant_type blocksize dtype shape nested_blocksize nested_dtype nested_offset"
_BYTES, _SINGLES = (torch.uint8,), (torch.float32,)
# For each type: our format, its code for each of theirs, and what ours lose.
_TYPES = {
    "nf4": (
        "nf4_g64",
        range(16),
        "the native kernels round NF4's levels to 127ths, which moves a weight by at most 0.36% "
        "of its block's largest",
    ),
    "fp4": (
        "fp4",
        (0, 0, 6, 7, 4, 5, 2, 3, 8, 8, 14, 15, 12, 13, 10, 11),
        "the smallest level of bitsandbytes' FP4, 0.52% of a block's largest weight, is read as 0",
    ),
}


def _state(layer: Layer, stored: Tensor, shape: list[int]) -> Entries:
    try:
        values = dict(json.loads(stored.numpy().tobytes()))
    except (TypeError, ValueError) as error:
        raise layer.damaged(layer.marker, "holds no JSON object") from error
    if unknown := values.keys() - set(_STATE_KEYS.split()):
        raise layer.unsupported(f"has the setting {min(unknown)}")
    if values.get("shape") != shape:
        problem = f"says {values.get('shape')}, but the configuration makes it {shape}"
        raise layer.damaged(layer.marker, problem)
    return Entries(values, layer.stored.file_of(layer.key(layer.marker)))


def _block_size(layer: Layer, state: Entries, prefix: str, values: int, scales: Tensor) -> int:
    size = state.need(int, f"{prefix}blocksize")
    if size < 1 or len(scales) != count(values, size):
        raise layer.damaged(f"weight.{prefix}absmax", f"does not fit blocks of {size}")
    return size


def _int8(layer: Layer) -> Reader:
    weight, block = layer.take("weight", (torch.int8,), layer.shape), (1, layer.shape[1])
    peaks = layer.take("SCB", FLOATS, (layer.shape[0],))
    has_format = layer.peek("weight_format") is not None
    format = layer.take("weight_format", _BYTES, ()) if has_format else 0

    def codes(rows: slice) -> Tensor:
        return weight[rows].view(torch.uint8) + 128

    def read() -> Quantized:
        if format != 0:
            raise layer.unsupported("is in the tiles of an NVIDIA GPU")
        return Quantized(INTEGERS, 8, codes, block, peaks.float()[:, None] / 127)

    return read


class BitsAndBytes(Layout):
    markers = (*(_STATE + each for each in _TYPES), "SCB")
    # Each matrix describes itself.
    keys = """
        load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype
        bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_threshold
        llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules
        """

    def read(self, layer: Layer) -> Reader:
        if layer.marker == "SCB":
            self.notes.append(FLOATS_ONLY)
            return _int8(layer)
        if layer.is_turned:
            raise layer.unsupported("has blocks across the experts' outputs")
        # A stack is one run of blocks.
        (rows, columns), (expert, experts) = layer.shape, layer.expert or (0, 1)
        shape = [*[experts] * bool(layer.expert), rows, columns]
        layer, total = replace(layer, expert=None), experts * rows * columns
        size = getattr(layer.peek("weight"), "itemsize", 1)
        pairs = layer.take("weight", _BYTES + FLOATS, (count(total, 2 * size), 1))
        described = layer.take(layer.marker, _BYTES)
        table = layer.take("weight.quant_map", _SINGLES, (16,))
        is_nested = layer.peek("weight.nested_absmax") is not None
        absmax = layer.take("weight.absmax", _BYTES if is_nested else _SINGLES)
        if is_nested:
            nested_absmax = layer.take("weight.nested_absmax", _SINGLES)
            nested_table = layer.take("weight.nested_quant_map", _SINGLES, (256,))
        kind, ours, note = _TYPES[layer.marker.removeprefix(_STATE)]
        self.notes.append(note)
        recoded = torch.tensor(ours, dtype=torch.uint8, device="cpu")

        def codes(some: slice) -> Tensor:
            first, length = (expert * rows + some.start) * columns, some.stop - some.start
            data = pairs.view(-1).view(torch.uint8)[first // 2 : count(first + length * columns, 2)]
            found = torch.stack([data >> 4, data & 15], -1).view(-1)[first % 2 :]
            found = found[: length * columns].view(length, columns)
            return found if kind == "nf4_g64" else recoded[found.int()]

        def read() -> Quantized:
            state = _state(layer, described, shape)
            format: Any = FORMATS[kind]
            levels = format.levels.of(recoded) / format.levels.high
            if not (levels - table).abs().max() < 0.0053:
                raise layer.damaged("weight.quant_map", "is not the table of its type")
            size = _block_size(layer, state, "", total, absmax)
            width = math.gcd(size, columns)
            first = expert * rows * columns
            blocks = indices(first, first + rows * columns, width) // size
            scales = absmax[blocks]
            if is_nested:
                blocks //= _block_size(layer, state, "nested_", len(absmax), nested_absmax)
                scales = nested_table[scales.int()] * nested_absmax[blocks]
                scales += state.need(float, "nested_offset")
            return Quantized(kind, 4, codes, (1, width), scales.view(rows, -1) / format.levels.high)

        return read
