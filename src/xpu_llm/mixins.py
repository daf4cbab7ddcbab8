"""Adds behaviour to one module by giving it a subclass of its own class.

There is one such subclass, whose bases are the mixins, the newest first, and then the original.
Unlike a function stored on the instance, this survives copies and pickling and makes no reference
cycle, so `del model` frees the weights at once. The original class is never touched.
"""

from collections.abc import Callable
from functools import cache, update_wrapper, wraps
from typing import Any

from torch import nn

# `generate`, `Trainer` and others inspect these, so they keep their stock signatures.
_INSPECTED = ("forward", "generate", "generate_batch", "_assisted_decoding")


class Mixin:
    """Base of the classes that `extend` adds."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The generated class has no importable name, so a pickle holds its bases.
        return _new_instance, _bases_of(type(self)), self.__getstate__()


_GENERATED: set[type] = set()


def _with_signature(method: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    return wrapper


@cache
def _subclass(*bases: Any) -> type:
    stock = bases[-1]
    # Transformers looks models up by class name and module, so both stay as they are.
    identity = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    subclass = type(stock.__name__, bases, identity)
    for name in _INSPECTED:
        method: Any = getattr(subclass, name, None)
        if name in vars(subclass):
            # Transformers has wrapped a layer's forward, and checkpoints only if that is outermost.
            update_wrapper(method, getattr(stock, name))
        elif hasattr(stock, name) and method is not getattr(stock, name):
            setattr(subclass, name, _with_signature(method, getattr(stock, name)))
    _GENERATED.add(subclass)
    return subclass


def _bases_of(cls: type) -> tuple[type, ...]:
    return cls.__bases__ if cls in _GENERATED else (cls,)


def _new_instance(*bases: type) -> Any:
    return object.__new__(_subclass(*bases) if len(bases) > 1 else bases[0])


def original_class(module: nn.Module) -> type:
    return _bases_of(type(module))[-1]


def is_our_forward(forward: Any) -> bool:
    """False once something has been assigned over the one that `extend` made."""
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
        set_class(module, _subclass(mixin, *_bases_of(type(module))))  # type: ignore[arg-type]


def retract(module: nn.Module, mixin: type[Mixin], stock: type | None = None) -> None:
    """Undo `extend`, for this mixin and its subclasses. `stock` replaces the original class."""
    mixins, stock = _bases_of(type(module))[:-1], stock or original_class(module)
    kept: list[Any] = [each for each in mixins if not issubclass(each, mixin)]
    set_class(module, _subclass(*kept, stock) if kept else stock)
