"""The places where a model that is one rank's share meets the other ranks, on either tier."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from ..backends import ops
from ..mixins import Mixin

Exchange = Callable[[Tensor], Tensor]

_rehearses: ContextVar[bool] = ContextVar("rehearses", default=False)


@contextmanager
def rehearsal() -> Iterator[None]:
    """Nothing is sent or received, so that one rank can build and check a plan by itself."""
    token = _rehearses.set(True)
    try:
        yield
    finally:
        _rehearses.reset(token)


def is_rehearsal() -> bool:
    return _rehearses.get()


class Peers(Protocol):
    def agree(self, tokens: Tensor, cache: Any, mask: Any, positions: Any, path: int) -> None:
        """Raise unless all ranks are about to run the same call, along the same `path`."""

    def take_last_stages(self, states: Tensor) -> Tensor:
        """Replace the decoder's output with that of the last stage."""


def peers_of(decoder: nn.Module) -> Peers | None:
    return vars(decoder).get("ranks")


class PartialLinear(Mixin, nn.Module):
    """Holds some of the columns, so its output is a term of a sum over ranks."""

    sum_over_ranks: Exchange
    margins: tuple[int, int]
    """The weight's columns before and after those that have an input: blocks stay whole."""

    def padded(self, x: Tensor) -> Tensor:
        return F.pad(x, self.margins) if any(self.margins) else x

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (x,) = *args, *kwargs.values()
        return self.sum_over_ranks(super().forward(self.padded(x)))


class GatheredLinear(Mixin, nn.Module):
    """Holds some of the rows, and gives the output of all."""

    gather: Exchange
    whole_rows: int

    def gathered(self, y: Tensor) -> Tensor:
        """Without the rows that pad the last ranks."""
        return self.gather(y)[..., : self.whole_rows].contiguous()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.gathered(super().forward(*args, **kwargs))


class BorderLayer(Mixin, nn.Module):
    """The first or the last of a pipeline stage's layers."""

    receive: Exchange | None = None
    send: Exchange | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        states, *others = args or [kwargs.pop("hidden_states")]
        states = states if self.receive is None else self.receive(states)
        output = super().forward(states, *others, **kwargs)
        if self.send is not None:
            self.send(output if isinstance(output, Tensor) else output[0])
        return output


def with_borders(layer: nn.Module, op_list: list[ops.Op], hidden: ops.Buffer) -> list[ops.Op]:
    """A layer's ops, with what it receives and sends."""
    if not isinstance(layer, BorderLayer):
        return op_list
    before, after = (
        [] if each is None else [ops.Call(each, hidden, hidden)]
        for each in (layer.receive, layer.send)
    )
    return [*before, *op_list, *after]


def vocabulary_size(embedding: Any) -> int:
    """Of the whole table, where `embedding` holds only some rows."""
    return getattr(embedding, "whole_rows", None) or embedding.weight.shape[0]
