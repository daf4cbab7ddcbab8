"""Notices, cheaply, any change to the modules that a plan was read from."""

import operator
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from torch import Tensor, nn

from .. import internals
from ..compiler import adapters
from ..mixins import original_class
from ..quant import PackedWeight

_matrix = operator.attrgetter("matrix.identity", "transposed")
_forward = operator.attrgetter("forward")


class Guards:
    """Each check is a loop in C: one in Python would cost as much as a small model's layer."""

    def __init__(
        self,
        modules: Iterable[nn.Module],
        others: Iterable[dict[str, Any]] = (),
        parents: Iterable[nn.Module] = (),
        classes: Iterable[type] = (),
    ) -> None:
        """Of `parents`, only the children are guarded: holding one would be a reference cycle."""
        modules = list(modules)
        holders = [
            holder
            for module in modules
            for holder in (internals.parameters_of(module), internals.buffers_of(module))
        ]
        tensors = [tensor for holder in holders for tensor in holder.values() if tensor is not None]
        self._holders = [holder for holder in holders for _ in holder]
        self._names = [name for holder in holders for name in holder]
        self._tensors = list(map(dict.get, self._holders, self._names))
        self._packed = [tensor for tensor in tensors if isinstance(tensor, PackedWeight)]
        self._plain = [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter)]
        self._classes = [*{*map(type, modules), *map(original_class, modules)}, *classes]
        self._facts = self._read_facts()
        self._scales = adapters.scale_tensors(modules)
        self._scale_values = self._read_scales()

        children = filter(None, map(internals.children_of, [*modules, *parents]))
        self._dicts = [*map(vars, modules), *children]
        self._copies = [dict(each) for each in self._dicts]
        for entries in [*others, *map(vars, filter(adapters.is_lora, modules))]:
            self._dicts.append(entries)
            # A config's lists can be edited in place, and so are an adapter's scales.
            self._copies.append(
                {
                    key: copy(value) if type(value) in (list, dict) else value
                    for key, value in entries.items()
                }
            )
        self._hooks = [hooks for module in modules for hooks in internals.forward_hooks_of(module)]
        self._hooks += internals.global_forward_hooks()

    def _read_facts(self) -> tuple[list[Any], ...]:
        return (
            list(map(_matrix, self._packed)),
            list(map(Tensor.data_ptr, self._plain)),
            # `weight.data = weight.data[:n]` keeps the address.
            list(map(Tensor.size, self._plain)),
            list(map(Tensor.stride, self._plain)),
            list(map(_forward, self._classes)),
        )

    def _read_scales(self) -> list[Any]:
        # Stacked, so that a GPU is waited for once.
        return [torch.stack(each).tolist() for each in self._scales]

    def unchanged(self) -> bool:
        try:
            return (
                self._dicts == self._copies
                and all(map(operator.is_, map(dict.get, self._holders, self._names), self._tensors))
                and self._read_facts() == self._facts
                and (not self._scales or self._read_scales() == self._scale_values)
            )
        except (RuntimeError, ValueError):
            # An attribute was replaced by an array, which has no single truth value.
            return False

    def _all_hooks(self) -> Iterator[Any]:
        return (hook for each in filter(None, self._hooks) for hook in each.values())

    def has_hooks(self) -> bool:
        return not all(
            internals.is_capture_hook(hook) or internals.is_input_grad_hook(hook)
            for hook in self._all_hooks()
        )

    def needs_grad(self) -> bool:
        tensors = chain(self._plain, self._packed)
        return any(tensor.requires_grad for tensor in tensors) or any(
            map(internals.is_input_grad_hook, self._all_hooks())
        )


def has_own_forward(module: nn.Module, hub_kernels: bool) -> bool:
    """Whether something has replaced the instance's forward with one that may compute otherwise."""
    forward = vars(module).get("forward")
    hook, wrapped = internals.accelerate_hook_of(module)
    if type(hook) is AlignDevicesHook and not hook.offload:
        forward = wrapped
    if forward is None or getattr(forward, "__func__", None) is type(module).forward:
        return False
    # Transformers' hub kernels promise the same result, and the self-check holds them to it.
    return not (hub_kernels and hook is None and hasattr(type(module), "kernel_layer_name"))
