"""A plan whose ops are on several devices or backends, or have Python's between them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..errors import warn_slow_path
from .base import Backend, Plan
from .ops import Buffer, Call, Op
from .step import KvTable, Step
from .torch_backend import TorchBackend


@cache
def _torch_instead_of(backend: Backend, kind: str) -> Backend:
    warn_slow_path(f"running this {kind} op on torch: the {backend.name} backend lacks it.")
    return _torch_on(backend.device)


_torch_on = cache(TorchBackend)


def _backend_for(op: Op, backend: Backend) -> Backend:
    is_served = isinstance(op, Call) or backend.supports(op)
    return backend if is_served else _torch_instead_of(backend, type(op).__name__)


def plan_of(ops: Sequence[Op], backends: Sequence[Backend], carried: Collection[Buffer]) -> Plan:
    """`backends` has one for each op. Only the `carried` buffers' values go on to another."""
    backends = list(map(_backend_for, ops, backends))
    if len(set(backends)) == 1 and not any(isinstance(op, Call) for op in ops):
        return backends[0].plan(ops)
    return SplitPlan(ops, backends, carried)


@dataclass(frozen=True)
class _Piece:
    """Neighbouring ops that take one native call, or else Python's."""

    indices: range
    backend: Backend
    offset: int | None
    """What turns their indices into those of the backend's own plan."""


@dataclass(frozen=True)
class _Tables:
    """A table's memo serves one plan, so each backend gets a table of its own."""

    owner: object
    by_backend: dict[Backend, KvTable]


class SplitPlan(Plan):
    def __init__(
        self, ops: Sequence[Op], backends: Sequence[Backend], carried: Collection[Buffer]
    ) -> None:
        super().__init__(ops, backends[0].device)
        self._carried, self._identity = frozenset(carried), object()
        own: dict[Backend, list[Op]] = {backend: [] for backend in backends}
        self._pieces = []
        kinds = ((backend, isinstance(op, Call)) for op, backend in zip(ops, backends, strict=True))
        start = 0
        for (backend, is_python), group in groupby(kinds):
            indices = range(start, start := start + len(list(group)))
            offset = None if is_python else len(own[backend]) - indices.start
            self._pieces.append(_Piece(indices, backend, offset))
            own[backend] += [] if is_python else ops[indices.start : indices.stop]
        self._plans = {backend: backend.plan(each) for backend, each in own.items()}

    def run(self, step: Step, start: int = 0, stop: int | None = None) -> None:
        """A buffer ends up on the device of the last piece that has a use for it."""
        asked = range(len(self.ops))[start:stop]
        for piece in self._pieces:
            first, end = max(piece.indices.start, asked.start), min(piece.indices.stop, asked.stop)
            if first >= end:
                continue
            here = step
            if len(self._plans) > 1:
                here = self._moved(step, piece)
            if piece.offset is None:
                for op in self.ops[first:end]:
                    _call(op, step.buffers)
            else:
                self._plans[piece.backend].run(here, first + piece.offset, end + piece.offset)

    def _moved(self, step: Step, piece: _Piece) -> Step:
        device = piece.backend.device
        # All of the piece's, which Python may read together while it pauses there.
        for buffer in self.buffers(piece.indices.start, piece.indices.stop):
            if (held := step.buffers.get(buffer)) is not None and held.device != device:
                is_carried = buffer in self._carried
                step.buffers[buffer] = (
                    held.to(device) if is_carried else torch.empty_like(held, device=device)
                )
        tables = step.kv.memo
        if tables is None or tables.owner is not self._identity:
            by_backend = {each: KvTable(step.kv.layers) for each in self._plans}
            tables = step.kv.memo = _Tables(self._identity, by_backend)
        batch = replace(step.batch, **_tensors_on(device, step.batch))
        kv = tables.by_backend[piece.backend]
        return replace(step, batch=batch, kv=kv, **_tensors_on(device, step))


def _tensors_on(device: torch.device, holder: Any) -> dict[str, Any]:
    values = ((field.name, getattr(holder, field.name)) for field in fields(holder))
    return {name: value.to(device) for name, value in values if isinstance(value, Tensor)}


def _call(op: Any, buffers: dict[Buffer, Tensor]) -> None:
    result, output = op.function(buffers[op.input]), buffers[op.output]
    if op.adds:
        output.add_(result, alpha=op.scale)
    else:
        output.copy_(result if op.scale == 1 else result * op.scale)
