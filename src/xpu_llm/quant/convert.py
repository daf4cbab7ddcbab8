"""Decides which weights of a model get which format, and converts them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .. import internals
from .encoders import encoder_modules
from .encoding import encode
from .experts import PackedExperts
from .formats import FORMATS, Format
from .inputs import Inputs
from .levels import Floats
from .matrix import PackedMatrix
from .mixtures import routers, stacks_of, unknown_stacks
from .modules import CONVERTIBLE
from .recipe import Recipe, check_kept, depths_of, matches
from .stack import ExpertStack
from .tiles import TileFormat
from .weight import PackedWeight

# Adapters are small, and have to stay trainable.
_ADAPTER_PARTS = ["lora_*", "modules_to_save"]
# Larger than any table of positions. Per-layer and n-gram embeddings can outweigh all else.
_LARGE_TABLE = 1 << 26


@dataclass(frozen=True)
class Target:
    """One weight to convert, and every module that shares it, by name."""

    modules: dict[str, nn.Module]
    format: Format
    attribute: str = "weight"

    @property
    def names(self) -> list[str]:
        return [weight_name(name, self.attribute) for name in self.modules]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def module(self) -> nn.Module:
        return next(iter(self.modules.values()))

    @property
    def scales_columns(self) -> bool:
        """Floats have a range of their own for each weight, and take their inputs unrounded."""
        return isinstance(self.format, TileFormat) and not isinstance(self.format.levels, Floats)


def weight_name(module_name: str, attribute: str = "weight") -> str:
    return f"{module_name}.{attribute}".lstrip(".")


def stack_names(model: nn.Module) -> list[str]:
    """Patterns match these as they match modules: "down_proj" also means the experts' one."""
    modules = model.named_modules(remove_duplicate=False)
    return [weight_name(name, each) for name, module in modules for each in stacks_of(module)]


def packed_weights(model: nn.Module) -> Iterator[tuple[str, PackedWeight]]:
    """Experts too. A tied weight comes once under each of its names."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if isinstance(parameter, PackedWeight):
            yield name, parameter


def vocabulary_modules(model: nn.Module, *getters: str) -> list[nn.Module]:
    """What these methods give anywhere in the model: by default, embeddings and heads."""
    found = []
    for getter in getters or ("get_input_embeddings", "get_output_embeddings"):
        for module in model.modules():
            with suppress(AttributeError, NotImplementedError):
                found.append(getattr(module, getter)())
    return [module for module in found if isinstance(module, nn.Module)]


def _sharing_groups(model: nn.Module) -> list[tuple[str, dict[str, nn.Module]]]:
    """Modules by the weight that they hold, and its attribute. While loading, ties are names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    promised = getattr(model, "all_tied_weights_keys", None) or {}
    groups: dict[tuple[str, int], dict[str, nn.Module]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        for attribute in dict.fromkeys(["weight", *stacks_of(module)]):
            weight = parameters.get(weight_name(name, attribute))
            if weight is not None and weight.is_meta:
                weight = parameters.get(promised.get(weight_name(name, attribute), ""), weight)
            if weight is not None:
                groups[attribute, id(weight)][name] = module
    return [(attribute, group) for (attribute, _), group in groups.items()]


def _convertible_names(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, each in modules if isinstance(each, CONVERTIBLE)] + stack_names(model)


def module_names(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, _ in modules if name] + stack_names(model)


def check_names(model: nn.Module, recipe: Recipe, keep: Sequence[str]) -> None:
    """Raise for a pattern that matches nothing."""
    recipe.check_patterns(_convertible_names(model))
    check_kept(keep, module_names(model))


def _is_large_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.weight.numel() >= _LARGE_TABLE


def select(
    model: nn.Module, recipe: Recipe, keep: Sequence[str], spent: Mapping[str, str] | None = None
) -> tuple[list[Target], list[str]]:
    """The float weights to convert, and notes on those that are left alone.

    `spent` has the formats that a budget of bits has given, by the names of weights.
    """
    vocabulary = set(vocabulary_modules(model))
    depths = depths_of(module_names(model))
    routing, encoders = routers(model), encoder_modules(model)
    targets, left = [], defaultdict(list)
    for attribute, group in _sharing_groups(model):
        modules = list(group.values())
        weight = getattr(modules[0], attribute)
        is_stack = all(attribute in stacks_of(module) for module in modules)
        is_known = is_stack or any(isinstance(module, CONVERTIBLE) for module in modules)
        if isinstance(weight, PackedWeight) or not is_known:
            continue
        names = [weight_name(each, attribute) if is_stack else each for each in group]
        name = names[0]
        is_vocabulary = any(module in vocabulary or _is_large_table(module) for module in modules)
        if any(matches(each, keep) for each in names):
            left["listed in modules_to_not_convert, or tied to a module that is"].append(name)
        elif any(
            matches(each, [*_ADAPTER_PARTS, *internals.fp32_modules(model)]) for each in names
        ):
            left["adapters, or modules that the model keeps in float32"].append(name)
        elif any(module in routing for module in modules):
            left["routers, which choose or weigh experts"].append(name)
        elif not is_vocabulary and any(isinstance(module, nn.Embedding) for module in modules):
            left["small tables other than the token embedding"].append(name)
        elif not _is_plain(weight) or not (is_stack or _is_matrix(weight, modules)):
            left["not plain float matrices"].append(name)
        elif (
            format := recipe.format_for(names, is_vocabulary, depths, modules[0] in encoders)
        ) is None:
            left["low_bit gives them no format"].append(name)
        else:
            given = (spent or {}).get(weight_name(next(iter(group)), attribute))
            targets.append(Target(group, FORMATS[given] if given else format, attribute))
    if unknown := unknown_stacks(model):
        left["experts of an unknown kind"] = unknown
    return targets, [left_alone(why, names) for why, names in left.items()]


def _is_plain(weight: Tensor) -> bool:
    return (
        type(weight) is nn.Parameter
        and weight.is_floating_point()
        and weight.dtype.itemsize > 1
        and weight.numel() > 0
    )


def _is_matrix(weight: Tensor, modules: list[nn.Module]) -> bool:
    return (
        weight.ndim == 2
        and all(isinstance(module, CONVERTIBLE) for module in modules)
        # Such an embedding rewrites its table on every lookup.
        and all(getattr(module, "max_norm", None) is None for module in modules)
    )


def left_alone(why: str, names: list[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"left as they are ({why}): {', '.join(names[:most])}{more}"


def pack(
    target: Target,
    weight: Tensor,
    backend: str,
    inputs: Inputs | None = None,
    dtype: torch.dtype | None = None,
    consumed: Callable[[Tensor], None] | None = None,
) -> nn.Parameter:
    """The parameter that replaces the target's float `weight`."""
    weight, stacking = weight.detach(), stacks_of(target.module).get(target.attribute)
    transposed = all(isinstance(module, Conv1D) for module in target.modules.values())
    packed = encode(
        target.name,
        stacking.as_stack(weight) if stacking else weight.T if transposed else weight,
        target.format,
        backend,
        scales_columns=target.scales_columns,
        inputs=inputs,
        dtype=dtype,
        consumed=consumed,
    )
    dtype = dtype or weight.dtype
    if stacking:
        return PackedExperts(packed, dtype, stacking.transposed, weight.ndim == 2).as_parameter()
    return PackedWeight(packed, dtype, transposed).as_parameter()


def empty_weight(
    module: nn.Module,
    attribute: str,
    format: Format,
    backend: str,
    device: torch.device,
    extras: Sequence[str] = (),
) -> nn.Parameter:
    """A packed weight for a convertible module, whose `matrix` is still to be filled."""
    old = getattr(module, attribute)
    if (stacking := stacks_of(module).get(attribute)) is not None:
        count, rows, columns = stacking.as_stack(old).shape
        stack = ExpertStack.empty(format, count, rows, columns, backend, device, extras)
        return PackedExperts(stack, old.dtype, stacking.transposed, old.ndim == 2).as_parameter()
    if attribute != "weight" or not isinstance(module, CONVERTIBLE):
        raise ValueError(f"The {attribute} of a {type(module).__name__} cannot be packed.")
    transposed = isinstance(module, Conv1D)
    rows, columns = old.shape[:: -1 if transposed else 1]
    matrix = PackedMatrix.empty(format, rows, columns, backend, device, extras)
    return PackedWeight(matrix, old.dtype, transposed).as_parameter()
