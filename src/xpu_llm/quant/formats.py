"""The table of weight formats. docs/checkpoint-format.md describes each layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import choose
from . import scalings
from .grids import GridFormat, OddSteps
from .levels import Floats, Fractions, Integers, Table
from .llama_cpp_names import own_name
from .rotated import NibbleSteps, RotatedFormat, TrellisFormat
from .tiles import TileFormat


@dataclass(frozen=True)
class FloatFormat:
    """A plain row-major matrix."""

    name: str
    stored_dtype: torch.dtype
    group_rows = 1
    is_rotated = False

    @property
    def bits(self) -> int:
        return 8 * self.stored_dtype.itemsize

    @property
    def bytes_per_weight(self) -> float:
        return self.stored_dtype.itemsize

    @property
    def largest(self) -> float:
        return torch.finfo(self.stored_dtype).max

    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return rows, columns

    def encode(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        return weight.to(self.stored_dtype)

    def decode(self, data: Tensor, columns: int) -> Tensor:
        return data.float()

    def decode_rows(self, data: Tensor, rows: Tensor, columns: int) -> Tensor:
        return data[rows].float()


Format = FloatFormat | TileFormat

# The quantiles of a normal distribution that QLoRA uses.
_NF4 = Fractions(
    (
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    )
)
# E2M1, in halves.
_FP4 = Table((0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))
_IQ4_NL = Table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_SIGNS = Table((1, -1))

_TCQ2 = Table((-15, -8, -5, -1, 1, 5, 8, 15))
_TCQ3 = Table((-15, -11, -8, -7, -5, -4, -2, -1, 1, 2, 4, 5, 7, 9, 11, 15))

_TABLE: tuple[Format, ...] = (
    TrellisFormat("rot_tcq2", 2, _TCQ2, NibbleSteps(), deviation=7.8),
    TrellisFormat("rot_tcq3", 3, _TCQ3, NibbleSteps(), deviation=6.5),
    RotatedFormat("rot_int4", 4, Integers(-8, 7), scalings.SuperBlockSymmetric(32)),
    RotatedFormat("rot_int5", 5, Integers(-16, 15), scalings.SuperBlockSymmetric(32)),
    RotatedFormat("rot_int6", 6, Integers(-32, 31), scalings.SuperBlockSymmetric(32)),
    TileFormat("sym_int4", 4, Integers(-8, 7), scalings.Symmetric()),
    TileFormat("asym_int4", 4, Integers(0, 15), scalings.Affine()),
    TileFormat("zp_int4", 4, Integers(0, 15), scalings.ZeroPoint()),
    TileFormat("nf4", 4, _NF4.rounded, scalings.Symmetric()),
    TileFormat("fp4", 4, _FP4, scalings.Symmetric()),
    TileFormat("iq4_nl", 4, _IQ4_NL, scalings.Symmetric()),
    TileFormat("q4_k", 4, Integers(0, 15), scalings.SuperBlockAffine()),
    TileFormat("sym_int5", 5, Integers(-16, 15), scalings.Symmetric()),
    TileFormat("asym_int5", 5, Integers(0, 31), scalings.Affine()),
    TileFormat("q5_k", 5, Integers(0, 31), scalings.SuperBlockAffine()),
    TileFormat("q6_k", 6, Integers(-32, 31), scalings.SuperBlockSymmetric(16)),
    TileFormat("sym_int8", 8, Integers(-128, 127), scalings.Symmetric()),
    TileFormat("fp8_e4m3", 8, Floats(torch.float8_e4m3fn), scalings.Wide()),
    TileFormat("fp8_e5m2", 8, Floats(torch.float8_e5m2), scalings.Wide()),
    FloatFormat("fp16", torch.float16),
    FloatFormat("bf16", torch.bfloat16),
)
# These hold other tools' weights as they are. Their quantizers are for edits of such weights.
_IMPORTED: tuple[Format, ...] = (
    TileFormat("zp_int4_g64", 4, Integers(0, 15), scalings.GroupZeroPoint(64)),
    TileFormat("zp_int4_g128", 4, Integers(0, 15), scalings.GroupZeroPoint(128)),
    TileFormat("nf4_g64", 4, _NF4, scalings.Absmax()),
    TileFormat("mxfp4", 4, _FP4, scalings.PowerOfTwo()),
    TileFormat("nvfp4", 4, _FP4, scalings.Fp8Scales()),
    TileFormat("q2_k", 2, Integers(0, 3), scalings.HalfBlockAffine()),
    TileFormat("q3_k", 3, Integers(-4, 3), scalings.SuperBlockSymmetric(16)),
    TileFormat("iq4_xs", 4, _IQ4_NL, scalings.SuperBlockSymmetric(32)),
    GridFormat("iq2_xxs", 2, _SIGNS, OddSteps(32, divisor=8, width=8, high_bits=0, parity=True)),
    GridFormat("iq2_xs", 2, _SIGNS, OddSteps(16, divisor=8, width=8, high_bits=1, parity=True)),
    GridFormat("iq2_s", 2, _SIGNS, OddSteps(16, divisor=8, width=8, high_bits=2, parity=False)),
    GridFormat("iq3_xxs", 3, _SIGNS, OddSteps(32, divisor=4, width=4, high_bits=0, parity=True)),
    GridFormat("iq3_s", 3, _SIGNS, OddSteps(32, divisor=1, width=4, high_bits=1, parity=False)),
)
FORMATS = {format.name: format for format in _TABLE + _IMPORTED}
CHOICES = {format.name: format for format in _TABLE}
"""What `low_bit` may name."""
_NAMES = CHOICES | {"fp8": FORMATS["fp8_e5m2"]}

# How the kernels read a weight that was left as an ordinary parameter.
PLAIN_FORMATS: dict[torch.dtype, Format] = {
    torch.float32: FloatFormat("fp32", torch.float32),
    torch.float16: FORMATS["fp16"],
    torch.bfloat16: FORMATS["bf16"],
}


def get_format(name: object) -> Format:
    return FORMATS[choose("low-bit format", name, FORMATS)]


def chosen_format(name: object) -> Format:
    name = own_name(name, _NAMES)
    if isinstance(name, str) and name.lower() in FORMATS.keys() - CHOICES.keys():
        raise ValueError(
            f"{name} is only for weights that another tool has quantized. Open such a checkpoint "
            f"or GGUF file without naming a format, or choose one of {', '.join(CHOICES)}."
        )
    return _NAMES[choose("low-bit format", name, _NAMES)]


def vocabulary_format(format: Format) -> Format:
    """The format for embeddings and heads, which lose too much in any other low-bit format."""
    return format if format.bits > 8 else FORMATS["sym_int8"]
