"""For each kernel, a problem that is large enough to time, and the timing itself."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .. import ops
from ..ops import Buffer, Heads
from ..step import RecurrentState
from .kernels import KernelPlan, KernelSet
from .trials import CACHE_DTYPES, Trial, Trials, copied_to

_WIDTH = 4096
_SECONDS = 0.1


class Workloads(Trials):
    """Each moves about `size` bytes, which should be far more than the device's caches hold."""

    def __init__(self, formats: Mapping[str, ops.WeightFormat], size: int) -> None:
        super().__init__(formats)
        self._size = size

    def _weights(self, format: str, size: int) -> ops.Segment:
        few = self._segment(format, ops.TILE_ROWS, _WIDTH, bias=False)
        copies = max(1, size // few.data.nbytes)
        return replace(few, data=torch.cat([few.data] * copies), rows=few.rows * copies)

    def _decoding(self, dtype: str, rows: str) -> tuple[Trial, int]:
        heads = Heads(8, 8, 126) if rows == "any" else Heads(8 * int(rows), 8, 128)
        length = self._size // (4 * heads.keys * heads.dim * CACHE_DTYPES[dtype].itemsize)
        q, out = Buffer("q", heads.query_width), Buffer("out", heads.query_width)
        kv = self._cache(CACHE_DTYPES[dtype], heads, length)
        op = ops.Attention(q, out, heads, 0, heads.dim**-0.5)
        return Trial(op, {q: self._random(2, q.width)}, 2, 1, length, kv=kv), 2 * kv.keys.nbytes

    def _recurrent_step(self, name: str) -> tuple[Trial, int]:
        """One token for each of many sequences, whose state is read and written."""
        heads = ops.DeltaHeads(16, 32, 128, 128)
        qkv, gates = Buffer("qkv", heads.qkv_width), Buffer("gates", 2 * heads.values)
        is_conv, taps = name == "causal_conv", 4
        shape = (qkv.width, taps) if is_conv else (heads.values, heads.key_dim, heads.value_dim)
        sequences = max(1, self._size // (8 * math.prod(shape)))
        held, unused = self._random(sequences, *shape), self._random(sequences, 1, 1)
        op: ops.Op
        if is_conv:
            op = ops.CausalConv(qkv, Buffer("y", qkv.width), self._random(*shape), 0, "silu")
        else:
            rates = self._random(heads.values) - 2, self._random(heads.values)
            op = ops.DeltaRule(qkv, gates, Buffer("y", heads.value_width), heads, *rates, 0)
        state = RecurrentState(held, unused) if is_conv else RecurrentState(unused, held)
        inputs = {each: self._random(sequences, each.width) for each in (qkv, gates)}
        return Trial(op, inputs, sequences, 1, 2, kv=state), 2 * held.nbytes

    def for_timing(self, name: str) -> tuple[Trial, int] | None:
        """The problem and the bytes that it moves. None if the kernel never runs by itself."""
        family, _, rest = name.partition("_")
        variant, _, size = rest.rpartition("_")
        x, y, tokens = Buffer("x", _WIDTH), Buffer("y", _WIDTH), self._size // (8 * _WIDTH)
        moved, heads = 8 * _WIDTH * tokens, Heads(16, 8, _WIDTH // 32)
        if family == "gemv":
            weights = self._weights(variant, self._size)
            op = ops.Linear((weights,), x, Buffer("y", weights.rows))
            return self._over_rows(op, int(size), x), weights.data.nbytes
        if family == "attention":
            return self._decoding(variant, size)
        if family == "decode":
            table = self._weights(rest.removeprefix("rows_"), self._size // 8)
            trial = Trial(ops.Embed(table, y), {}, 1, table.rows, table.rows)
            moved = table.data.nbytes + 4 * _WIDTH * table.rows
            return replace(trial, ids=torch.arange(table.rows)), moved
        if name == "normalize":
            return self._over_rows(ops.Normalize(self._norm(_WIDTH, False), x, y), tokens, x), moved
        half_row, few = Buffer("half", _WIDTH // 2), Buffer("few", 2)
        if name == "gate":
            return self._over_rows(ops.Gate(x, half_row, "silu"), tokens, x), moved * 3 // 4
        if name == "mix":
            return self._over_rows(ops.Mix(x, few, half_row), tokens, x, few), moved * 3 // 4
        if name == "gather":
            starts = torch.tensor([_WIDTH // 2, 0], dtype=torch.int32)
            return self._over_rows(ops.Gather(x, y, starts), tokens, x), moved
        if name in ("causal_conv", "delta_rule"):
            return self._recurrent_step(name)
        if name == "sample":
            settings = Buffer("settings", len(ops.SAMPLING_SETTINGS))
            greedy = torch.zeros(tokens, settings.width, dtype=torch.float32)
            inputs = {x: self._random(tokens, x.width), settings: greedy}
            return Trial(ops.Sample(x, settings, Buffer("y", 1)), inputs, tokens, 1, 1), moved // 2
        if name == "route":
            return self._over_rows(ops.Route(x, few, ops.Routing(1)), tokens, x), moved // 2
        if name == "rope_table":
            return self._over_rows(
                ops.RopeTable(self._random(_WIDTH // 2), 1, y), tokens
            ), moved // 2
        if name == "rope_append":
            angles, half = Buffer("angles", heads.dim), tokens // 2
            inputs = {x: self._random(2 * half, _WIDTH), angles: self._random(2 * half, heads.dim)}
            kv = self._cache(torch.float32, heads, half)
            return Trial(ops.RopeAppend(x, angles, heads, 0), inputs, 2, half, half, kv=kv), moved
        return None


def _seconds_each(kernels: KernelSet, submit: Callable[[], object]) -> float:
    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            submit()
        kernels.launcher.call("wait", kernels.queue())
        return (time.perf_counter() - start) / count

    timed(1)
    return timed(max(1, round(_SECONDS / timed(1))))


def copy_bandwidth(kernels: KernelSet, size: int) -> float:
    """Bytes read and written in a second, by PyTorch's own copy."""
    source: Tensor = torch.ones(size // 4, dtype=torch.float32, device=kernels.device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds_each(kernels, lambda: target.copy_(source))


def bytes_per_second(kernels: KernelSet, trial: Trial, moved: int) -> float:
    trial = copied_to(trial, kernels.device)
    plan = KernelPlan([trial.op], kernels)
    step = trial.step(plan)
    return moved / _seconds_each(kernels, lambda: plan.run(step))
