"""Experts that stay in host memory, and run there, in a model that is on a GPU."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import internals
from .mixtures import stacks_of
from .modules import LowBitExperts


class HostExperts(LowBitExperts):
    """Their inputs come to the host, and their result goes back."""

    host_backend = "auto"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = internals.leaves((args, kwargs))
        device = next(each.device for each in inputs if isinstance(each, Tensor))
        args, kwargs = internals.map_only(Tensor, Tensor.cpu, (args, kwargs))
        result = super().forward(*args, **kwargs)
        return internals.map_only(Tensor, lambda each: each.to(device), result)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            # Pipelines and trainers move a model to the device that it is on.
            like = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            stays = tensor.is_cpu and not (like.is_cpu or like.is_meta)
            return tensor.to(like.dtype) if stays else fn(tensor)

        return super()._apply(convert, recurse)


def routed_experts(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that could stay on the host. Every token reads all of a shared expert."""
    modules = model.named_modules()
    return {name: each for name, each in modules if stacks_of(each) and "shared" not in name}


def device_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """All but those of experts on the host."""
    hosted = (each for each in model.modules() if isinstance(each, HostExperts))
    skipped = {id(parameter) for each in hosted for parameter in each.parameters()}
    return (each for each in model.parameters() if id(each) not in skipped)
