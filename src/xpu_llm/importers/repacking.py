"""Moves a stored matrix's codes and scales into one of our formats, a slab at a time."""

import math

import torch
from torch import Tensor, nn

from ..quant.formats import FORMATS
from ..quant.matrix import PackedMatrix
from ..quant.tiles import TileFormat
from .layout import Quantized
from .stored import Layer

_HALF = torch.finfo(torch.float16)


def _tile_format(name: str) -> TileFormat:
    format = FORMATS[name]
    assert isinstance(format, TileFormat)
    return format


def outline(layer: Layer, quantized: Quantized) -> PackedMatrix:
    """A matrix without data, if our formats can hold this one."""
    format, (rows, columns) = _tile_format(quantized.format), layer.shape
    group, ours = quantized.block[1], format.scaling.group
    if group < columns and group % ours:
        raise layer.unsupported(f"has a group size of {group}, and not a multiple of {ours}")
    return PackedMatrix.empty(format, rows, columns, "auto", torch.device("meta"))


def _exponent_for_half(scales: Tensor, bits: int) -> int:
    """The power of two, nearest to one, by which float16 holds the scales best."""
    if torch.equal(scales.half().float(), scales):
        return 0
    sizes = scales.abs()
    smallest, largest = float(sizes[sizes > 0].min()), float(sizes.max())
    # A GPU may decode to float16, so the weights have to fit too.
    most = math.floor(math.log2(_HALF.max / 2**bits / largest))
    needed = math.ceil(math.log2(_HALF.smallest_normal / smallest))
    # The bound keeps the column scale, and the inputs that it multiplies, well within float32.
    return min(max(needed, 0), most, 64)


class Repacker:
    def __init__(self) -> None:
        self._rounded: dict[str, float] = {}

    @property
    def notes(self) -> list[str]:
        if not self._rounded:
            return []
        worst = max(self._rounded, key=self._rounded.__getitem__)
        return [
            f"the scales of {len(self._rounded)} matrices were rounded to float16, by at most "
            f"{self._rounded[worst]:.2%} (in {worst})"
        ]

    def _halved(self, layer: Layer, scales: Tensor, exponent: int) -> Tensor:
        wanted = scales * 2.0**exponent
        halves = wanted.half()
        if not halves.isfinite().all():
            raise layer.unsupported("is an embedding whose scales exceed float16")
        if not torch.equal(halves.float(), wanted):
            errors = (halves.float() / wanted - 1)[wanted != 0]
            self._rounded[layer.name] = float(errors.abs().max())
        return halves

    def repack(self, layer: Layer, quantized: Quantized, is_table: bool) -> PackedMatrix:
        """A table serves an embedding, which has no input to permute or to scale."""
        format, (rows, columns) = _tile_format(quantized.format), layer.shape
        scales = quantized.scales.float()
        if not float(scales.abs().max()) * 2 * format.levels.high < torch.finfo(scales.dtype).max:
            raise layer.damaged(layer.marker, "has a scale that is not finite, or overflows")
        fields, exponent = {"scale": scales}, 0
        if format.scaling.fields["scale"][0] == torch.float16:
            exponent = 0 if is_table else _exponent_for_half(scales, format.bits)
            fields["scale"] = self._halved(layer, scales, exponent)
        if quantized.zeros and ((zeros := quantized.zeros()) != 2 ** (format.bits - 1)).any():
            if format.bits != 4:
                raise layer.unsupported(f"holds asymmetric {format.bits}-bit weights")
            format, fields["zero"] = _tile_format("zp_int4"), zeros

        order, extras = quantized.order, {}
        if exponent or order is not None or quantized.input_divisors is not None:
            extras["column_scale"] = scales.new_full((columns,), 2.0**-exponent)
        if quantized.input_divisors is not None:
            extras["column_scale"] /= quantized.input_divisors
        if order is not None:
            extras["permutation"] = order
        if is_table and extras:
            raise layer.unsupported("is an embedding with reordered columns")
        matrix = PackedMatrix.empty(format, rows, columns, "auto", scales.device, tuple(extras))
        for name, values in extras.items():
            matrix.extra(name).copy_(values)

        height, width = map(min, quantized.block, layer.shape)
        row_blocks = torch.arange(rows, device=scales.device) // height
        groups = torch.arange(0, columns, format.scaling.group, device=scales.device) // width
        fields = {name: each.contiguous() for name, each in fields.items()}
        for some, slab in matrix.slabs():
            codes = quantized.codes(some)
            if order is not None:
                codes = codes.gather(1, order.expand_as(codes))
            ours = {name: each[row_blocks[some]][:, groups] for name, each in fields.items()}
            slab.copy_(format.pack(codes, ours))
        layer.release()
        return matrix


def tables_of(model: nn.Module) -> set[str]:
    """The names of the embeddings' weights, and of the weights that are tied to one."""
    tables = {f"{n}.weight" for n, each in model.named_modules() if isinstance(each, nn.Embedding)}
    tied: dict[str, str] = getattr(model, "all_tied_weights_keys", {})
    return tables | {name for name, source in tied.items() if source in tables}
