"""Moves stored codes and scales into one of our formats, a slab at a time."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..quant.formats import FORMATS, Format
from ..quant.matrix import PackedMatrix
from ..quant.mixtures import is_linear_in_up, routers
from ..quant.stack import ExpertStack
from ..quant.tiles import TileFormat
from .imported import packed_sizes
from .matching import Matching
from .quantized import INTEGERS, Coded, Joined, Quantized, values_of
from .stored import Layer

Matrix = Joined[Quantized | Tensor]
_Encoder = Callable[[slice], list[Tensor]]
"""Gives some rows' codes, and then their fields."""

_HALF = torch.finfo(torch.float16)
_HOST = torch.device("cpu")
_FOR_INTEGERS = ("sym_int4", "zp_int4", "zp_int4_g64", "zp_int4_g128", "sym_int5", "sym_int8")
# Rounding to 8 bits costs under 1%, unless the weights are beyond float16's range.
_MOST_ERROR = 0.02


def _holds(format: Any, source: Quantized | Tensor, columns: int) -> bool:
    """Whether the format has the source's levels, and can have its scales."""
    if isinstance(source, Tensor) or not isinstance(format, TileFormat):
        return False
    if source.block[1] < columns and source.block[1] % format.scaling.group:
        return False
    if source.kind != INTEGERS:
        return source.kind == format.name
    # Without its zero point, a code has twice the range.
    spare = source.zeros is not None and "zero" not in format.scaling.fields
    return format.name in _FOR_INTEGERS and source.bits + spare <= format.bits


def _holds_as_it_is(format: Format, source: Any, columns: int) -> bool:
    """Without a permutation or column scales."""
    return _holds(format, source, columns) and source.order is source.column_scale is None


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _exponent_for_half(matrix: Joined[Any], bits: int) -> int:
    """The power of two, nearest to one, by which float16 holds the scales best."""
    if all(each.scales.dtype == torch.float16 for each in matrix.sources):
        return 0
    sizes = torch.cat([each.scales.float().abs().flatten() for each in matrix.sources])
    if torch.equal(sizes.half().float(), sizes):
        return 0
    smallest, largest = float(sizes[sizes > 0].min()), float(sizes.max())
    # A GPU may decode to float16, so the weights have to fit too.
    most = math.floor(math.log2(_HALF.max / 2**bits / largest))
    needed = math.ceil(math.log2(_HALF.smallest_normal / smallest))
    # The bound keeps the column scale, and the inputs that it multiplies, well within float32.
    return min(max(needed, 0), most, 64)


def _has_half_scales(format: TileFormat) -> bool:
    return format.scaling.fields.get("scale", (None,))[0] == torch.float16


def _empty(format: Format, sizes: tuple[int, ...], device: torch.device, extras: Any = ()) -> Any:
    kind: Any = ExpertStack if len(sizes) == 3 else PackedMatrix
    return kind.empty(format, *sizes, "auto", device, extras)


def _matrices(packed: Any) -> list[PackedMatrix]:
    if isinstance(packed, PackedMatrix):
        return [packed]
    return [packed.expert(index) for index in range(packed.count)]


class Repacker:
    def __init__(self, model: nn.Module, matching: Matching) -> None:
        self._model, self._coded, self._routers = model, matching.coded, routers(model)
        self._tables = _tables_of(model, {*matching.coded, *matching.floats})
        self._carried: dict[str, dict[int, Tensor]] = defaultdict(dict)
        """For a stack's experts, the factors that their inputs have been divided by."""
        self._rounded_scales: dict[str, float] = {}
        self._rounded: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        self._notes: dict[str, None] = {}

    @property
    def names(self) -> list[str]:
        """In the order for `repack`, where a down projection follows its gate and up."""
        return sorted(self._coded, key=lambda name: name.endswith("down_proj"))

    @property
    def notes(self) -> list[str]:
        def most(errors: dict[str, float], of: str = "") -> str:
            worst = max(errors, key=errors.__getitem__)
            return f"by at most {errors[worst]:.2%}{of} (in {worst})"

        notes = list(self._notes)
        if errors := self._rounded_scales:
            notes.append(
                f"the scales of {len(errors)} matrices were rounded to float16, {most(errors)}"
            )
        return notes + [
            f"{len(errors)} weights grew to {format}, since no format has their {why}, and were "
            f"rounded {most(errors, ' of the largest weight')}"
            for (format, why), errors in self._rounded.items()
        ]

    def _packed_sizes(self, name: str) -> tuple[int, ...] | None:
        """None for a weight that becomes floats. Rounded inputs would change a router's choice."""
        is_router = self._model.get_submodule(name.rpartition(".")[0]) in self._routers
        return None if is_router else packed_sizes(self._model, name)

    def outline(self, name: str) -> Any:
        """What `repack` will give, without data, and in any format."""
        if (sizes := self._packed_sizes(name)) is None:
            return self._model.get_parameter(name)
        return _empty(FORMATS["sym_int8"], sizes, torch.device("meta"))

    def repack(self, name: str) -> Tensor | PackedMatrix | ExpertStack:
        coded = self._coded[name]
        layers = [[s.layer for s in each.sources if isinstance(s, Coded)] for each in coded]
        matrices: list[Matrix] = [
            Joined([s.read() if isinstance(s, Coded) else s for s in m.sources], m.height, m.rows)
            for m in coded
        ]
        if (sizes := self._packed_sizes(name)) is None:
            return values_of(matrices[0], slice(0, len(self._model.get_parameter(name))))
        self._balance(name, matrices)
        blamed = next(layer for each in layers for layer in each)
        format, why = self._format(name, matrices, sizes)
        exponents, extras = [0] * len(matrices), list[str]()
        if isinstance(format, TileFormat) and not why:
            if _has_half_scales(format) and name not in self._tables:
                exponents = [_exponent_for_half(each, format.bits) for each in matrices]
            firsts: list[Any] = [each.sources[0] for each in matrices]
            if firsts[0].order is not None:
                extras = ["column_scale", "permutation"]
            elif any(exponents) or any(each.column_scale is not None for each in firsts):
                extras = ["column_scale"]
        packed = _empty(format, sizes, _HOST, extras)
        for ours, theirs, exponent, own in zip(
            _matrices(packed), matrices, exponents, layers, strict=True
        ):
            if why:
                self._fill_rounding(ours, theirs, name, why, blamed)
            else:
                _fill_extras(ours, theirs.sources[0], exponent)
                _fill(
                    ours, theirs, [self._encoder(ours, s, exponent, blamed) for s in theirs.sources]
                )
            for layer in own:
                layer.release()
        return packed

    def _balance(self, name: str, matrices: list[Joined[Any]]) -> None:
        """NVFP4's gate and up can have different global scales, and an expert of ours has one.

        The down projection makes up for an up projection that gets the gate's.
        """
        for index, factor in self._carried.pop(name, {}).items():
            (source,) = matrices[index].sources
            old = 1 if source.column_scale is None else source.column_scale
            matrices[index].sources = [replace(source, column_scale=old * factor)]
        path, _, attribute = name.rpartition(".")
        downs = self._coded.get(f"{path}.down_proj")
        if attribute != "gate_up_proj" or not downs:
            return
        for index, (matrix, down) in enumerate(zip(matrices, downs, strict=False)):
            if [getattr(each, "kind", None) for each in matrix.sources] != ["nvfp4"] * 2:
                continue
            gate, up = matrix.sources
            factor = up.column_scale / gate.column_scale
            is_free = factor != 1 and 0 < factor < math.inf and isinstance(down.sources[0], Coded)
            if is_free and is_linear_in_up(self._model.get_submodule(path)):
                up.column_scale = gate.column_scale
                self._carried[f"{path}.down_proj"][index] = factor
                note = "the experts' up projections have their gates' global scales, and their "
                self._notes[note + "down projections make up for that"] = None

    def _format(self, name: str, matrices: list[Matrix], sizes: tuple[int, ...]) -> tuple[Any, str]:
        """The smallest that is exact. Otherwise a wider one, and what none of them has."""
        sources = [source for each in matrices for source in each.sources]
        coded, (rows, columns) = [s for s in sources if isinstance(s, Quantized)], sizes[-2:]
        kinds = _FOR_INTEGERS if coded[0].kind == INTEGERS else (coded[0].kind,)
        exact = [FORMATS[k] for k in kinds if all(_holds(FORMATS[k], s, columns) for s in sources)]
        if not exact:
            why = "groups or zero points"
            if len(coded) < len(sources) or len({each.kind for each in coded}) > 1:
                why = "mix of formats"
        else:
            why = self._unlike_columns(matrices, len(sizes) == 3, name in self._tables)
        if why:
            # Rounding to 8 bits again would double the error of 8-bit weights.
            format = FORMATS["sym_int8"]
            is_wide = any(s.bits == 8 and not _holds_as_it_is(format, s, columns) for s in coded)
            return FORMATS["fp16"] if is_wide else format, why
        format = min(exact, key=lambda each: math.prod(each.stored_shape(rows, columns)))
        if (bits := min(each.bits for each in coded)) < format.bits:
            size = f"{8 * format.bytes_per_weight:.1f} bits a weight"
            self._notes[f"{bits}-bit weights kept their values in {format.name}, at {size}"] = None
        return format, ""

    def _unlike_columns(self, matrices: list[Joined[Any]], is_stack: bool, is_table: bool) -> str:
        """A table has no input to permute or to scale, and experts have no permutations."""
        for first, *others in (each.sources for each in matrices):
            if (first.order is not None and (is_stack or is_table)) or not all(
                _same(first.order, each.order) for each in others
            ):
                return "act-order"
            if (first.column_scale is not None and is_table) or not all(
                _same(first.column_scale, each.column_scale) for each in others
            ):
                return "global scales"
        return ""

    def _halved(self, layer: Layer, scales: Tensor, exponent: int) -> Tensor:
        if scales.dtype == torch.float16 and not exponent:
            return scales
        wanted = scales.float() * 2.0**exponent
        halves = wanted.half()
        if not halves.isfinite().all():
            raise layer.unsupported("has scales that exceed float16")
        if not torch.equal(halves.float(), wanted):
            error = float((halves.float() / wanted - 1)[wanted != 0].abs().max())
            self._rounded_scales[layer.name] = max(error, self._rounded_scales.get(layer.name, 0))
        return halves

    def _encoder(self, matrix: Any, source: Any, exponent: int, blamed: Layer) -> _Encoder:
        """For a source that the matrix's format holds."""
        format, columns = matrix.format, matrix.columns
        (dtype, group), *has_zeros = format.scaling.fields.values()
        if dtype == torch.float16:
            fields = [self._halved(blamed, source.scales, exponent)]
        else:
            fields = [
                source.scales.view(dtype) if dtype == torch.uint8 else source.scales.to(dtype)
            ]
        zeros = source.zeros
        if has_zeros:
            middle = torch.full_like(fields[0], source.middle, dtype=torch.uint8)
            fields.append(middle if zeros is None else zeros)

        def encode(rows: slice) -> list[Tensor]:
            codes = source.ordered_codes(rows)
            if source.kind == INTEGERS and not has_zeros:
                own = source.middle if zeros is None else source.spread(zeros, rows, columns)
                codes = codes - own + 2 ** (format.bits - 1)
            return [codes, *(source.spread(each, rows, columns, group) for each in fields)]

        return encode

    def _fill_rounding(
        self, ours: PackedMatrix, theirs: Matrix, name: str, why: str, blamed: Layer
    ) -> None:
        format: Any = ours.format

        def encoder(source: Any) -> _Encoder:
            if _holds_as_it_is(format, source, ours.columns):
                return self._encoder(ours, source, 0, blamed)

            def encode(rows: slice) -> list[Tensor]:
                codes, fields = format.quantize(values_of(Joined([source], theirs.height), rows))
                return [codes, *fields.values()]

            return encode

        if isinstance(format, TileFormat):
            _fill(ours, theirs, list(map(encoder, theirs.sources)))
        peaks = []
        for some, slab in ours.slabs():
            values = values_of(theirs, some)
            if not isinstance(format, TileFormat):
                slab.copy_(values)
            errors = format.decode(slab, ours.columns)[: len(values)] - values
            peaks.append(torch.stack([errors.abs().max(), values.abs().max()]))
        error, largest = torch.stack(peaks).amax(0).tolist()
        if not error <= _MOST_ERROR * largest < math.inf:
            raise blamed.unsupported(f"has {why}, and weights beyond the range of {format.name}")
        worst = self._rounded[format.name, why]
        worst[name] = max(worst.get(name, 0), error and error / largest)


def _fill_extras(matrix: PackedMatrix, source: Any, exponent: int) -> None:
    if not matrix.extras:
        return
    scale = matrix.extra("column_scale").fill_(2.0**-exponent)
    if source.column_scale is not None:
        scale *= source.column_scale
    if source.order is not None:
        scale.copy_(scale[source.order])
        matrix.extra("permutation").copy_(source.order)


def _fill(ours: PackedMatrix, theirs: Matrix, encoders: list[_Encoder]) -> None:
    format: Any = ours.format
    for some, slab in ours.slabs():
        codes, *fields = theirs.gather(some, lambda index, rows: encoders[index](rows))
        slab.copy_(format.pack(codes, dict(zip(format.scaling.fields, fields, strict=True))))


def _tables_of(model: nn.Module, stored: set[str]) -> set[str]:
    """The names of the embeddings' weights, and of the weights that have to serve as one."""
    tables = {f"{n}.weight" for n, each in model.named_modules() if isinstance(each, nn.Embedding)}
    tied: dict[str, str] = getattr(model, "all_tied_weights_keys", {})
    return tables | {name for name, source in tied.items() if source in tables - stored}
