"""Packs a layer's experts as they are read, where Transformers would first stack their floats."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    Concatenate,
    Interleave,
    MergeModulelist,
    Transpose,
    WeightConverter,
)

from ..quant.convert import Target, empty_weight
from ..quant.encoding import extras_for, fill
from ..quant.inputs import Inputs
from ..quant.mixtures import stacks_of
from ..quant.unstacked import Release, Unstacked


class StreamingConverter(WeightConverter):
    """Hands experts to our quantizer without a copy of them all."""

    __slots__ = ()

    def convert(self, layer_name: str, model: Any = None, **kwargs: Any) -> Any:
        quantizer = kwargs.get("hf_quantizer")
        if layer_name in getattr(quantizer, "streamed", ()):
            floats = self._floats(model.get_parameter(layer_name).shape)
            if floats is not None:
                return {layer_name: quantizer.quantize(model, layer_name, floats)}  # type: ignore[union-attr]
        return super().convert(layer_name, model, **kwargs)

    def _floats(self, shape: torch.Size) -> Tensor | Unstacked | None:
        """None for a conversion that needs the whole stack."""
        found: Any = self.collected_tensors
        lists = [found[pattern] for pattern in self.source_patterns if found.get(pattern)]
        if len(self.target_patterns) > 1 or not lists:
            return None
        # With a wrong count of any part, the quantizer refuses the shape.
        count = next((len(each) for each in lists if len(each) != shape[0]), shape[0])
        apart = partial(Unstacked, (count, *shape[1:]), list(zip(*lists, strict=False)))
        is_one = len(lists) == len(lists[0]) == 1
        match self.operations:
            case [MergeModulelist(dim=0)] if len(lists) == 1:
                return apart()
            case [MergeModulelist(dim=0), Concatenate(dim=1 | 2 as dim)]:
                return apart(partial(torch.cat, dim=dim - 1))
            case [Transpose() as turn] if is_one:
                stack = lists[0][0]()
                is_right = turn.check_dims and stack.shape == shape
                return stack if is_right else stack.transpose(turn.dim0, turn.dim1)
            case [Interleave(dim=1) as op] if is_one:
                stack = lists[0][0]()
                readers = [(partial(stack.narrow, 0, index, 1),) for index in range(len(stack))]
                return Unstacked(stack.shape, readers, lambda x: op.convert({0: x}, [], [0])[0][0])
        return None


def _stacked(stack: Tensor, release: Release) -> Iterator[Tensor]:
    for expert in stack:
        yield expert
        release(expert if expert.is_contiguous() else expert.T)


def pack_experts(
    target: Target,
    floats: Tensor | Unstacked,
    backend: str,
    inputs: Inputs | None,
    device: torch.device,
    release: Release,
    check_shape: Callable[[str, Sequence[int], Sequence[int]], None],
) -> nn.Parameter:
    """As `pack`, on a `device` to which only one expert's floats come at a time."""
    stacking = stacks_of(target.module)[target.attribute]
    outline = stacking.as_stack(getattr(target.module, target.attribute))
    extras = extras_for(outline.shape[1], target.scales_columns)
    weight: Any = empty_weight(
        target.module, target.attribute, target.format, backend, device, extras
    )
    if weight.is_meta:
        return weight
    experts: Iterator[Tensor]
    if isinstance(floats, Unstacked):
        experts = map(stacking.as_stack, floats.experts(release))
    else:
        experts = _stacked(stacking.as_stack(floats.detach()), release)
    for index, expert in enumerate(experts):
        name = f"Expert {index} of {target.name}"
        check_shape(name, expert.shape, outline.shape[1:])
        own = inputs and inputs.of_expert(index)
        fill(weight.matrix.expert(index), name, expert.to(device), own, outline.dtype)
    return weight
