"""Decides which weights of a model get which format, and converts them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .. import internals
from .encoding import encode
from .formats import Format
from .levels import Floats
from .matrix import PackedMatrix
from .modules import CONVERTIBLE
from .recipe import Recipe, layer_index, matches
from .tiles import TileFormat
from .weight import PackedWeight

# Adapters are small, and have to stay trainable.
_ADAPTER_PARTS = ["lora_*"]


@dataclass(frozen=True)
class Target:
    """One weight to convert, and every module that shares it, by name."""

    modules: dict[str, nn.Module]
    format: Format

    @property
    def name(self) -> str:
        return weight_name(next(iter(self.modules)))

    @property
    def scales_columns(self) -> bool:
        """Floats have a range of their own for each weight, and take their inputs unrounded."""
        return isinstance(self.format, TileFormat) and not isinstance(self.format.levels, Floats)

    def input_squares(self, statistics: Mapping[str, Tensor]) -> Tensor | None:
        names = map(weight_name, self.modules)
        return next((statistics[name] for name in names if name in statistics), None)


def weight_name(module_name: str) -> str:
    return f"{module_name}.weight".lstrip(".")


def packed_weights(model: nn.Module) -> Iterator[tuple[str, PackedWeight]]:
    """A tied weight comes once under each of its names."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if isinstance(parameter, PackedWeight):
            yield name, parameter


def vocabulary_modules(model: nn.Module, getter: str) -> list[nn.Module]:
    """What `get_input_embeddings` or `get_output_embeddings` gives, anywhere in the model."""
    found = []
    for module in model.modules():
        try:
            found.append(getattr(module, getter)())
        except (AttributeError, NotImplementedError):
            continue
    return [module for module in found if isinstance(module, nn.Module)]


def _sharing_groups(model: nn.Module) -> list[dict[str, nn.Module]]:
    """Modules by the `weight` that they hold. While loading, ties exist only as names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    promised = getattr(model, "all_tied_weights_keys", None) or {}
    groups: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        weight = parameters.get(weight_name(name))
        if weight is not None and weight.is_meta:
            weight = parameters.get(promised.get(weight_name(name), ""), weight)
        if weight is not None:
            groups[id(weight)][name] = module
    return list(groups.values())


def select(model: nn.Module, recipe: Recipe, keep: Sequence[str]) -> tuple[list[Target], list[str]]:
    """The float weights to convert, and notes on those that are left alone."""
    vocabulary = {
        module
        for getter in ("get_input_embeddings", "get_output_embeddings")
        for module in vocabulary_modules(model, getter)
    }
    every = [
        n for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, CONVERTIBLE)
    ]
    recipe.check_patterns(every)
    layers = 1 + max((layer_index(name) or 0 for name in every), default=0)
    targets, left = [], defaultdict(list)
    for group in _sharing_groups(model):
        modules = list(group.values())
        name, weight = next(iter(group)), modules[0].weight
        if isinstance(weight, PackedWeight) or not any(isinstance(m, CONVERTIBLE) for m in modules):
            continue
        assert isinstance(weight, Tensor)
        is_vocabulary = any(module in vocabulary for module in modules)
        if any(matches(each, keep) for each in group):
            left["listed in modules_to_not_convert, or tied to a module that is"].append(name)
        elif any(
            matches(each, [*_ADAPTER_PARTS, *internals.fp32_modules(model)]) for each in group
        ):
            left["adapters, or modules that the model keeps in float32"].append(name)
        elif not is_vocabulary and any(isinstance(module, nn.Embedding) for module in modules):
            left["tables other than the token embedding"].append(name)
        elif not _is_plain_matrix(weight, modules):
            left["not plain float matrices"].append(name)
        elif (format := recipe.format_for(list(group), is_vocabulary, layers)) is None:
            left["low_bit gives them no format"].append(name)
        else:
            targets.append(Target(group, format))
    return targets, [f"left as they are ({why}): {_some(names)}" for why, names in left.items()]


def _is_plain_matrix(weight: Tensor, modules: list[nn.Module]) -> bool:
    return (
        type(weight) is nn.Parameter
        and weight.is_floating_point()
        and weight.dtype.itemsize > 1
        and weight.ndim == 2
        and weight.numel() > 0
        and all(isinstance(module, CONVERTIBLE) for module in modules)
        # Such an embedding rewrites its table on every lookup.
        and all(getattr(module, "max_norm", None) is None for module in modules)
    )


def _some(names: list[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def pack(
    target: Target,
    weight: Tensor,
    backend: str,
    input_squares: Tensor | None = None,
    dtype: torch.dtype | None = None,
    consumed: Callable[[Tensor], None] | None = None,
) -> nn.Parameter:
    """The parameter that replaces the target's float `weight`."""
    transposed = all(isinstance(module, Conv1D) for module in target.modules.values())
    matrix = encode(
        target.name,
        weight.detach().T if transposed else weight.detach(),
        target.format,
        backend,
        scales_columns=target.scales_columns,
        input_squares=input_squares,
        dtype=dtype,
        consumed=consumed,
    )
    return PackedWeight(matrix, dtype or weight.dtype, transposed).as_parameter()


def empty_weight(
    module: Any, format: Format, backend: str, device: torch.device, extras: Sequence[str] = ()
) -> nn.Parameter:
    """A packed weight for a convertible module, whose `matrix` is still to be filled."""
    transposed = isinstance(module, Conv1D)
    rows, columns = module.weight.shape[:: -1 if transposed else 1]
    matrix = PackedMatrix.empty(format, rows, columns, backend, device, extras)
    return PackedWeight(matrix, module.weight.dtype, transposed).as_parameter()
