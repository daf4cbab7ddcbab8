"""A decoder's fused tier: builds the plan, keeps it current, and knows when it can't be used."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import warn_slow_path
from ..families.spec import NotFusable
from ..mixins import original_class
from . import building
from .building import ByLayer, Whole
from .guards import Guards
from .self_check import TiersDisagree


@dataclass
class Built:
    """The plans, or the reason why there are none. It holds while its guards see no change."""

    guards: Guards
    whole: Whole | None = None
    by_layer: ByLayer | None = None
    """Beside a whole plan, it is built by the first call that needs it."""
    reason: str = ""
    """Why there is no whole plan, if that is not in the nature of the model."""
    head: nn.Module | None = None
    head_guards: Guards | None = None
    """None if the plan was built for the decoder alone."""
    hooked: Guards | None = None
    """Modules whose hooks the self-check would have run. Building waits until they are gone."""

    def serves_head(self) -> bool:
        guards = self.head_guards
        if self.whole is None or self.whole.runner.program.logits is None or guards is None:
            return False
        return not (guards.has_hooks() or (torch.is_grad_enabled() and guards.needs_grad()))


class Fusion:
    def __init__(self, backend: str, kv_cache: str) -> None:
        self.backend = backend
        self.kv_cache = kv_cache
        self.reasons: list[str] = []
        """Why calls have gone to the eager path."""
        self._built: Built | None = None
        self._lock = threading.RLock()
        self._bypassing_thread: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy builds its own plan, over its own tensors.
        return Fusion, (self.backend, self.kv_cache)

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """This thread's calls run on the eager path, on purpose and so without a warning."""
        self._bypassing_thread = threading.get_ident()
        try:
            yield
        finally:
            self._bypassing_thread = None

    @property
    def is_bypassed(self) -> bool:
        return self._bypassing_thread == threading.get_ident()

    @property
    def has_plan(self) -> bool:
        return self._built is not None

    @property
    def guards(self) -> list[Guards]:
        built = self._built
        return [] if built is None else list(filter(None, [built.guards, built.head_guards]))

    def forget(self) -> None:
        self._built = None

    def fall_back(self, reason: str, what: str = "") -> None:
        if reason and reason not in self.reasons:
            self.reasons.append(reason)
            warn_slow_path(f"running {what}on the slower eager path, because {reason}.")

    def current(self, decoder: nn.Module, owner: nn.Module | None = None) -> Built:
        """The plan for the modules as they are now. With `owner`, it includes that model's head."""
        with self._lock:
            built = self._built
            if built is None or _is_outdated(built, owner):
                self._built = None
                built = self._built = self._build(decoder, owner)
            return built

    def layers(self, decoder: nn.Module, built: Built) -> ByLayer:
        with self._lock:
            if built.by_layer is None:
                with self.bypassed():
                    built.by_layer = building.by_layer(decoder, self.backend)
            return built.by_layer

    def _build(self, decoder: Any, owner: Any) -> Built:
        head = _head_of(owner)
        hooked = Guards(module for module in decoder.modules() if module is not decoder)
        if hooked.has_hooks():
            return Built(hooked, head=head, head_guards=Guards([]), hooked=hooked)
        hooked_head = Guards(head.modules() if head else [])
        has_head = head is not None and not hooked_head.has_hooks()
        whole, by_layer, reason, disagrees = None, None, "", False
        with self.bypassed():
            for candidate in [owner, None] if has_head else [None]:
                try:
                    whole, reason = building.whole(decoder, candidate, self.backend), ""
                    break
                except NotFusable as error:
                    reason = "" if isinstance(error, building.ByDesign) else str(error)
                    disagrees = isinstance(error, TiersDisagree)
            if whole is None:
                by_layer = ByLayer() if disagrees else building.by_layer(decoder, self.backend)
                reason = reason or by_layer.reason
        # A rotary module that Python calls is free to change its own frequencies.
        called = [getattr(decoder, "rotary_emb", decoder)]
        if whole is not None:
            called = [rope.module for rope in whole.runner.program.called_ropes]
        inner = [module for module in decoder.modules() if module not in (decoder, *called)]
        guards = Guards(inner, [vars(decoder.config)], [decoder], [original_class(decoder)])
        built = Built(guards, whole, by_layer, reason, head)
        if owner is not None:
            built.head_guards = Guards(
                head.modules() if head else [], classes=[original_class(owner)]
            )
            built.hooked = hooked_head if head is not None and not has_head else None
        return built


def _head_of(owner: Any) -> nn.Module | None:
    return None if owner is None else owner.get_output_embeddings()


def _is_outdated(built: Built, owner: nn.Module | None) -> bool:
    if not built.guards.unchanged() or (built.hooked and not built.hooked.has_hooks()):
        return True
    if owner is None:
        return False
    guards = built.head_guards
    return guards is None or built.head is not _head_of(owner) or not guards.unchanged()
