"""Keeps PEFT from writing small changes into low-bit weights, where rounding would erase them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from .. import internals
from ..errors import warn_slow_path
from ..mixins import Mixin, extend
from ..quant import PackedWeight
from ..quant.convert import Target, pack
from ..quant.formats import FORMATS, Format
from ..quant.held_formats import held_recipe
from ..quant.modules import own_packed_weights
from ..settings import Settings, settings_of

_WIDENED = "_xpu_llm_widened"


def adopt(layer: Any) -> None:
    """Ready one of PEFT's modules for merging and for training."""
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


def _digest(weight: PackedWeight) -> int:
    return xxhash.xxh3_64_intdigest(weight.packed.cpu().view(torch.uint8).numpy().data)


class _Merge(NamedTuple):
    before: PackedWeight | None
    """None if it is unknown, as for an adapter that was merged before optimizing."""
    digest: int
    """Of what the merge left. Another adapter of a tied weight, or an edit, may change that."""


def _changed_floats(base: nn.Module, change: Callable[[], None]) -> dict[str, Tensor]:
    """What `change` makes of the packed weights, which stay as they are."""
    packed, parameters = own_packed_weights(base), internals.parameters_of(base)
    parameters.update({name: _as_floats(weight) for name, weight in packed.items()})
    try:
        change()
        # A merge may also assign new parameters.
        changed = {name: getattr(base, name).detach() for name in packed}
    finally:
        parameters.update(packed)
    return {
        name: values
        for name, values in changed.items()
        if not torch.equal(values, getattr(base, name).dequantize())
    }


def _store(base: nn.Module, name: str, values: Tensor, format: Format) -> None:
    weight = getattr(base, name)
    if format != weight.matrix.format:
        warn_slow_path(
            f"merging an adapter widens its layers to {format.name}, since fewer bits would round "
            "it away. Leave it unmerged, or merge it into the float model and then optimize that."
        )
        vars(base)[_WIDENED] = True
    weight.data = pack(Target({"": base}, format, name), values, weight.matrix.backend)


def settings_to_save(model: nn.Module) -> Settings:
    """The model's options, with the formats that merging adapters has given it."""
    settings = settings_of(model)
    if not any(_WIDENED in vars(module) for module in model.modules()):
        return settings
    held = held_recipe(model, settings.recipe)
    return replace(settings, low_bit=held.low_bit, mixed_precision=held.mixed_precision)


def forget_merges(module: nn.Module) -> None:
    """For a module whose weights are no longer packed."""
    vars(module).pop(_WIDENED, None)
    if isinstance(module, MergingLayer):
        vars(module).pop("merges", None)


class MergingLayer(Mixin):
    """Merges into a wider format, and unmerges to the very weights that there were before."""

    get_base_layer: Any
    merged: bool

    def _unmerged(self, name: str) -> PackedWeight | None:
        """The weight without this layer's adapters, if that is known."""
        weight, merge = getattr(self.get_base_layer(), name), vars(self).get("merges", {}).get(name)
        if not self.merged:
            return weight.detach()
        return merge.before if merge and merge.digest == _digest(weight) else None

    def merge(self, *args: Any, **kwargs: Any) -> None:
        base = self.get_base_layer()
        unmerged = {name: self._unmerged(name) for name in own_packed_weights(base)}
        merge = partial(super().merge, *args, **kwargs)  # type: ignore[misc]
        for name, values in _changed_floats(base, merge).items():
            weight, before = getattr(base, name), unmerged[name]
            _store(base, name, values, _wider(weight if before is None else before))
            vars(self).setdefault("merges", {})[name] = _Merge(before, _digest(weight))

    def unmerge(self) -> None:
        base = self.get_base_layer()
        unmerged = {name: self._unmerged(name) for name in own_packed_weights(base)}
        changed = _changed_floats(base, super().unmerge)  # type: ignore[misc]
        merges = vars(self).pop("merges", {})
        for name, before in unmerged.items():
            weight = getattr(base, name)
            if before is not None and name in merges:
                weight.data = before.with_data(before.packed.to(weight.device), weight.dtype)
            elif name in changed:
                _store(base, name, changed[name], _wider(weight))
