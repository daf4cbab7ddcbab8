"""For each kernel, a problem that is large enough to time, and the timing itself."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .. import ops, profiler
from ..ops import Buffer, Heads
from .kernels import KernelPlan, KernelSet
from .trials import Trial, Trials, copied_to
from .xmx import CACHE_DTYPES, form_of

_WIDTH = 4096
_SECONDS = 0.1
_EXPERTS = 16
_MOST_KEYS = 4096


class Workloads(Trials):
    """Each moves about `size` bytes, which should be far more than the device's caches hold."""

    def __init__(self, formats: Mapping[str, ops.WeightFormat], size: int) -> None:
        super().__init__(formats)
        self._size = size

    def _weights(self, format: str, size: int) -> ops.Segment:
        few = self._segment(format, ops.TILE_ROWS, _WIDTH, bias=False)
        copies = max(1, size // few.data.nbytes)
        return replace(few, data=torch.cat([few.data] * copies), rows=few.rows * copies)

    def _decoding(self, dtype: str, rows: str) -> Trial:
        heads = Heads(8, 8, 126) if rows == "any" else Heads(8 * int(rows), 8, 128)
        length = self._size // (4 * heads.keys * heads.dim * CACHE_DTYPES[dtype].itemsize)
        q, out = Buffer("q", heads.query_width), Buffer("out", heads.query_width)
        kv = self._cache(CACHE_DTYPES[dtype], heads, length)
        op = ops.Attention(q, out, heads, 0, heads.dim**-0.5)
        return Trial(op, self._inputs(op, 2), 2, 1, length, kv=kv)

    def linear(self, format: str, tokens: int) -> Trial:
        weights = self._weights(format, self._size)
        op = ops.Linear((weights,), Buffer("x", _WIDTH), Buffer("y", weights.rows))
        return self._over_rows(op, tokens)

    def experts(self, format: str, tokens_each: int) -> Trial:
        one, tokens = self._weights(format, self._size // _EXPERTS), tokens_each * _EXPERTS // 2
        stack = replace(one, data=torch.stack([one.data] * _EXPERTS), column_scale=None)
        routes = Buffer("routes", 4)
        op = ops.ExpertLinear(stack, Buffer("x", _WIDTH), routes, Buffer("y", 2 * one.rows))
        trial = self._over_rows(op, tokens)
        trial.inputs[routes][:, 2:] = torch.arange(2 * tokens).view(-1, 2) % _EXPERTS
        return trial

    def attention(self, dtype: str, heads: Heads, queries: int) -> Trial:
        keys = self._size // (4 * heads.keys * heads.dim * CACHE_DTYPES[dtype].itemsize)
        length = max(min(keys, _MOST_KEYS), queries)
        q, out = Buffer("q", heads.qkv_width), Buffer("out", heads.query_width)
        op = ops.Attention(q, out, heads, 0, heads.dim**-0.5)
        kv = self._cache(CACHE_DTYPES[dtype], heads, length)
        return Trial(op, self._inputs(op, 2 * queries), 2, queries, length, kv=kv)

    def _on_xmx(self, kernel: str) -> Trial | None:
        """Few tokens, since the rate is of bytes."""
        family, _, variant = kernel.partition("_")
        if family == "attention":
            dtype, widest = variant.split("_")
            return self.attention(dtype, Heads(32, 8, int(widest)), 1)
        return self.linear(variant, 16) if family == "gemm" else None

    def for_timing(self, name: str) -> Trial | None:
        """None if the kernel never runs by itself."""
        family, _, rest = name.partition("_")
        variant, _, size = rest.rpartition("_")
        x, y, tokens = Buffer("x", _WIDTH), Buffer("y", _WIDTH), self._size // (8 * _WIDTH)
        if lanes := form_of(name):
            trial = self._on_xmx(rest)
            return trial and replace(trial, lanes=lanes)
        if family == "gemv":
            return self.linear(variant, int(size))
        if family == "attention":
            return self._decoding(variant, size)
        if name.startswith("rope_attention"):
            trial = self._decoding(variant.removeprefix("attention_"), size)
            assert isinstance(trial.op, ops.Attention)
            qkv = Buffer("qkv", trial.op.heads.qkv_width)
            rope = ops.RopeAppend(qkv, Buffer("angles", trial.op.heads.dim), trial.op.heads, 0)
            attend = replace(trial.op, queries=qkv)
            return replace(trial, op=attend, inputs=self._inputs(rope, 2), before=(rope,))
        if family == "decode":
            table = self._weights(rest.removeprefix("rows_"), self._size // 8)
            ids = torch.arange(table.rows)
            return Trial(ops.Embed(table, y), {}, 1, table.rows, table.rows, ids=ids)
        if name in ("causal_conv", "delta_rule", "selective_scan"):
            # One token for each of many sequences, whose state is read and written.
            delta = ops.DeltaHeads(16, 32, 128, 128)
            is_conv = name == "causal_conv"
            state = 4 * delta.qkv_width if is_conv else delta.value_width * delta.key_dim
            return self._recurrent(name, delta, max(1, self._size // (8 * state)), 1)
        if name == "latent_append":
            latent, half = ops.LatentHeads(1, 512, 64), self._size // (16 * 576)
            append = ops.LatentAppend(Buffer("x", 576), latent, 0)
            kv = self._cache(torch.float32, latent, half)
            return Trial(append, self._inputs(append, 2 * half), 2, half, half, kv=kv)
        if family == "latent":
            length = self._size // (2 * 576 * CACHE_DTYPES[size].itemsize)
            return self._mla(size, ops.LatentHeads(16, 512, 64), 1, length)
        if name == "sample":
            settings = Buffer("settings", len(ops.SAMPLING_SETTINGS))
            greedy = self._over_rows(ops.Sample(x, settings, Buffer("y", 1)), tokens)
            greedy.inputs[settings].zero_()
            return greedy
        if name == "rope_append":
            heads, half = Heads(16, 8, _WIDTH // 32), tokens // 2
            op = ops.RopeAppend(x, Buffer("angles", heads.dim), heads, 0)
            kv = self._cache(torch.float32, heads, half)
            return Trial(op, self._inputs(op, 2 * half), 2, half, half, kv=kv)
        half_row, few = Buffer("half", _WIDTH // 2), Buffer("few", 2)
        row_ops = {
            "normalize": ops.Normalize(self._norm(_WIDTH, False), x, y),
            "gate": ops.Gate(x, half_row, "silu"),
            "mix": ops.Mix(x, few, half_row),
            "gather": ops.Gather(x, y, torch.tensor([_WIDTH // 2, 0], dtype=torch.int32)),
            "scale_columns": ops.Scale(y, scale=-1),
            "rotate_heads": ops.Rotate(y, None, _WIDTH // 128, 128, norm=self._norm(128, False)),
            "route": ops.Route(x, few, ops.Routing(1)),
            "rope_table": ops.RopeTable(self._random(_WIDTH // 2), 1, y),
        }
        return self._over_rows(row_ops[name], tokens, updates=True) if name in row_ops else None


def seconds_each(kernels: KernelSet, submit: Callable[[], object]) -> float:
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
    return 2 * source.nbytes / seconds_each(kernels, lambda: target.copy_(source))


def matmul_rate(kernels: KernelSet) -> float:
    """Operations in a second, by PyTorch's own matrix product. On a GPU, that uses XMX."""
    size, dtype = (512, torch.float32) if kernels.device.type == "cpu" else (_WIDTH, torch.float16)
    a = torch.full((size, size), 1 / size, dtype=dtype, device=kernels.device)
    out = torch.empty_like(a)
    return 2 * size**3 / seconds_each(kernels, lambda: torch.mm(a, a, out=out))


def measure(kernels: KernelSet, trial: Trial) -> profiler.Totals:
    trial = copied_to(trial, kernels.device)
    plan = KernelPlan(trial.op_list, kernels)
    step = trial.step(plan)
    moved = profiler.bytes_of(trial.op, step, trial.length)
    operations = profiler.operations_of(trial.op, step, trial.length)
    return profiler.Totals(1, seconds_each(kernels, lambda: plan.run(step)), moved, operations)
