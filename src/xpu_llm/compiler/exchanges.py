"""The places where a model that is one rank's share meets the other ranks, on either tier."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends import ops
from ..families.spec import AttentionSpec, Block, BlockList, ExpertsSpec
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


@dataclass(frozen=True)
class SplitGroups:
    """The groups of an RMS norm, of which a rank has only some pieces."""

    own: tuple[int, ...]
    """The group of each piece here."""
    count: int
    pieces: int
    """Of each group, on all ranks."""
    sum_over_ranks: Exchange

    def in_pieces(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (len(self.own), -1))

    def mean(self, means: Tensor) -> Tensor:
        """From that of each piece, as [..., piece, 1], to that of its group."""
        own = torch.tensor(self.own, device=means.device)
        sums = means.new_zeros(*means.shape[:-2], self.count, 1).index_add_(-2, own, means)
        return self.sum_over_ranks(sums).index_select(-2, own) / self.pieces

    def op(self, norm: ops.Norm, buffer: ops.Buffer, columns: range) -> ops.Call:
        weight = norm.weight
        assert weight is not None

        def normalize(rows: Tensor) -> Tensor:
            part = rows[:, columns.start : columns.stop]
            pieces = self.in_pieces(part)
            pieces *= (self.mean(pieces.square().mean(-1, keepdim=True)) + norm.eps).rsqrt()
            part *= weight.float() + norm.weight_offset
            return rows

        return ops.Call(normalize, buffer, buffer)


class PartialLinear(Mixin, nn.Module):
    """Holds some of the columns, so its output is a term of a sum over ranks."""

    sum_over_ranks: Exchange | None
    """None where the block has other terms, and one all-reduce for them all."""
    margins: tuple[int, int]
    """The weight's columns before and after those that have an input: blocks stay whole."""
    split_norms: dict[str, SplitGroups]
    """Those of the block that it ends, by their fields in the spec."""

    def padded(self, x: Tensor) -> Tensor:
        return F.pad(x, self.margins) if any(self.margins) else x

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (x,) = *args, *kwargs.values()
        term = super().forward(self.padded(x))
        return term if self.sum_over_ranks is None else self.sum_over_ranks(term)


def split_norm_of(output: nn.Module, field: str) -> SplitGroups | None:
    """Given the linear that ends the block."""
    return output.split_norms.get(field) if isinstance(output, PartialLinear) else None


def block_sum_of(body: Any) -> Exchange | None:
    """The all-reduce of a block whose linears leave it to the block: a mixture of experts."""
    return vars(body.experts).get("block_sum") if isinstance(body, ExpertsSpec) else None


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


class CountingLayer(Mixin, nn.Module):
    """A layer without state, in a stage whose cache needs keys to know its length and masks.

    It gets one small attention head of zeros. Every kind of cache then counts its tokens.
    """

    counter: Any
    """The head's two linears."""
    heads = ops.Heads(1, 1, 16)


def with_counter(layer: nn.Module, spec: BlockList) -> BlockList:
    if not isinstance(layer, CountingLayer):
        return spec
    qkv, output = layer.counter
    return replace(
        spec, blocks=(Block(AttentionSpec((qkv,), output, layer.heads, 1)), *spec.blocks)
    )


def vocabulary_size(embedding: Any) -> int:
    """Of the whole table, where `embedding` holds only some rows."""
    return getattr(embedding, "whole_rows", None) or embedding.weight.shape[0]
