"""The interface that every backend has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .ops import Buffer, Op, buffers_of
from .step import Step


class Plan(ABC):
    """A list of ops, ready to run on one device. It keeps their tensors alive."""

    def __init__(self, ops: Sequence[Op], device: torch.device) -> None:
        self.ops = tuple(ops)
        self.device = device
        self._buffers: dict[tuple[int, int | None], list[Buffer]] = {}

    def buffers(self, start: int = 0, stop: int | None = None) -> list[Buffer]:
        """The buffers that a range of the ops uses."""
        if (start, stop) not in self._buffers:
            used = (buffer for op in self.ops[start:stop] for buffer in buffers_of(op))
            self._buffers[start, stop] = list(dict.fromkeys(used))
        return self._buffers[start, stop]

    def allocate(
        self, tokens: int, given: dict[Buffer, Tensor], start: int = 0, stop: int | None = None
    ) -> dict[Buffer, Tensor]:
        """`given`, and new memory for the range's other buffers."""
        return given | {
            buffer: torch.empty(tokens, buffer.width, dtype=torch.float32, device=self.device)
            for buffer in self.buffers(start, stop)
            if buffer not in given
        }

    @abstractmethod
    def run(self, step: Step, start: int = 0, stop: int | None = None) -> None:
        """Run `ops[start:stop]`. Python may work on the step's buffers between two ranges."""

    def bind(self, step: Step, longest: int) -> Callable[[int], None]:
        """A function that runs all ops on this step again, given the sequences' length by then.

        The batch is dense, and a mask has a column for each of the `longest` keys. No tensor's
        memory may move while the function is in use.
        """
        return lambda length: self.run(step.at_length(length))


class Backend(ABC):
    name: str
    may_fall_back = False
    """Whether "auto" chose it, so that it should give way to `torch` rather than raise."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def detail(self) -> str:
        """What the kernels run on, for people to read."""
        return str(self.device)

    def supports(self, op: Op) -> bool:
        """The `torch` backend runs any other op, on the same device."""
        return True

    @abstractmethod
    def plan(self, ops: Sequence[Op]) -> Plan: ...

    def raise_pending(self) -> None:  # noqa: B027 - most backends have nothing pending
        """Raise an error that the device has found since the last call. This never waits."""


def check_ids(ids: Tensor, rows: int) -> None:
    """Raise if an id is outside the table. This reads the ids on the host."""
    if ids.numel() == 0:
        return
    low, high = (int(ids),) * 2 if ids.numel() == 1 else torch.stack(ids.aminmax()).tolist()
    if low < 0 or high >= rows:
        raise bad_id_error(low if low < 0 else high)


def bad_id_error(token: int) -> IndexError:
    return IndexError(
        f"Token id {token} is outside the model's vocabulary. Check that the tokenizer belongs to "
        "this model."
    )
