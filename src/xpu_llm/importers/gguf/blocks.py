"""Takes ggml's blocks apart into the codes and fields of the format that means the same.

Each function gets uint8 [row, block, byte], and returns arrays that start with [row, block].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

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


def _iq4_xs(blocks: Array) -> Parts:
    """IQ4_NL's codes, under a product of two scales that has to be rounded to float16."""
    scale, high, low, codes = _cut(blocks, 2, 2, 4)
    steps = (_spread(low, 4, 1) | _spread(high, 2, 1) << 4).view(np.int8) - 32
    return _spread(codes, 4, 16), {"scale": _half(scale) * steps}


def _mxfp4(blocks: Array) -> Parts:
    """The scale is a power of two, which float16 holds unless it is vanishingly small."""
    exponent, codes = _cut(blocks, 1)
    return _spread(codes, 4, 16), {"scale": np.exp2(exponent - 128.0).astype(np.float16)}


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
}
EXACT = set(REPACKED)
REPACKED[Type.IQ4_XS] = "iq4_nl", _iq4_xs
if hasattr(Type, "MXFP4"):
    REPACKED[Type.MXFP4] = "fp4", _mxfp4
