"""Reads the layers that PEFT puts in a model. PEFT itself is not imported: it may be absent."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..families.spec import NotFusable
from ..mixins import original_class


class LowRankTerm(NamedTuple):
    """`scale * up(down(x))`, which is added to a linear's output."""

    down: nn.Module
    up: nn.Module
    scale: float


def is_from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def is_lora(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__module__ == "peft.tuners.lora.layer" and cls.__name__ == "Linear"


def refuse(module: nn.Module) -> None:
    """For a place where ops read the module's weights, which would leave its adapters out."""
    if is_from_peft(module):
        cls = original_class(module)
        raise NotFusable(
            f"a {cls.__module__}.{cls.__name__} is an adapter that the fused tier does not have "
            "in that place; merge_and_unload() removes it"
        )


def parts_of(embedding: nn.Module, modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The modules in LoRA linears and in an adapted embedding, but for those that they wrap."""
    layers = [embedding] * is_from_peft(embedding) + list(filter(is_lora, modules))
    wrapped = {getattr(layer, "base_layer", None) for layer in layers}
    return {part for layer in layers for part in layer.modules()} - wrapped


def scale_tensors(modules: Iterable[Any]) -> list[list[Tensor]]:
    """The scales that hotswapping fills in place, in a list for each device."""
    by_device = defaultdict(list)
    for layer in filter(is_lora, modules):
        for scale in layer.scaling.values():
            if isinstance(scale, Tensor) and not scale.is_meta:
                by_device[scale.device].append(scale)
    return list(by_device.values())


def low_rank_terms(layer: Any) -> list[LowRankTerm]:
    """What a linear's adapters add to it now."""
    if not is_lora(layer):
        return []
    if layer.disable_adapters and layer.merged:
        # As its own forward would.
        layer.unmerge()
    if layer.disable_adapters or layer.merged:
        return []
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    for name in names:
        if name in layer.lora_variant:
            kind = type(layer.lora_variant[name]).__name__
            raise NotFusable(f"the adapter {name!r} is a {kind}; merge_and_unload() removes it")
        dropout = layer.lora_dropout[name]
        if dropout.training and not isinstance(dropout, nn.Identity):
            raise NotFusable(f"the adapter {name!r} is in training mode; call model.eval()")
    return [
        LowRankTerm(layer.lora_A[name], layer.lora_B[name], float(layer.scaling[name]))
        for name in names
    ]
