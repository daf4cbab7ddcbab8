"""A forward that fails part of the way leaves its cache as it was, or marked as unusable."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from transformers.cache_utils import Cache, DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from .hybrid import parts_of
from .layer import NormalLayer
from .recurrent import RecurrentLayer

# These come from checking the arguments, before any layer has run.
_REFUSALS = (IndexError, TypeError, ValueError)


def _length(layer: Any) -> int | None:
    """None for a layer that cannot be cropped back, such as recurrent state."""
    if isinstance(layer, NormalLayer):
        return layer.length
    if type(layer) is DummyLayer:
        return 0
    is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
    return layer.get_seq_length() if is_plain else None


def _undo(layers: list[Any], before: list[int | None], error: BaseException) -> bool:
    before += [0] * (len(layers) - len(before))
    added = [(_length(layer) or 0) - (was or 0) for layer, was in zip(layers, before, strict=True)]
    grown = [(layer, count) for layer, count in zip(layers, added, strict=True) if count]
    if None in before:
        return not grown and isinstance(error, _REFUSALS)
    # A sliding layer may have dropped too much.
    with suppress(RuntimeError, ValueError, MemoryError):
        for layer, count in grown:
            layer.crop(-count)
        return list(map(_length, layers)) == before
    return False


def refuse_torn(layers: list[Any]) -> None:
    """Layers may differ in length only if somebody has assigned their keys, as pruning does."""
    ours = [layer for layer in parts_of(layers) if isinstance(layer, NormalLayer | RecurrentLayer)]
    if len({layer.length for layer in ours}) > 1 and not any(layer.is_edited for layer in ours):
        raise _unusable_cache_error()


def _unusable_cache_error() -> RuntimeError:
    return RuntimeError(
        "A call that used this cache was interrupted, and left its layers out of step. Start again "
        "with a new cache."
    )


@contextmanager
def undone_on_failure(cache: Any) -> Iterator[None]:
    cache = getattr(cache, "self_attention_cache", cache)
    if not isinstance(cache, Cache):
        yield
        return
    if vars(cache).get("is_out_of_step"):
        if any(layer.get_seq_length() for layer in parts_of(cache.layers)):
            raise _unusable_cache_error()
        # It has been reset, or holds only what a reset removes.
        cache.reset()
        del cache.is_out_of_step
    before = list(map(_length, cache.layers))
    try:
        yield
    except BaseException as error:
        # First, since a second Ctrl-C can come at any time.
        cache.is_out_of_step = True
        if _undo(cache.layers, before, error):
            del cache.is_out_of_step
        raise
