"""Finds the experts and the routers of a mixture of experts."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from .. import internals


@dataclass(frozen=True)
class Stacking:
    """How a parameter holds its experts."""

    transposed: bool = False
    """Whether inputs come before outputs."""
    flat_count: int | None = None
    """The number of experts, if they are stacked along the rows of a 2-D parameter."""

    def as_stack(self, weight: Tensor) -> Tensor:
        """A view, as [expert, output, input]."""
        stack = weight.unflatten(0, (self.flat_count, -1)) if self.flat_count else weight
        return stack.mT if self.transposed else stack


_PROJECTIONS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
# Classes that `use_experts_implementation` does not describe in every version of Transformers:
# their parameters, and whether those are transposed.
_OTHER_CLASSES = {
    "*ParallelExperts": (("weight",), False),
    "AriaGroupedExpertsGemm": (("weight",), True),
    "Inkling*SharedExperts": (_PROJECTIONS, False),
    "Llama4TextExperts": (_PROJECTIONS, True),
    "LongcatFlashExperts": (_PROJECTIONS, False),
}
# These weigh residual streams, as a router does experts.
_STREAM_WEIGHTS = ("prediction_coefs", "correction_coefs", "block_inject_weight")
_OUTPUT_PROJECTIONS = ("down_proj", "w2")


def stacks_of(module: nn.Module) -> dict[str, Stacking]:
    """The module's own parameters that stack experts."""
    kind, parameters = type(module).__name__, internals.parameters_of(module)
    if kind == "DbrxExpertGLU":
        count = vars(module)["moe_num_experts"]
        return {name: Stacking(name == "w2", count) for name in ("w1", "v1", "w2")}
    stacked = [name for name, each in parameters.items() if each is not None and each.ndim == 3]
    if not stacked:
        return {}
    names: tuple[str, ...] = _PROJECTIONS
    transposed = vars(module).get("is_transposed")
    if transposed is None:
        known = (row for pattern, row in _OTHER_CLASSES.items() if fnmatchcase(kind, pattern))
        names, transposed = next(known, ((), False))
    return {name: Stacking(transposed) for name in stacked if name in names}


def first_projections(module: nn.Module) -> list[str]:
    """Those of `stacks_of` that multiply the module's own input."""
    return [name for name in stacks_of(module) if name not in _OUTPUT_PROJECTIONS]


def is_linear_in_up(module: nn.Module) -> bool:
    """Whether a factor on the experts' up projections reaches their down projections as it is."""
    if (gating := internals.gating_of(module)) is None:
        return type(module).__name__ == "Llama4TextExperts"
    if hasattr(module, "gate_up_proj_bias") or not getattr(module, "is_concatenated", True):
        return False
    # Large enough to meet any clamp.
    up = torch.logspace(-2, 6, module.get_parameter("down_proj").shape[-1], device="cpu")[None]
    once, twice = (gating(torch.cat([torch.ones_like(up), by * up], 1)) for by in (1, -2))
    return torch.equal(-2 * once, twice)


def unknown_stacks(model: nn.Module) -> list[str]:
    """Parameters that look like experts, in a module that `stacks_of` does not know."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if "expert" in f"{path} {type(module).__name__}".lower()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and min(parameter.shape[1:]) > 1 and name not in stacks_of(module)
    ]


def routers(model: nn.Module) -> set[nn.Module]:
    """What chooses or weighs experts. It is small, and its rounding would change the choice."""
    found: set[nn.Module] = set()
    for parent in model.modules():
        children = dict(parent.named_children())
        has_experts = any("experts" in name or stacks_of(each) for name, each in children.items())
        for name, child in children.items():
            is_linear = isinstance(child, nn.Linear)
            is_named = "router" in name or (has_experts and "Router" in type(child).__name__)
            if (
                (is_named and (has_experts or is_linear))
                or (name == "gate" and has_experts)
                or name in _STREAM_WEIGHTS
                or ("gate" in name and is_linear and child.out_features == 1)
            ):
                found.update(child.modules())
    return found
