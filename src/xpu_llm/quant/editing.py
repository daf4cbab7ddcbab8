"""Quantizes new values for a matrix that is already packed. The old one is never written to."""

import math

import torch
from torch import Tensor

from .encoding import check_range, encode_like
from .matrix import PackedMatrix
from .tiles import TileFormat

# The rounding error that an edit may have, as a share of the change that it makes.
_MOST_LOST = 1 / 3
_COMPARED_ROWS = 1024


def loaded(old: PackedMatrix, weight: Tensor) -> PackedMatrix:
    """For values that stand by themselves, however close to the old ones they are."""
    changed = (old.decode(weight.dtype) != weight).any(1)
    return encode_like(old, weight) if changed.all() else _with_rows(old, weight, changed)


def edited(old: PackedMatrix, weight: Tensor) -> PackedMatrix:
    """Raises if rounding would undo the change, or drown it."""
    before = old.decode(weight.dtype)
    changed = (before != weight).any(1)
    if not changed.any():
        return old
    # The old column scales suit what is left of the old values, and new ones suit new values.
    candidates = [encode_like(old, weight)] if old.extras and changed.all() else []
    candidates.append(_with_rows(old, weight, changed))
    errors = [_distance(each.decode(weight.dtype), weight) for each in candidates]
    change = _distance(before, weight)
    if min(errors) > _MOST_LOST * change:
        raise RuntimeError(
            f"{old.format.name} would round this change away: the error would be "
            f"{min(errors) / change:.0%} of it, so the weight was left as it was. Edit the float "
            "model and then optimize it, or use a LoRA adapter, or give the module a float weight: "
            "module.weight = torch.nn.Parameter(module.weight.dequantize())."
        )
    return candidates[errors.index(min(errors))]


def resized(old: PackedMatrix, weight: Tensor) -> PackedMatrix:
    """Where rows were only added or removed at the end, the others keep their codes."""
    kept = min(len(weight), old.rows)
    if not kept or not torch.equal(old.decode(weight.dtype)[:kept], weight[:kept]):
        return encode_like(old, weight)
    return _with_rows(old, weight, torch.arange(len(weight), device=weight.device) >= kept)


def _distance(a: Tensor, b: Tensor) -> float:
    pairs = zip(a.split(_COMPARED_ROWS), b.split(_COMPARED_ROWS), strict=True)
    return math.hypot(*(float(torch.dist(x.float(), y.float())) for x, y in pairs))


def _with_rows(old: PackedMatrix, weight: Tensor, changed: Tensor) -> PackedMatrix:
    """Unchanged rows keep their codes, as rounding again would move them."""
    format = old.format
    if not isinstance(format, TileFormat):
        unchanged = ~changed[: old.rows]
        new = encode_like(old, weight)
        new.data[: old.rows][unchanged] = old.data[: new.rows][unchanged]
        return new
    new = PackedMatrix.empty(
        format, len(weight), old.columns, old.backend, old.data.device, old.extras
    )
    for name in old.extras:
        new.extra(name).copy_(old.extra(name))
    segment = new.segment()
    segment.data.zero_()[: len(old.segment().data)] = old.segment().data[: len(segment.data)]
    for rows, slab in new.slabs():
        values, is_new = weight[rows].detach().float(), changed[rows, None]
        if not is_new.any():
            continue
        if segment.permutation is not None:
            values = values[:, segment.permutation]
        if segment.column_scale is not None:
            values = values / segment.column_scale
        check_range("The new weight", float(values.abs().amax()), format)
        codes, fields = format.unpack(slab, old.columns)
        new_codes, new_fields = format.quantize(values)
        fields = {key: _merged(is_new, new_fields[key], each) for key, each in fields.items()}
        slab.copy_(format.pack(_merged(is_new, new_codes, codes), fields))
    return new


def _merged(is_new: Tensor, new: Tensor, padded_old: Tensor) -> Tensor:
    return torch.where(is_new, new, padded_old[: len(new), : new.shape[1]])
