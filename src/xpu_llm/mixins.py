"""Adds behaviour to one module by giving it a subclass of its own class.

Unlike a function stored on the instance, this survives copies and pickling and makes no reference
cycle, so `del model` frees the weights at once. The original class is never touched.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn


class Mixin:
    """Base of the classes that `extend` adds."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The generated class has no importable name, so a pickle holds the recipe for it.
        return _new_instance, (_recipe(type(self)),), self.__getstate__()

    @classmethod
    def specialize(cls, base: type) -> dict[str, Any]:
        """Further attributes for the subclass of `base`."""
        return {}


class ForwardMixin(Mixin):
    """Wraps the forward, and keeps its signature, which `generate` and `Trainer` inspect."""

    @classmethod
    def specialize(cls, base: type) -> dict[str, Any]:
        around = cls.around_forward

        @wraps(base.forward)  # type: ignore[attr-defined]
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return around(self, base.forward, *args, **kwargs)  # type: ignore[attr-defined]

        return {"forward": forward}

    def around_forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


_PARTS: dict[type, tuple[type[Mixin], type]] = {}


@cache
def _subclass(mixin: Any, base: Any) -> type:
    # Transformers looks models up by class name and module, so both stay as they are.
    identity = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    subclass = type(base.__name__, (mixin, base), identity | mixin.specialize(base))
    subclass.__doc__ = base.__doc__
    _PARTS[subclass] = mixin, base
    return subclass


def _recipe(cls: type) -> list[type]:
    if cls not in _PARTS:
        return [cls]
    mixin, base = _PARTS[cls]
    return [*_recipe(base), mixin]


def _new_instance(recipe: list[type]) -> Any:
    cls, *mixins = recipe
    for mixin in mixins:
        cls = _subclass(mixin, cls)
    return object.__new__(cls)


def original_class(module: nn.Module) -> type:
    return _recipe(type(module))[0]


def is_our_forward(forward: Any) -> bool:
    """False once something has been assigned over the one that `ForwardMixin` made."""
    return getattr(forward, "__globals__", None) is globals()


def set_class(module: nn.Module, cls: type) -> None:
    old_forward = type(module).forward
    module.__class__ = cls
    # Accelerate's hooks and hub kernels keep the bound method of the class that they found.
    for name, value in list(vars(module).items()):
        if getattr(value, "__func__", None) is old_forward and value.__self__ is module:
            vars(module)[name] = cls.forward.__get__(module)  # type: ignore[attr-defined]


def extend(module: nn.Module, mixin: type[Mixin]) -> None:
    if not isinstance(module, mixin):
        set_class(module, _subclass(mixin, type(module)))  # type: ignore[arg-type]
