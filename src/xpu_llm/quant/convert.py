"""Decides which weights of a model get which format, and converts them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .. import internals
from .formats import Format, vocabulary_format
from .matrix import PackedMatrix
from .modules import CONVERTIBLE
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


def weight_name(module_name: str) -> str:
    return f"{module_name}.weight".lstrip(".")


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches whole parts of a dotted name: "mlp.gate" is not "mlp.gate_proj"."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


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


def select(model: nn.Module, format: Format, keep: Sequence[str]) -> tuple[list[Target], list[str]]:
    """The float weights to convert, and notes on those that are left alone."""
    vocabulary = {
        module
        for getter in ("get_input_embeddings", "get_output_embeddings")
        for module in vocabulary_modules(model, getter)
    }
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
        else:
            targets.append(Target(group, vocabulary_format(format) if is_vocabulary else format))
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
    dtype: torch.dtype | None = None,
    consumed: Callable[[Tensor], None] | None = None,
) -> nn.Parameter:
    """The parameter that replaces the target's float `weight`."""
    transposed = all(isinstance(module, Conv1D) for module in target.modules.values())
    rows = weight.detach().T if transposed else weight.detach()
    matrix = PackedMatrix.encode(target.name, rows, target.format, backend, dtype, consumed)
    return PackedWeight(matrix, dtype or weight.dtype, transposed).as_parameter()
