"""Notices, cheaply, any change to the modules that a plan was read from."""

import operator
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from itertools import chain
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from torch import Tensor, nn

from .. import internals
from ..backends import cpu
from ..compiler import adapters
from ..mixins import original_class
from ..quant import PackedWeight
from ..quant.packed_data import PackedData

_matrix = operator.attrgetter("matrix.identity", "transposed")
_forward = operator.attrgetter("forward")


class Stamps:
    """Quick enough for every token: a stamp differs after a change to anything that is watched."""

    def __init__(self, watched: list[Any], tensors: Iterable[Tensor] = ()) -> None:
        """`watched` are dicts, classes and lists."""
        unique = {id(each): each for each in watched}.values()
        self._lists = [each for each in unique if type(each) is list]
        self._dicts = [each for each in unique if type(each) is not list]
        self._tensors = list(tensors)
        self._matrices = [each for each in self._tensors if each.ndim > 1]
        addresses = [at for each in self._tensors for at in internals.header_addresses(each)]
        self._version = cpu.dict_versions(self._dicts, addresses)

    def read(self) -> tuple[Any, ...]:
        return (
            self._version(),
            PackedData.last_move,
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.numel, self._tensors),
            *map(Tensor.stride, self._matrices),
            *map(tuple, self._lists),
        )


def stamps_of(all_guards: list["Guards"]) -> Callable[[], Any]:
    """While two calls give equal values, all of the guards hold, and there is no new hook."""
    watched = [each for guards in all_guards for each in guards.watched]
    read = Stamps(watched, (each for guards in all_guards for each in guards.plain)).read
    scales = [guards.read_scales for guards in all_guards if guards.read_scales()]
    return (lambda: (read(), [each() for each in scales])) if scales else read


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
        self._modules = modules = list(modules)
        self._types = list(map(type, modules))
        self._originals = list(map(original_class, modules))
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
        self.plain = [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter)]
        self._classes = [*{*self._types, *self._originals}, *classes]
        self._scales = adapters.scale_tensors(modules)
        self._facts = self._read_facts()

        children = filter(None, map(internals.children_of, [*modules, *parents]))
        self._dicts = [*map(vars, modules), *children]
        self._copies = [dict(each) for each in self._dicts]
        self._first_other = len(self._dicts)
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
        self._stamp: Any = None
        self._watch()

    def _watch(self) -> None:
        entries = chain.from_iterable(map(dict.values, self._dicts[self._first_other :]))
        inner = [value for value in entries if type(value) in (list, dict)]
        classes = (base for each in self._classes for base in each.__mro__[:-1])
        self.watched = [*self._dicts, *self._holders, *self._hooks, *inner, *classes]
        self._stamps = Stamps(self.watched)

    def _read_facts(self) -> tuple[list[Any], ...]:
        return (
            list(map(_matrix, self._packed)),
            list(map(Tensor.data_ptr, self.plain)),
            # `weight.data = weight.data[:n]` keeps the address.
            list(map(Tensor.size, self.plain)),
            list(map(Tensor.stride, self.plain)),
            list(map(_forward, self._classes)),
            self.read_scales(),
        )

    def read_scales(self) -> list[Any]:
        # Stacked, so that a GPU is waited for once.
        return [torch.stack(each).tolist() for each in self._scales]

    def unchanged(self) -> bool:
        try:
            if ((stamps := self._stamps), stamps.read()) != self._stamp:
                # Before comparing, so that a change by another thread shows in one or the other.
                self._watch()
                stamp = (stamps := self._stamps), stamps.read()
                held = map(dict.get, self._holders, self._names)
                if self._dicts != self._copies or not all(map(operator.is_, held, self._tensors)):
                    return False
                self._stamp = stamp
            if (types := list(map(type, self._modules))) != self._types:
                # Our own mixins come without a change to what a module computes.
                if list(map(original_class, self._modules)) != self._originals:
                    return False
                self._types = types
            return self._read_facts() == self._facts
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
        tensors = chain(self.plain, self._packed)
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
