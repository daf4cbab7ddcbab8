"""Fuses the layers of encoders, vision towers and decoders with cross-attention.

The model's own forward embeds, builds the masks and loops over its layers.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from ... import internals
from ...errors import warn_slow_path
from ...families.spec import NotFusable
from ...families.stacks import reader_of
from ...mixins import Mixin, extend
from ...runtime.stack import StackRunner
from ..arguments import by_name
from ..decoder import warn_of_compiling
from ..guards import Guards
from .building import build
from .deferral import Deferred
from .padding import is_padding_unseen, mark_classifier
from .suppression import QuickSuppression

_GRADIENTS = "gradients are on; use torch.no_grad() for inference"


@dataclass
class _Built:
    """It holds while its guards see no change."""

    guards: Guards
    places: dict[nn.Module, int]
    runner: StackRunner | str | None = None
    """Or why there is none. The self-check would run hooks, so building waits for them to go."""


class Stack:
    """Keeps the runner of one list of layers current."""

    def __init__(self, child: str, name: str, backend: str) -> None:
        """The list is this `child` of its holder, and has this `name` in the model."""
        self.child, self.name, self.backend = child, name, backend
        self.reasons: list[str] = []
        """Why calls have gone to the eager path."""
        self.built: _Built | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy builds its own plan, over its own tensors.
        return Stack, (self.child, self.name, self.backend)

    def fall_back(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)
            warn_slow_path(f"running on the slower eager path, because {reason}.")

    def ready(self, holder: nn.Module) -> tuple[StackRunner, dict[nn.Module, int]]:
        """The runner and each layer's index in it. Raises `NotFusable` if there is none for now."""
        if holder.training:
            raise NotFusable("the model is in training mode; for inference, call model.eval()")
        with self._lock:
            built, layers = self.built, getattr(holder, self.child)
            if built is None or not built.guards.unchanged():
                for layer in filter(reader_of, layers):
                    extend(layer, StackedLayer)
                guards = Guards(layers.modules(), parents=[holder])
                built = self.built = _Built(guards, {layer: i for i, layer in enumerate(layers)})
            if built.guards.has_hooks():
                raise NotFusable("an inner module has a forward hook")
            if torch.is_grad_enabled() and built.guards.needs_grad():
                raise NotFusable(_GRADIENTS)
            if built.runner is None:
                try:
                    built.runner = build(layers, self.name, self.backend)
                except NotFusable as error:
                    built.runner = str(error)
        if isinstance(built.runner, str):
            raise NotFusable(built.runner)
        return built.runner, built.places


@dataclass
class _Forward:
    """One call of a holder."""

    holder: Any
    deferred: Deferred | None = None
    places: dict[nn.Module, int] = field(default_factory=dict)
    has_fallen_back: bool = False

    def serve(self, layer: nn.Module, call: dict[str, Any]) -> Tensor | None:
        try:
            if self.deferred is None:
                # Not before the first layer: by now, the model has begun to record its outputs.
                _check_context(next(layer.parameters()).device)
                runner, self.places = self.holder.layer_stack.ready(self.holder)
                skips_padding = runner.layers[0].pools_first and is_padding_unseen(self.holder)
                self.deferred = Deferred(runner, skips_padding)
            if torch.is_grad_enabled() and self.deferred.needs_grad(call):
                raise NotFusable(_GRADIENTS)
            return self.deferred.add(self.places[layer], call) if layer in self.places else None
        except NotFusable as error:
            self.has_fallen_back = True
            self.holder.layer_stack.fall_back(str(error))
            return None


def _check_context(device: torch.device) -> None:
    if recorded := internals.recorded_outputs() - {"hidden_states"}:
        raise NotFusable(f"output_{min(recorded)} is set")
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        raise NotFusable("autocast is on")
    if internals.is_transforming():
        raise NotFusable("a tracer, a torch.func transform or forward-mode AD is on")


_current: ContextVar[_Forward | None] = ContextVar("stack's forward", default=None)


class StackedLayer(Mixin, nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = None if torch.compiler.is_compiling() else _current.get()
        if forward and not forward.has_fallen_back and (call := by_name(type(self), args, kwargs)):
            output = forward.serve(self, call)
            if output is not None:
                return output
        return super().forward(*args, **kwargs)


class StackHolder(Mixin, nn.Module):
    """The module whose forward loops over the layers."""

    layer_stack: Stack

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # The plan would keep the old tensors alive beside the new ones.
        self.layer_stack.built = None
        return super()._apply(fn, recurse)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            warn_of_compiling()
            return super().forward(*args, **kwargs)
        token = _current.set(forward := _Forward(self))
        try:
            output = super().forward(*args, **kwargs)
            if forward.deferred:
                forward.deferred.flush()
            return output
        finally:
            _current.reset(token)
            if forward.deferred:
                forward.deferred.drop()


def fuse_stacks(model: nn.Module, backend: str) -> list[StackHolder]:
    """Plans are built by the first call, so a vision tower that is never used costs nothing."""
    for path, holder in model.named_modules():
        for child, layers in holder.named_children():
            if type(layers) is nn.ModuleList and len(layers) and all(map(reader_of, layers)):
                for layer in layers:
                    extend(layer, StackedLayer)
                extend(holder, StackHolder)
                holder.layer_stack = Stack(child, f"{path}.{child}".lstrip("."), backend)
    if holders := stack_holders(model):
        mark_classifier(model)
        if isinstance(model, GenerationMixin) and model.config.is_encoder_decoder:
            extend(model, QuickSuppression)
    return holders


def stack_holders(model: nn.Module) -> list[StackHolder]:
    return [module for module in model.modules() if isinstance(module, StackHolder)]
