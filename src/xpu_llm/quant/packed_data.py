"""What a packed matrix and a stack of them have in common: one tensor, and the facts to read it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from .formats import Format

P = TypeVar("P", bound="PackedData[Any]")
Shapes = dict[tuple[str, ...], tuple[int, ...]]
"""The shape of the data, for each list of extras that it can have."""


class PackedData(ABC, Generic[P]):
    """All of it is one tensor, `data`, so that it is moved, tied, saved and hashed as one."""

    format: Format
    backend: str
    last_move: ClassVar[object] = None
    """Replaced whenever any weight gets other data, so that one look serves a whole model."""

    def _hold(self, data: Tensor) -> None:
        self.data = data
        self.identity = object()
        """Replaced when the data moves to another tensor, which outdates any plan."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, ...]:
        """What the constructor takes between the format and the backend."""

    @abstractmethod
    def _shapes(self, format: Format) -> Shapes: ...

    @abstractmethod
    def _kind(self) -> type[P]:
        """The class of a copy."""

    @property
    def facts(self) -> tuple[Any, ...]:
        """What the constructor takes after the data."""
        return self.format, *self.sizes, self.backend

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold addresses, which a copy must not inherit.
        return self._kind(), (self.data, *self.facts)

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

    def with_data(self, data: Tensor) -> P:
        """Of the same format and size, over other packed data."""
        if self.extras_of(data) is None:
            raise ValueError(
                f"A {'x'.join(map(str, self.sizes))} {self.format.name} weight is stored as "
                f"{self.format.stored_dtype} {list(self.data.shape)}, not {data.dtype} "
                f"{list(data.shape)}."
            )
        return self._kind()(data, *self.facts)  # type: ignore[call-arg]

    def on_backend(self, backend: str) -> P:
        return self._kind()(self.data, *self.facts[:-1], backend)  # type: ignore[call-arg]

    def take(self, other: P) -> None:
        """Copy another of the same format and size."""
        if other.extras == self.extras and "permutation" not in self.extras:
            self.data.copy_(other.data)
        else:
            # New plans, which also check a new permutation.
            with torch.inference_mode(False):
                self._hold(other.data.to(self.data.device, copy=True))
            PackedData.last_move = object()
