"""What a tensor has to pass before its address is taken."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import structs

FLOAT_DTYPES = structs.DTYPES[:3]
# SYCL kernels read tiles 16 bytes at a time.
TILE_ALIGNMENT = 16
INT32_MAX = 2**31 - 1


def address_of(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    require(address != 0, "a tensor has no memory of its own")
    return address


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"The kernels cannot run this: {problem}.")


class Addresses:
    """Notices when a tensor's memory moves, as it does on being sent to another process."""

    def __init__(self, holders: Iterable[Any]) -> None:
        tensors = (each for each in _tensors_in(tuple(holders)) if type(each) is Tensor)
        # Views share one, and a storage is quicker to ask than a tensor.
        self._storages = list(dict.fromkeys(map(Tensor.untyped_storage, tensors)))
        self._known = list(map(UntypedStorage.data_ptr, self._storages))

    def have_moved(self) -> bool:
        return list(map(UntypedStorage.data_ptr, self._storages)) != self._known


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.detach() if isinstance(value, torch.nn.Parameter) else value
    elif isinstance(value, tuple) or is_dataclass(value):
        for each in value if isinstance(value, tuple) else vars(value).values():
            yield from _tensors_in(each)


class Checker:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _check(
        self, what: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shape: tuple[int, ...]
    ) -> None:
        if tensor.device != self._device or tensor.dtype not in dtypes or tensor.shape != shape:
            raise ValueError(
                f"The kernels cannot run this: {what} is {tensor.dtype} {list(tensor.shape)} on "
                f"{tensor.device}, where they need {' or '.join(map(str, dtypes))} {list(shape)} "
                f"on {self._device}."
            )

    def _dense(
        self, what: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype], *shape: int
    ) -> int | None:
        if tensor is None:
            return None
        self._check(what, tensor, dtypes, shape)
        require(tensor.is_contiguous(), f"{what} is not contiguous")
        return address_of(tensor)

    def _vector(self, what: str, tensor: Tensor | None, *shape: int) -> Any:
        if tensor is None:
            return structs.Vector()
        address = self._dense(what, tensor, FLOAT_DTYPES, *shape)
        return structs.Vector(address, structs.DTYPES.index(tensor.dtype))

    def _indices(self, what: str, tensor: Tensor | None, count: int, limit: int) -> int | None:
        address = self._dense(what, tensor, [torch.int32], count)
        if tensor is not None:
            low, high = tensor.aminmax()
            require(bool(low >= 0) and bool(high < limit), f"{what} is out of range")
        return address
