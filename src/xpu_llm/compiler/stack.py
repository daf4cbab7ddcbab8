"""A stack of encoder layers, or of decoder layers with cross-attention, as a flat list of ops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..backends import ops
from ..families.stacks import StackLayer
from .linears import Context
from .lowering import lower_layer


class Mode(NamedTuple):
    """What the arguments of a call decide."""

    causal: bool
    crosses: bool
    has_state: bool
    """Layer i has its own keys at 2i, and the encoder's at 2i + 1. Otherwise all reuse 0."""


@dataclass(frozen=True)
class StackProgram:
    op_list: list[ops.Op]
    bounds: list[int]
    """Where each layer starts, and where the last one ends."""
    crossings: list[int]
    """The ops that attend to the encoder."""


def _adapted(op: ops.Op, causal: bool) -> Iterator[ops.Op]:
    """From what a decoder would run."""
    if isinstance(op, ops.Attention):
        yield replace(op, causal=causal)
    elif isinstance(op, ops.Normalize) and op.norm.kind == "none":
        yield ops.Scale(op.input, op.norm.weight)
        yield ops.Mix(op.input, None, op.output, op.adds)
    elif not isinstance(op, ops.Rotate):
        yield op


def stack_program(layers: Sequence[StackLayer], context: Context, mode: Mode) -> StackProgram:
    op_list: list[ops.Op] = []
    bounds = [0]
    for index, layer in enumerate(layers):
        for place, block in enumerate(layer.blocks.blocks):
            is_cross = layer.cross is not None and place == 1
            if mode.crosses or not is_cross:
                own = replace(context, keys=2 * index * mode.has_state + is_cross)
                for op in lower_layer(replace(layer.blocks, blocks=(block,)), own):
                    op_list += _adapted(op, mode.causal and not is_cross)
        bounds.append(len(op_list))
    crossings = [i for i, op in enumerate(op_list) if getattr(op, "layer", 0) % 2]
    return StackProgram(op_list, bounds, crossings)
