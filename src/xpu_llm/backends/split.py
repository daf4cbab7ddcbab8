"""A plan whose ops are on several devices or backends, or have Python's between them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..errors import warn_slow_path
from . import get_backend
from .base import Backend, Plan
from .host import HOST, HostBuffer, Receive, Send, host_tensor_like, is_on_host, start_copy
from .ops import Buffer, Call, Op
from .step import Batch, KvTable, Step
from .torch_backend import TorchBackend

_IN_PYTHON = Call, Send, Receive
_Wait = Callable[[], None] | None


@cache
def _torch_instead_of(backend: Backend, kind: str) -> Backend:
    warn_slow_path(f"running this {kind} op on torch: the {backend.name} backend lacks it.")
    return _torch_on(backend.device)


_torch_on = cache(TorchBackend)


def _backends_for(ops: Sequence[Op], backends: Sequence[Backend]) -> Iterator[Backend]:
    host = "auto"
    for op, backend in zip(ops, backends, strict=True):
        host = op.backend if isinstance(op, Send) else host
        backend = get_backend(host, HOST) if is_on_host(op) else backend
        is_served = isinstance(op, _IN_PYTHON) or backend.supports(op)
        yield backend if is_served else _torch_instead_of(backend, type(op).__name__)


def plan_of(ops: Sequence[Op], backends: Sequence[Backend], carried: Collection[Buffer]) -> Plan:
    """`backends` has one for each op. Only the `carried` buffers' values go on to another."""
    backends = list(_backends_for(ops, backends))
    if len(set(backends)) == 1 and not any(isinstance(op, _IN_PYTHON) for op in ops):
        return backends[0].plan(ops)
    return SplitPlan(ops, backends, carried)


@dataclass(frozen=True)
class _Piece:
    """Neighbouring ops that take one native call, or else Python's."""

    indices: range
    device: torch.device
    is_on_host: bool
    offset: int
    """What turns their indices into those of the `plan`."""
    plan: Plan | None = None


@dataclass(frozen=True)
class _Tables:
    """A table's memo serves one plan, so each gets a table of its own."""

    owner: object
    by_plan: dict[Plan, KvTable]


class SplitPlan(Plan):
    def __init__(
        self, ops: Sequence[Op], backends: Sequence[Backend], carried: Collection[Buffer]
    ) -> None:
        super().__init__(ops, backends[0].device)
        self._carried, self._identity = frozenset(carried), object()
        self._crossing: set[Buffer] = {op.output for op in ops if isinstance(op, Send)}
        self._crossing |= {op.input for op in ops if isinstance(op, Receive)}
        kinds = (
            (backend, isinstance(op, _IN_PYTHON), is_on_host(op))
            for op, backend in zip(ops, backends, strict=True)
        )
        own: dict[tuple[Backend, int], list[Op]] = {}
        found, start = list[tuple[_Piece, Any]](), 0
        for (backend, is_python, on_host), group in groupby(kinds):
            indices = range(start, start := start + len(list(group)))
            # Experts on the host make three pieces a layer. Each run of a plan checks all of its
            # tensors, and only a whole one can be bound, so those pieces do not share plans.
            key, offset = None if is_python else (backend, start * bool(self._crossing)), 0
            if key is not None:
                offset = len(own.setdefault(key, [])) - indices.start
                own[key] += ops[indices.start : indices.stop]
            found.append((_Piece(indices, backend.device, on_host, offset), key))
        plans = {key: key[0].plan(each) for key, each in own.items()}
        self._pieces = [replace(piece, plan=plans.get(key)) for piece, key in found]
        self._shares_table = len(plans) == 1
        self._is_spread = len({each.device for each in self._pieces if not each.is_on_host}) > 1

    def allocate(
        self, tokens: int, given: dict[Buffer, Tensor], start: int = 0, stop: int | None = None
    ) -> dict[Buffer, Tensor]:
        def new(buffer: Buffer) -> Tensor:
            crosses = buffer in self._crossing
            device = self.device if crosses else HOST
            tensor = torch.empty(tokens, buffer.width, dtype=torch.float32, device=device)
            return host_tensor_like(tensor) if crosses else tensor

        hosted = (each for each in self.buffers(start, stop) if isinstance(each, HostBuffer))
        return super().allocate(tokens, {each: new(each) for each in hosted} | given, start, stop)

    def run(self, step: Step, start: int = 0, stop: int | None = None) -> None:
        """A buffer ends up on the device of the last piece that has a use for it."""
        asked = range(len(self.ops))[start:stop]
        wait: _Wait = None
        for piece in self._pieces:
            first, end = max(piece.indices.start, asked.start), min(piece.indices.stop, asked.stop)
            if first >= end:
                continue
            if piece.is_on_host and wait:
                wait = wait()
            here = self._moved(step, piece) if self._is_spread and not piece.is_on_host else step
            if piece.plan is None:
                wait = _run_in_python(self.ops[first:end], step.buffers) or wait
            else:
                piece.plan.run(
                    self._step_for(piece, here), first + piece.offset, end + piece.offset
                )
        if wait:
            wait()

    def bind(self, step: Step, longest: int) -> Callable[[int], None]:
        if not self._crossing or self._is_spread:
            return super().bind(step, longest)
        bound = [(piece.is_on_host, self._bound(piece, step, longest)) for piece in self._pieces]

        def run(length: int) -> None:
            wait: _Wait = None
            for on_host, run_piece in bound:
                if on_host and wait:
                    wait = wait()
                wait = run_piece(length) or wait

        return run

    def _bound(self, piece: _Piece, step: Step, longest: int) -> Callable[[int], _Wait]:
        if piece.plan is None:
            ops = self.ops[piece.indices.start : piece.indices.stop]
            return lambda _: _run_in_python(ops, step.buffers)
        if not piece.is_on_host:
            return piece.plan.bind(self._step_for(piece, step), longest)
        tokens = step.batch.tokens
        run = piece.plan.bind(self._step_for(piece, step), tokens)
        return lambda _: run(tokens)

    def _step_for(self, piece: _Piece, step: Step) -> Step:
        if piece.is_on_host:
            tokens = step.batch.tokens
            return Step(Batch.dense(1, tokens, tokens), step.buffers, dtype=step.dtype)
        if self._shares_table:
            return step
        tables = step.kv.memo
        if tables is None or tables.owner is not self._identity:
            plans = {each.plan for each in self._pieces if each.plan and not each.is_on_host}
            by_plan = {plan: KvTable(step.kv.layers) for plan in plans}
            tables = step.kv.memo = _Tables(self._identity, by_plan)
        return replace(step, kv=tables.by_plan[piece.plan])

    def _moved(self, step: Step, piece: _Piece) -> Step:
        device = piece.device
        # All of the piece's, which Python may read together while it pauses there.
        for buffer in self.buffers(piece.indices.start, piece.indices.stop):
            held = None if isinstance(buffer, HostBuffer) else step.buffers.get(buffer)
            if held is not None and held.device != device:
                is_carried = buffer in self._carried
                step.buffers[buffer] = (
                    held.to(device) if is_carried else torch.empty_like(held, device=device)
                )
        batch = replace(step.batch, **_tensors_on(device, step.batch))
        return replace(step, batch=batch, **_tensors_on(device, step))


def _tensors_on(device: torch.device, holder: Any) -> dict[str, Any]:
    values = ((field.name, getattr(holder, field.name)) for field in fields(holder))
    return {name: value.to(device) for name, value in values if isinstance(value, Tensor)}


def _run_in_python(ops: Sequence[Op], buffers: dict[Buffer, Tensor]) -> _Wait:
    """Returns what waits for a copy to the host that is under way."""
    wait = None
    for op in ops:
        if isinstance(op, Send):
            both = torch.cat([buffers[op.first], buffers[op.second]], 1)
            wait = start_copy(buffers[op.output], both)
        elif isinstance(op, Receive):
            buffers[op.output].copy_(buffers[op.input], non_blocking=True)
        else:
            _call(op, buffers)
    return wait


def _call(op: Any, buffers: dict[Buffer, Tensor]) -> None:
    result, output = op.function(buffers[op.input]), buffers[op.output]
    if op.adds:
        output.add_(result, alpha=op.scale)
    else:
        output.copy_(result if op.scale == 1 else result * op.scale)
