"""Gets the kernels' angles from a model's own rotary module, so every scaling type is right."""

from typing import Any

import torch
from torch import Tensor

from ..backends import ops
from ..families.spec import Rope

# These compute their frequencies once. The others do so from the positions of each call.
_FIXED_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


def _field(rope: Rope, name: str) -> Any:
    return getattr(rope.module, f"{rope.layer_type}_{name}" if rope.layer_type else name)


def width_of(rope: Rope) -> int:
    return 2 * len(_field(rope, "inv_freq"))


def table_op(rope: Rope, output: ops.Buffer, device: torch.device) -> ops.RopeTable | None:
    """None if the module has to be called."""
    kind: Any = rope.module.rope_type
    if (kind[rope.layer_type] if rope.layer_type else kind) not in _FIXED_TYPES:
        return None
    frequencies = _field(rope, "inv_freq").to(device)
    axes = _axes(rope).to(device) if rope.multimodal else None
    return ops.RopeTable(frequencies, _field(rope, "attention_scaling"), output, axes)


def _axes(rope: Rope) -> Tensor:
    """Which position each frequency takes: token i has a position of 1 on axis i alone."""
    device = _field(rope, "inv_freq").device
    positions = torch.eye(ops.POSITION_AXES, dtype=torch.int64, device=device)[None]
    return call(rope, positions, None)[0].chunk(2, 1)[1].abs().cpu().argmax(0).int()


def as_angles(rope: Rope, given: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """From what a rotary module gives: cosines and sines, or complex numbers."""
    if isinstance(given, Tensor):
        return torch.cat([given.real, given.imag], -1)
    cos, sin = given
    once = slice(None, None, 2) if rope.repeats_each_angle else slice(width_of(rope) // 2)
    return torch.cat([cos[..., once], sin[..., once]], -1)


def call(rope: Rope, positions: Tensor, cache: Any) -> Tensor:
    """`positions` is [batch, token], or [batch, token, axis]."""
    positions = positions.movedim(2, 0) if positions.ndim == 3 else positions
    extras = [rope.layer_type] if rope.layer_type else [cache] if rope.takes_cache else []
    like = torch.empty(0, dtype=torch.float32, device=positions.device)
    return as_angles(rope, rope.module(like, positions, *extras))
