"""Keeps PEFT from writing small changes into low-bit weights, where rounding would erase them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import internals
from ..errors import warn_slow_path
from ..mixins import Mixin, extend
from ..patches.adapters import is_from_peft
from ..quant import PackedWeight
from ..quant.convert import Target, pack
from ..quant.formats import FORMATS, Format
from ..quant.modules import own_packed_weights


class AdaptableModel(Mixin, nn.Module):
    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        # PEFT tells a model nothing, but walks through it after adding layers and before merging.
        for name, module in super().named_modules(*args, **kwargs):
            if not torch.compiler.is_compiling() and is_from_peft(module):
                _adopt(module)
            yield name, module

    def save_low_bit(self, *args: Any, **kwargs: Any) -> None:
        if any(map(is_from_peft, self.modules())):
            raise ValueError(
                "This model has adapters. Save those with the PEFT model's save_pretrained(), or "
                "call merge_and_unload() first."
            )
        super().save_low_bit(*args, **kwargs)  # type: ignore[misc]


def _adopt(layer: Any) -> None:
    children = internals.children_of(layer)
    if "base_layer" in children and hasattr(layer, "merge"):
        extend(layer, MergingLayer)
    if "modules_to_save" in children:
        # PEFT trains these copies, and saves them with the adapter.
        for module in children["modules_to_save"].modules():
            for name, weight in own_packed_weights(module).items():
                setattr(module, name, _as_floats(weight))


def _as_floats(weight: PackedWeight) -> nn.Parameter:
    with torch.inference_mode(False):
        return nn.Parameter(weight.dequantize().contiguous(), weight.requires_grad)


def _wider(weight: PackedWeight) -> Format:
    if weight.matrix.format.bits < 8:
        return FORMATS["sym_int8"]
    if weight.matrix.format.bits > 8:
        return weight.matrix.format
    return FORMATS["bf16" if weight.dtype == torch.bfloat16 else "fp16"]


@contextmanager
def _unpacked(module: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """The module has floats in place of its packed weights."""
    packed = own_packed_weights(module)
    floats = {name: _as_floats(weight) for name, weight in packed.items()}
    internals.parameters_of(module).update(floats)
    try:
        yield floats
    finally:
        internals.parameters_of(module).update(packed)


class MergingLayer(Mixin):
    """Merges into a wider format, and unmerges to the very weights that there were before."""

    get_base_layer: Any

    def merge(self, *args: Any, **kwargs: Any) -> None:
        base = self.get_base_layer()
        with _unpacked(base) as floats:
            super().merge(*args, **kwargs)  # type: ignore[misc]
            # A merge may also assign new parameters.
            merged = {name: getattr(base, name).detach() for name in floats}
        for name, weight in own_packed_weights(base).items():
            if torch.equal(merged[name], weight.dequantize()):
                continue
            unmerged = vars(self).setdefault("unmerged", {}).setdefault(name, weight.detach())
            format = _wider(unmerged)
            if format != unmerged.matrix.format:
                warn_slow_path(
                    f"merging an adapter widens its layers to {format.name}, since fewer bits "
                    "would round it away. Leave it unmerged, or merge it into the float model and "
                    "then optimize that."
                )
            weight.data = pack(
                Target({"": base}, format, name), merged[name], weight.matrix.backend
            )

    def unmerge(self) -> None:
        base = self.get_base_layer()
        unmerged = vars(self).pop("unmerged", None)
        if unmerged is None:
            # It was merged as floats.
            return super().unmerge()  # type: ignore[misc]
        with _unpacked(base):
            super().unmerge()  # type: ignore[misc]
        for name, before in unmerged.items():
            weight = getattr(base, name)
            weight.data = before.with_data(before.packed.to(weight.device), weight.dtype)
