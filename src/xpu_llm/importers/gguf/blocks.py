"""Takes ggml's blocks apart into the codes and fields of the format that means the same.

Each function gets uint8 [row, block, byte], and returns arrays that start with [row, block].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import dequantize

Array = np.ndarray[Any, Any]
Parts = tuple[Array, dict[str, Array]]


def _cut(blocks: Array, *sizes: int) -> list[Array]:
    """Runs of these sizes, and then the rest."""
    return np.split(blocks, np.cumsum(sizes), -1)


def _half(pairs: Array) -> Array:
    return np.ascontiguousarray(pairs).view(np.float16)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """`run` bytes hold `run` values in their lowest bits, the next `run` above, and so on."""
    # Eight bytes at a time where possible: NumPy is slow over short rows of single bytes.
    size = min(run, 8)
    words = np.ascontiguousarray(packed).view(f"u{size}")
    mask = int.from_bytes(bytes([2**bits - 1]) * size, "little")
    planes = [(words >> shift & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(planes, -1).view(np.uint8).reshape(*packed.shape[:2], -1)


def _small_block(blocks: Array, fields: tuple[str, ...], has_fifth_bit: bool = False) -> Parts:
    *halves, high, low = _cut(blocks, *[2] * len(fields), 4 * has_fifth_bit)
    codes = _spread(low, 4, 16)
    if has_fifth_bit:
        codes |= np.unpackbits(high.ravel(), bitorder="little").reshape(codes.shape) * 16
    return codes, dict(zip(fields, map(_half, halves), strict=True))


def _q8_0(blocks: Array) -> Parts:
    scale, signed = _cut(blocks, 2)
    return signed ^ 128, {"scale": _half(scale)}


def _super_affine(blocks: Array, has_fifth_bit: bool = False) -> Parts:
    scale, minimum_scale, *six_bit, high, low = _cut(blocks, 2, 2, 4, 4, 4, 32 * has_fifth_bit)
    codes = _spread(low, 4, 32)
    if has_fifth_bit:
        codes |= _spread(high, 1, 32) * 16
    steps, minimums, nibbles = map(np.ascontiguousarray, six_bit)

    def eight(first_four: Array, low_bits_of_the_rest: Array) -> Array:
        return np.concatenate([first_four & 63, first_four >> 6 << 4 | low_bits_of_the_rest], -1)

    return codes, {
        "scale": _half(scale),
        "minimum_scale": _half(minimum_scale),
        "steps": eight(steps, nibbles & 15),
        "minimum_steps": eight(minimums, nibbles >> 4),
    }


def _q6_k(blocks: Array) -> Parts:
    low, high, steps, scale = _cut(blocks, 128, 64, 16)
    codes = _spread(low, 4, 64) | _spread(high, 2, 32) * 16
    return codes, {"scale": _half(scale), "steps": steps.view(np.int8)}


def _q2_k(blocks: Array) -> Parts:
    both, codes, scale, minimum_scale = _cut(blocks, 16, 64, 2)
    return _spread(codes, 2, 32), {
        "scale": _half(scale),
        "minimum_scale": _half(minimum_scale),
        "steps": both & 15,
        "minimum_steps": both >> 4,
    }


def _q3_k(blocks: Array) -> Parts:
    high, low, low_steps, high_steps, scale = _cut(blocks, 32, 64, 8, 4)
    steps = (_spread(low_steps, 4, 8) | _spread(high_steps, 2, 4) << 4).view(np.int8) - 32
    return _spread(low, 2, 32) | _spread(high, 1, 32) * 4, {"scale": _half(scale), "steps": steps}


def _iq4_xs(blocks: Array) -> Parts:
    scale, high, low, codes = _cut(blocks, 2, 2, 4)
    steps = (_spread(low, 4, 1) | _spread(high, 2, 1) << 4).view(np.int8) - 32
    return _spread(codes, 4, 16), {"scale": _half(scale), "steps": steps}


def _mxfp4(blocks: Array) -> Parts:
    exponent, codes = _cut(blocks, 1)
    return _spread(codes, 4, 16), {"exponent": exponent}


def _nvfp4(blocks: Array) -> Parts:
    """ggml's scales have no sign, and it reads E4M3's NaN as zero."""
    scale, codes = _cut(blocks, 4)
    return _spread(codes, 4, 8), {"scale": np.where(scale == 127, 0, scale & 127)}


def _wide(run: Array, dtype: str) -> Array:
    return np.ascontiguousarray(run).view(dtype)


def _sevens(words: Array) -> Array:
    fields = words[..., None] >> np.arange(0, 28, 7, dtype=words.dtype) & 127
    return fields.astype(np.uint8).reshape(*words.shape[:2], -1)


def _on_grid(scale: Array, steps: Array, entry: Array, signs: Array) -> Parts:
    """`signs` has a byte for 8 weights. Where ggml derives the eighth sign, so do the formats."""
    codes = np.unpackbits(signs.ravel(), bitorder="little").reshape(*signs.shape[:2], -1)
    fields: dict[str, Array] = {"steps": steps.astype(np.uint8), "entry": entry.astype(np.int16)}
    return codes, {"scale": _half(scale), **fields}


def _iq2_xxs(blocks: Array) -> Parts:
    scale, rest = _cut(blocks, 2)
    words = _wide(rest, "<u4")
    entry, last = _wide(words[..., 0::2], "u1"), words[..., 1::2]
    return _on_grid(scale, last >> 28, entry, _sevens(last))


def _iq2_xs(blocks: Array) -> Parts:
    scale, pairs, steps = _cut(blocks, 2, 64)
    both = _wide(pairs, "<u2")
    return _on_grid(scale, _spread(steps, 4, 1), both & 511, (both >> 9).astype(np.uint8))


def _iq2_s(blocks: Array) -> Parts:
    scale, low, signs, high, steps = _cut(blocks, 2, 32, 32, 8)
    entry = _spread(high, 2, 1).astype(np.int16) << 8 | low
    return _on_grid(scale, _spread(steps, 4, 1), entry, signs)


def _iq3_xxs(blocks: Array) -> Parts:
    scale, entry, rest = _cut(blocks, 2, 64)
    last = _wide(rest, "<u4")
    return _on_grid(scale, last >> 28, entry, _sevens(last))


def _iq3_s(blocks: Array) -> Parts:
    scale, low, high, signs, steps = _cut(blocks, 2, 64, 8, 32)
    entry = _spread(high, 1, 1).astype(np.int16) << 8 | low
    return _on_grid(scale, _spread(steps, 4, 1), entry, signs)


def _three_levels(blocks: Array, kind: Type, scale: Array, steps: Array) -> Parts:
    """Q2_K's parts, for weights near `scale * steps` times -1, 0 or 1. `steps` are for 16 each.

    IQ1_S shifts those levels by an eighth, which the minimum follows as closely as it can.
    """
    unit = scale.astype(np.float32)[..., None] * steps[..., None]
    values = dequantize(blocks, kind).reshape(*steps.shape, 16)
    levels = values / np.where(unit == 0, 1, unit)
    codes = levels.round() + 1
    minimums = (codes - levels).mean(-1) * steps
    stretch = np.maximum(minimums.max(-1, keepdims=True) / 15, 1)
    return codes.astype(np.uint8), {
        "scale": scale,
        "minimum_scale": (scale * stretch).astype(np.float16),
        "steps": steps,
        "minimum_steps": (minimums / stretch).round().astype(np.uint8),
    }


def _ternary(blocks: Array, kind: Type) -> Parts:
    steps = np.ones((*blocks.shape[:2], 16), np.uint8)
    return _three_levels(blocks, kind, _half(blocks[..., -2:]), steps)


def _iq1_s(blocks: Array) -> Parts:
    scale, _, high = _cut(blocks, 2, 32)
    steps = (high[..., 1::2] >> 4 & 7).repeat(2, -1)
    return _three_levels(blocks, Type.IQ1_S, _half(scale), 2 * steps + 1)


_SYMMETRIC = partial(_small_block, fields=("scale",))
_AFFINE = partial(_small_block, fields=("scale", "minimum"))

REPACKED: dict[Type, tuple[str, Callable[[Array], Parts]]] = {
    Type.Q4_0: ("sym_int4", _SYMMETRIC),
    Type.Q4_1: ("asym_int4", _AFFINE),
    Type.Q5_0: ("sym_int5", partial(_SYMMETRIC, has_fifth_bit=True)),
    Type.Q5_1: ("asym_int5", partial(_AFFINE, has_fifth_bit=True)),
    Type.Q8_0: ("sym_int8", _q8_0),
    Type.IQ4_NL: ("iq4_nl", _SYMMETRIC),
    Type.Q4_K: ("q4_k", _super_affine),
    Type.Q5_K: ("q5_k", partial(_super_affine, has_fifth_bit=True)),
    Type.Q6_K: ("q6_k", _q6_k),
    Type.Q2_K: ("q2_k", _q2_k),
    Type.Q3_K: ("q3_k", _q3_k),
    Type.IQ4_XS: ("iq4_xs", _iq4_xs),
    Type.IQ2_XXS: ("iq2_xxs", _iq2_xxs),
    Type.IQ2_XS: ("iq2_xs", _iq2_xs),
    Type.IQ2_S: ("iq2_s", _iq2_s),
    Type.IQ3_XXS: ("iq3_xxs", _iq3_xxs),
    Type.IQ3_S: ("iq3_s", _iq3_s),
    Type.TQ1_0: ("q2_k", partial(_ternary, kind=Type.TQ1_0)),
    Type.TQ2_0: ("q2_k", partial(_ternary, kind=Type.TQ2_0)),
    Type.IQ1_S: ("q2_k", _iq1_s),
}
# Older gguf packages lack these.
for _name, _parts in ("MXFP4", _mxfp4), ("NVFP4", _nvfp4):
    if _name in Type.__members__:
        REPACKED[Type[_name]] = _name.lower(), _parts
EXACT = REPACKED.keys() - {Type.IQ1_S}
