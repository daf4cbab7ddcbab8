"""For each kernel, small problems that reach it and spread over many work-groups."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import ops, pages
from ..base import Plan
from ..ops import Buffer, Heads
from ..step import Batch, KvPages, KvTable, RecurrentState, Step
from .kernels import KernelPlan
from .xmx import CACHE_DTYPES, form_of

_EXACT = 2e-3
# The reference does not round activations to int8, and a cached value may round the other way.
_ROUNDED = 2e-2
# Its steps are twice as large.
_ROUNDED_E5M2 = 2 * _ROUNDED
# XMX operands in bfloat16 have 8 significant bits. Those in float16 are within _EXACT.
_BFLOAT16 = 1e-2


@dataclass(frozen=True)
class Trial:
    op: ops.Op
    inputs: dict[Buffer, Tensor]
    sequences: int
    queries: int
    length: int
    tolerance: float = _EXACT
    kv: KvPages | RecurrentState | None = None
    ids: Tensor | None = None
    mask: Tensor | None = None
    lanes: int = 0
    """The form of the XMX kernels that it is for."""
    before: tuple[ops.Op, ...] = ()
    """Ops that share the kernel with `op`."""

    @property
    def op_list(self) -> list[ops.Op]:
        return [*self.before, self.op]

    def step(self, plan: Plan) -> Step:
        """Every buffer but the inputs starts as NaN. A trial for XMX also puts the plan there."""
        if self.lanes and isinstance(plan, KernelPlan):
            plan.use_xmx(bytes([self.lanes] * len(plan.ops)))
        buffers = plan.allocate(self.sequences * self.queries, self.inputs)
        for buffer in buffers.keys() - self.inputs.keys():
            buffers[buffer].fill_(torch.nan)
        batch = Batch.dense(self.sequences, self.queries, self.length)
        return Step(batch, buffers, KvTable([self.kv] if self.kv else []), self.ids, mask=self.mask)


def copied_to(value: Any, device: torch.device) -> Any:
    """A copy of a tensor, or of a structure of tensors."""
    if isinstance(value, Tensor):
        return pages.raw(value).to(device, copy=True).view(value.dtype)
    if isinstance(value, dict):
        return {key: copied_to(each, device) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(copied_to(each, device) for each in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **copied_to(vars(value), device))
    return value


class Trials:
    """The same ones in every run, and they leave PyTorch's random state alone."""

    def __init__(self, formats: Mapping[str, ops.WeightFormat]) -> None:
        self._formats = formats
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def _segment(self, format: str, rows: int, columns: int, bias: bool = True) -> ops.Segment:
        kind = self._formats[format]
        data = kind.encode(self._random(rows, columns) / columns**0.5)
        offsets = self._random(rows).half() if bias else None
        scale = (self._random(columns) / 4).exp() if kind.group_rows > 1 else None
        return ops.Segment(data, kind, rows, columns, offsets, scale)

    def _norm(self, width: int, layer: bool) -> ops.Norm:
        weight = (1 + self._random(width) / 4).bfloat16()
        return ops.Norm(
            "layer" if layer else "rms", 1e-5, weight, self._random(width) if layer else None, 0.5
        )

    def _inputs(self, op: ops.Op, tokens: int, updates: bool = False) -> dict[Buffer, Tensor]:
        """Random rows for the op's buffers. The output gets some only if the op `updates` it."""
        read = [each for each in ops.buffers_of(op) if updates or each != vars(op).get("output")]
        return {buffer: self._random(tokens, buffer.width) for buffer in read}

    def _over_rows(
        self, op: ops.Op, tokens: int, updates: bool = False, tolerance: float = _EXACT
    ) -> Trial:
        return Trial(op, self._inputs(op, tokens, updates), 1, tokens, tokens + 1000, tolerance)

    def _gemv(self, format: str, tokens: int) -> Iterator[Trial]:
        tolerance = _ROUNDED if self._formats[format].group_rows > 1 else _EXACT
        # The first is wider than the input that a work-group stages at once.
        shapes = [(8256, (100,), False), (1024, (1000, 1000), True), (333, (700, 90, 41), False)]
        for width, rows, gated in shapes:
            x, y = Buffer("x", width), Buffer("y", rows[0] if gated else sum(rows))
            segments = tuple(self._segment(format, count, width) for count in rows)
            norm = self._norm(width, layer=not gated)
            op = ops.Linear(segments, x, y, norm, "silu" if gated else "gelu_tanh", gated, "add")
            trial = self._over_rows(op, tokens, updates=True, tolerance=tolerance)
            # An outlier, whose block is multiplied a second time.
            trial.inputs[x][0, -1] = 100
            yield trial
        if tokens == 1:
            yield self._experts(format, tolerance)

    def _experts(self, format: str, tolerance: float, tokens: int = 3) -> Trial:
        x, routes, y = Buffer("x", 256), Buffer("routes", 4), Buffer("y", 2 * 80)
        each = [vars(self._segment(format, 80, x.width)) for _ in range(3)]
        tensors = [name for name, value in each[0].items() if isinstance(value, Tensor)]
        stack: Any = each[0] | {name: torch.stack([one[name] for one in each]) for name in tensors}
        choices = torch.arange(4.0 * tokens).view(tokens, 4) % 3
        op = ops.ExpertLinear(ops.Segment(**stack), x, routes, y)
        return Trial(
            op, {x: self._random(tokens, x.width), routes: choices}, 1, tokens, tokens, tolerance
        )

    def _gemm(self, format: str) -> Iterator[Trial]:
        """Random operands, so any mistake in their layout changes every result."""
        tolerance = _BFLOAT16 if format == "bf16" else _EXACT
        odd = 333 if self._formats[format].group_rows > 1 else 352
        shapes = [
            (5, 1056, (100,), False),
            (130, 128, (300, 300), True),
            (60, odd, (200, 90, 41), False),
        ]
        for tokens, width, rows, gated in shapes:
            x, y = Buffer("x", width), Buffer("y", rows[0] if gated else sum(rows))
            segments = tuple(self._segment(format, count, width) for count in rows)
            norm = self._norm(width, layer=not gated) if len(rows) > 1 else None
            op = ops.Linear(segments, x, y, norm, "silu" if gated else "gelu_tanh", gated, "add")
            trial = self._over_rows(op, tokens, updates=True, tolerance=tolerance)
            # Past float16's range.
            trial.inputs[x][0, -1] = 1e6
            yield trial
        yield self._experts(format, tolerance, 40)

    def _flash_attention(self, dtype: str, widest: str) -> Iterator[Trial]:
        tolerance = _EXACT if dtype == "fp16" else _BFLOAT16
        for dim, queries, length, bends in [
            (0, 1, 600, False),
            (0, 30, 200, False),
            (-48, 2, 300, True),
        ]:
            heads = Heads(6, 2, int(widest) + dim)
            q, out = Buffer("q", heads.query_width), Buffer("out", heads.query_width)
            op = ops.Attention(q, out, heads, 0, 2 * heads.dim**-0.5, window=length - 50)
            if bends:
                op = replace(op, softcap=4.0, sinks=self._random(heads.queries) + 4)
            kv, mask = (
                self._cache(CACHE_DTYPES[dtype], heads, length),
                self._random(2, 1, length) < 1,
            )
            inputs = self._inputs(op, 2 * queries)
            yield Trial(op, inputs, 2, queries, length, tolerance, kv, mask=mask)
        yield from self._rope_attention(dtype, 4)

    def _xmx(self, kernel: str) -> Iterator[Trial]:
        family, _, variant = kernel.partition("_")
        if family == "attention":
            return self._flash_attention(*variant.split("_"))
        # The staging and the sorting show only in a GEMM's results, and any format's will do.
        return self._gemm(variant or next(iter(self._formats)))

    def _cache(self, dtype: torch.dtype, heads: Heads | ops.LatentHeads, length: int) -> KvPages:
        """Two sequences. The slots past `length` hold NaN."""
        parts, (count, *dims) = [], heads.cache_shape
        for dim in dims:
            states = self._random(2, count, length + 8, dim)
            states[:, :, length:] = torch.nan
            data = torch.empty(states.shape, dtype=dtype)
            scales = torch.empty_like(states[..., 0]) if dtype in pages.LARGEST_CODE else None
            pages.write(data, scales, ..., states)
            parts.append((data, scales))
        (keys, key_scales), (values, value_scales) = parts
        profile = None if key_scales is None else (self._random(2, count, dims[0]) / 4).exp()
        return KvPages(keys, values, key_scales, value_scales, key_profile=profile)

    def _attention(self, dtype: str, rows: str) -> Iterator[Trial]:
        heads = Heads(6, 2, 22) if rows == "any" else Heads(2 * int(rows), 2, 128)
        q, out = Buffer("q", heads.query_width), Buffer("out", heads.query_width)
        plain = ops.Attention(q, out, heads, 0, 2 * heads.dim**-0.5, window=800)
        sinks, slopes = self._random(heads.queries), self._random(heads.queries).abs() / 50
        blocks = ops.BlockPattern(64, 2, 4, int(rows in ("1", "any")))
        bent = replace(plain, softcap=4.0, sinks=sinks, slopes=slopes, blocks=blocks)
        cases = [(plain, 1, 900), (plain, 5, 100), (bent, 2, 700)]
        for op, queries, length in cases[: 2 if rows == "8" else 3]:
            inputs = self._inputs(op, 2 * queries)
            kv = self._cache(CACHE_DTYPES[dtype], heads, length)
            yield Trial(op, inputs, 2, queries, length, kv=kv, mask=self._random(2, 1, length) < 1)

    def _rope_append(self) -> Iterator[Trial]:
        heads = Heads(8, 4, 80)
        qkv, angles = Buffer("qkv", heads.qkv_width), Buffer("angles", 64)
        for dtype in CACHE_DTYPES.values():
            op = ops.RopeAppend(qkv, angles, heads, 0)
            inputs, kv = self._inputs(op, 2 * 20), self._cache(dtype, heads, 30)
            tolerance = _ROUNDED_E5M2 if dtype == torch.float8_e5m2 else _ROUNDED
            if dtype in (torch.bfloat16, torch.int8):
                norms = self._norm(heads.dim, True), self._norm(heads.dim, False)
                op = ops.RopeAppend(qkv, angles, heads, 0, True, *norms)
            yield Trial(op, inputs, 2, 20, 35, tolerance, kv)

    def _rope_attention(self, dtype: str, rows: int) -> Iterator[Trial]:
        heads = Heads(2 * rows, 2, 128)
        qkv, out = Buffer("qkv", heads.qkv_width), Buffer("out", heads.query_width)
        rope = ops.RopeAppend(qkv, Buffer("angles", heads.dim), heads, 0)
        norms = self._norm(heads.dim, True), self._norm(heads.dim, False)
        normed = ops.RopeAppend(qkv, Buffer("angles", 64), heads, 0, True, *norms)
        plain = ops.Attention(qkv, out, heads, 0, heads.dim**-0.5)
        capped = replace(plain, window=200, softcap=4.0 if rows < 8 else None)
        tolerance = _ROUNDED_E5M2 if dtype == "e5m2" else _ROUNDED
        for first, op, length in (rope, plain, 257), (normed, capped, 700):
            # The new key's slot holds NaN until it is appended.
            inputs, kv = self._inputs(first, 2), self._cache(CACHE_DTYPES[dtype], heads, length - 1)
            yield Trial(op, inputs, 2, 1, length, tolerance, kv, before=(first,))

    def _recurrent(
        self, name: str, heads: ops.DeltaHeads, sequences: int, queries: int, decays: int = 1
    ) -> Trial:
        """`decays` are for each head."""
        qkv, gates = Buffer("qkv", heads.qkv_width), Buffer("gates", (1 + decays) * heads.values)
        rates = self._random(heads.values) - 2, self._random(heads.values * decays)
        op: ops.Op
        shapes: Any
        if name == "causal_conv":
            weight, bias = self._random(qkv.width, 4), self._random(qkv.width)
            op = ops.CausalConv(qkv, Buffer("y", qkv.width), weight, 0, "silu", bias)
            shapes = (qkv.width, 4), (1, 1)
        elif name == "delta_rule":
            op = ops.DeltaRule(qkv, gates, Buffer("y", heads.value_width), heads, *rates, 0)
            shapes = (1, 1), heads.state_shape
        else:
            scan = ops.ScanHeads(heads.values, heads.keys, heads.value_dim, heads.key_dim)
            skip = self._random(scan.count)
            op = ops.SelectiveScan(qkv, gates, Buffer("y", scan.width), scan, *rates, skip, 0)
            shapes = (1, 1), scan.state_shape
        state = RecurrentState(*(self._random(sequences, *shape) for shape in shapes))
        return Trial(op, self._inputs(op, sequences * queries), sequences, queries, 20, kv=state)

    def _latent_append(self) -> Iterator[Trial]:
        heads = ops.LatentHeads(1, 96, 16)
        for dtype in CACHE_DTYPES.values():
            op, kv = ops.LatentAppend(Buffer("x", 112), heads, 0), self._cache(dtype, heads, 30)
            tolerance = _ROUNDED_E5M2 if dtype == torch.float8_e5m2 else _ROUNDED
            yield Trial(op, self._inputs(op, 2 * 20), 2, 20, 35, tolerance, kv)

    def _mla(self, dtype: str, heads: ops.LatentHeads, queries: int, length: int) -> Trial:
        absorbed, out = (Buffer(name, heads.queries * heads.latent_dim) for name in "xy")
        q = Buffer("q", heads.queries * (8 + heads.rope_dim))
        op = ops.LatentAttention(absorbed, q, out, heads, 0, heads.latent_dim**-0.5, Buffer("s", 1))
        kv = self._cache(CACHE_DTYPES[dtype], heads, length)
        return Trial(op, self._inputs(op, 2 * queries), 2, queries, length, kv=kv)

    def _latent_attention(self, dtype: str) -> Iterator[Trial]:
        for sizes, queries, length in ((6, 512, 64), 1, 600), ((3, 40, 8), 4, 150):
            trial = self._mla(dtype, ops.LatentHeads(*sizes), queries, length)
            yield replace(trial, mask=self._random(2, 1, length) < 1)

    def _sample(self) -> Trial:
        """Few tokens are in play, so a weight's last bit is unlikely to change a draw."""
        logits, counts = Buffer("logits", 9000), Buffer("counts", 9000)
        settings = Buffer("settings", len(ops.SAMPLING_SETTINGS))
        rows = [[seed % 3, 40, 0.9, 0.01, 1.2, 0.1, 0.1, seed, 0, 0] for seed in range(12)]
        inputs = {
            logits: 4 * self._random(12, logits.width),
            counts: self._random(12, counts.width).relu().floor(),
            settings: torch.tensor(rows, dtype=torch.float32),
        }
        return Trial(ops.Sample(logits, settings, Buffer("y", 1), counts), inputs, 12, 1, 1, 0)

    def for_kernel(self, name: str, attention: str = "attention_fp32_1") -> Iterator[Trial]:
        family, _, rest = name.partition("_")
        variant, _, size = rest.rpartition("_")
        x, y = Buffer("x", 1000), Buffer("y", 1000)
        if lanes := form_of(name):
            yield from (replace(trial, lanes=lanes) for trial in self._xmx(rest))
        elif family == "gemv":
            yield from self._gemv(variant, {"1": 1, "4": 3, "8": 11}[size])
        elif family == "attention":
            yield from self._attention(variant, size)
        elif family == "decode":
            table = self._segment(rest.removeprefix("rows_"), 300, y.width, bias=False)
            yield Trial(ops.Embed(table, y), {}, 1, 100, 100, ids=torch.arange(100) * 7 % 300)
        elif name == "reduce_splits":
            # Any attention kernel will do to make the splits: take one that is needed anyway.
            yield from self._attention(*attention.split("_")[1:])
        elif name.startswith("rope_attention"):
            yield from self._rope_attention(variant.removeprefix("attention_"), int(size))
        elif name == "rope_append":
            yield from self._rope_append()
        elif name == "rope_table":
            op = ops.RopeTable(self._random(64).abs() / 4, 1.5, Buffer("angles", 128))
            yield self._over_rows(op, 100)
        elif name == "normalize":
            for layer in (False, True):
                yield self._over_rows(ops.Normalize(self._norm(x.width, layer), x, y), 100)
        elif name == "gate":
            halves = Buffer("halves", 500)
            for interleaved in (False, True):
                yield self._over_rows(ops.Gate(x, halves, "silu", 2, interleaved, 1.5, 1), 30)
            yield self._over_rows(ops.Gate(x, y, "gelu"), 30)
        elif name == "gather":
            starts = torch.arange(20, dtype=torch.int32).flip(0) * 47
            gather = ops.Gather(x, y, starts, "silu", "multiply")
            yield self._over_rows(gather, 30, updates=True)
            yield self._over_rows(replace(gather, combine="add", broadcasts=True), 30, updates=True)
        elif name == "scale_columns":
            yield self._over_rows(ops.Scale(y, self._random(250).half(), 0.5), 30, updates=True)
        elif name == "rotate_heads":
            angles = Buffer("angles", 64)
            for options in (24, True, True, self._norm(96, False)), (0, False, False, None):
                yield self._over_rows(ops.Rotate(y, angles, 8, 120, *options), 30, updates=True)
        elif name == "latent_append":
            yield from self._latent_append()
        elif family == "latent":
            yield from self._latent_attention(size)
        elif name in ("causal_conv", "delta_rule", "selective_scan"):
            for decays in (1, 128)[: 1 + (name == "delta_rule")]:
                trial = self._recurrent(name, ops.DeltaHeads(2, 4, 128, 72), 2, 9, decays)
                mask = self._random(2, 1, trial.length) < 1
                # Its results for a hidden token are all zeros, which no error is relative to.
                yield trial if name == "selective_scan" else replace(trial, mask=mask)
        elif name == "sample":
            yield self._sample()
        elif name == "route":
            logits, routes = Buffer("logits", 70), Buffer("routes", 12)
            biased = ops.Routing(6, "sigmoid", False, 2.5, self._random(70), 7, 3)
            scaled = ops.Routing(6, "softmax", True, 1, None, 7, 3, True, False, self._random(70))
            for rule in (ops.Routing(6), biased, scaled):
                yield self._over_rows(ops.Route(logits, routes, rule), 50, tolerance=1e-5)
        elif name == "mix":
            weights, total = Buffer("weights", 8), Buffer("total", 250)
            yield self._over_rows(ops.Mix(x, weights, total, True, 0.5), 30, updates=True)
        else:
            raise ValueError(f"There is no trial for the kernel {name}.")
