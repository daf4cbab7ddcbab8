"""What a packed matrix and a stack of them have in common: one tensor, and the facts to read it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from . import huge_pages
from .formats import Format

P = TypeVar("P", bound="PackedData")
Shapes = dict[tuple[str, ...], tuple[int, ...]]
"""The shape of the data, for each list of extras that it can have."""


def allocate(format: Format, shapes: Shapes, extras: Sequence[str], device: torch.device) -> Tensor:
    if tuple(extras) not in shapes:
        raise ValueError(f"This {format.name} weight cannot have the extras {list(extras)}.")
    with torch.inference_mode(False):
        return huge_pages.empty(shapes[tuple(extras)], format.stored_dtype, device)


class PackedData(ABC):
    """All of it is one tensor, `data`, so that it is moved, tied, saved and hashed as one."""

    last_move: ClassVar[object] = None
    """Replaced whenever any weight gets other data, so that one look serves a whole model."""
    is_expert = False
    """Whether `data` is a part of an `ExpertStack`'s, and so must stay where it is."""

    is_copied = False
    """Whether a plan holds values that were computed from `data`."""

    def __init__(self, data: Tensor, format: Format, rows: int, columns: int, backend: str) -> None:
        self.format = format
        self.rows = rows
        self.columns = columns
        self.backend = backend
        self._hold(data)

    def _hold(self, data: Tensor) -> None:
        self.data = data
        self.identity = object()
        """Replaced when the data moves to another tensor, which outdates any plan."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, ...]: ...

    @abstractmethod
    def _shapes(self, format: Format) -> Shapes: ...

    @property
    def facts(self) -> tuple[Any, ...]:
        """What the constructor takes after the data."""
        return self.format, self.rows, self.columns, self.backend

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold addresses, which a copy must not inherit.
        return type(self), (self.data, *self.facts)

    def extras_of(self, data: Tensor) -> tuple[str, ...] | None:
        """None if `data` cannot be ours."""
        shapes = self._shapes(self.format)
        fitting = (extras for extras, shape in shapes.items() if data.shape == shape)
        return next(fitting, None) if data.dtype == self.format.stored_dtype else None

    def could_be(self, data: Tensor, format: Format) -> bool:
        """Whether `format` stores these sizes in a tensor like `data`."""
        return data.dtype == format.stored_dtype and data.shape in self._shapes(format).values()

    @property
    def extras(self) -> tuple[str, ...]:
        return self.extras_of(self.data) or ()

    def with_data(self: P, data: Tensor) -> P:
        """Of the same format and size, over other packed data."""
        if self.extras_of(data) is None:
            raise ValueError(
                f"A {'x'.join(map(str, self.sizes))} {self.format.name} weight is stored as "
                f"{self.format.stored_dtype} {list(self.data.shape)}, not {data.dtype} "
                f"{list(data.shape)}."
            )
        return type(self)(data, *self.facts)

    def on_backend(self: P, backend: str) -> P:
        return type(self)(self.data, self.format, self.rows, self.columns, backend)

    def take(self: P, other: P) -> None:
        """Copy another of the same format and size."""
        if self.is_expert or (other.extras == self.extras and "permutation" not in self.extras):
            self.data.copy_(other.data)
            if self.is_copied:
                self.identity = PackedData.last_move = object()
        else:
            # New plans, which also check a new permutation.
            with torch.inference_mode(False):
                self._hold(other.data.to(self.data.device, copy=True))
            PackedData.last_move = object()
