"""The progress bar of an import."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from transformers.utils import logging

T = TypeVar("T")
_DELAY_SECONDS = 1


def importing(items: Iterable[T], weights_in: Callable[[T], int]) -> Iterator[T]:
    """The items, counted by their weights, since a stack of experts outweighs many matrices.

    The bar shows only on a terminal, and Transformers' switch for its own bars hides it too.
    """
    items = list(items)
    sizes = list(map(weights_in, items))
    style = {"unit": " weights", "unit_scale": True, "delay": _DELAY_SECONDS, "disable": None}
    with logging.tqdm(total=sum(sizes), desc="Importing", **style) as bar:
        for item, size in zip(items, sizes, strict=True):
            yield item
            bar.update(size)
