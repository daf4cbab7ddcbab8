"""A decoder's fused tier: builds the plan, keeps it current, and knows when it can't be used."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import get_backend
from ..errors import BackendUnavailableError, warn_slow_path
from ..mixins import original_class
from .arguments import cache_argument
from .families import family_of
from .merged import MergedLinear
from .runner import Runner
from .self_check import self_check
from .spec import NotFusable
from .watch import Watch, has_own_forward

_TRUSTED_PACKAGES = ("transformers", "torch", "xpu_llm")


@dataclass(frozen=True)
class Built:
    """A runner, or the reason why there is none. It holds while its watch sees no change."""

    watch: Watch
    runner: Runner | None = None
    reason: str = ""
    head: nn.Module | None = None
    head_watch: Watch | None = None
    """None if the plan was built for the decoder alone."""

    def serves_head(self) -> bool:
        watch = self.head_watch
        if self.runner is None or self.runner.lowered.logits is None or watch is None:
            return False
        return not (watch.has_hooks() or (torch.is_grad_enabled() and watch.needs_grad()))


class Fusion:
    def __init__(self, backend: str, kv_cache: str) -> None:
        self.backend = backend
        self.kv_cache = kv_cache
        self.reasons: list[str] = []
        """Why calls have gone to the module tier."""
        self._built: Built | None = None
        self._lock = threading.RLock()
        self._bypassing_thread: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy builds its own plan, over its own tensors.
        return Fusion, (self.backend, self.kv_cache)

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """This thread's calls run on the module tier, on purpose and so without a warning."""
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

    def forget(self) -> None:
        self._built = None

    def step_aside(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)
            warn_slow_path(f"running on the slower module tier, because {reason}.")

    def current(self, decoder: nn.Module, owner: nn.Module | None = None) -> Built:
        """The plan for the modules as they are now. With `owner`, it includes that model's head."""
        with self._lock:
            built = self._built
            if built is None or not built.watch.unchanged() or _head_changed(built, owner):
                self._built = None
                built = self._built = self._build(decoder, owner)
            return built

    def _build(self, decoder: Any, owner: Any) -> Built:
        head = _head_of(owner)
        runner, reason = None, ""
        for candidate in [head, None] if head is not None else [None]:
            try:
                runner = self._checked_runner(decoder, owner if candidate else decoder, candidate)
                break
            except NotFusable as error:
                reason = str(error)
        # A rotary module that the plan calls is free to change its own frequencies.
        called = runner and not runner.lowered.makes_angles and runner.spec.rotary
        inner = [module for module in decoder.modules() if module not in (decoder, called)]
        watch = Watch(inner, [vars(decoder.config)], [decoder], [original_class(decoder)])
        head_watch = None
        if owner is not None:
            head_watch = Watch(head.modules() if head else [], classes=[original_class(owner)])
        return Built(watch, runner, "" if runner else reason, head, head_watch)

    def _checked_runner(self, decoder: Any, root: Any, head: nn.Module | None) -> Runner:
        _check_modules(root, decoder)
        family = family_of(decoder)
        assert family is not None
        backend = get_backend(self.backend, _device_of(root))

        def module_tier(ids: Tensor, positions: Tensor, cache: Any) -> Tensor:
            arguments = {"position_ids": positions, cache_argument(type(root)): cache}
            return root.forward(ids, use_cache=True, **arguments)[0]

        try:
            runner = Runner(family.read(decoder), head, backend)
            with self.bypassed():
                self_check(runner, root, module_tier)
        except (NotFusable, BackendUnavailableError, MemoryError, torch.OutOfMemoryError):
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise NotFusable(f"building its plan raised {type(error).__name__}: {error}") from error
        return runner


def _head_of(owner: Any) -> nn.Module | None:
    return None if owner is None else owner.get_output_embeddings()


def _head_changed(built: Built, owner: nn.Module | None) -> bool:
    if owner is None:
        return False
    watch = built.head_watch
    return watch is None or built.head is not _head_of(owner) or not watch.unchanged()


def _check_modules(root: Any, decoder: nn.Module) -> None:
    hub_kernels = getattr(root, "use_kernels", False)
    for name, module in root.named_modules():
        cls = original_class(module)
        if cls.__module__.partition(".")[0] not in _TRUSTED_PACKAGES:
            raise NotFusable(f"{name or 'the model'} is a custom {cls.__module__}.{cls.__name__}")
        is_inner = module not in (root, decoder) and not isinstance(module, MergedLinear)
        if is_inner and has_own_forward(module, hub_kernels):
            raise NotFusable(f"the forward of {name} has been replaced")
        if is_inner and module.training and not decoder.training:
            raise NotFusable(f"{name} is in training mode")


def _device_of(root: nn.Module) -> torch.device:
    devices = {
        parameter.device
        for module in root.modules()
        if not getattr(module, "stays_on_host", False)
        for parameter in module.parameters(recurse=False)
    }
    if len(devices) != 1 or torch.device("meta") in devices:
        raise NotFusable(f"its weights are on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop()
