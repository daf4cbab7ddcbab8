"""One table of cases for every op, which any backend must pass.

A case is called with a `Machine`, runs its op there, and compares with the float64 reference.
"""

import itertools
from dataclasses import dataclass, replace
from functools import partial

import torch

from support import reference
from xpu_llm.backends import ops
from xpu_llm.backends.ops import Buffer, Heads
from xpu_llm.backends.step import Batch, KvPages, KvTable, RecurrentState, Step
from xpu_llm.quant.formats import FORMATS, PLAIN_FORMATS
from xpu_llm.quant.grids import grid_of

LARGEST_CODE = {torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344, torch.int8: 127}
ALL_FORMATS = FORMATS | {"fp32": PLAIN_FORMATS[torch.float32]}
MAIN_FORMATS = ("sym_int4", "sym_int8", "fp16", "bf16", "fp32")
CACHE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, *LARGEST_CODE)
CPU = torch.device("cpu")


@dataclass
class Machine:
    make_plan: object
    rounds_input: object
    """Given the tokens, whether a quantized linear rounds its input to int8, or "to 16 bits"."""
    tolerance: float = 2e-5
    """Of linears and attention."""

    def run(self, op, step):
        plan = self.make_plan([op])
        for buffer in plan.buffers():
            if buffer not in step.buffers:
                step.buffers[buffer] = torch.full((step.batch.tokens, buffer.width), torch.nan)
        plan.run(step)
        return step.buffers


def assert_close(actual, expected, tolerance=2e-5):
    """Row by row, so that a large row cannot hide a small one's error."""
    limit = tolerance * expected.abs().amax(-1, keepdim=True) + 1e-30
    worst = ((actual.double() - expected).abs() / limit).max()
    assert worst <= 1, f"{worst:.3g} times the tolerance"


def rows_step(tokens, buffers, **fields):
    return Step(Batch.dense(1, tokens, tokens), buffers, **fields)


def segment_of(format, rows, columns, bias=None, scaled=False, permuted=False):
    kind = ALL_FORMATS[format]
    return ops.Segment(
        kind.encode(torch.randn(rows, columns) * torch.rand(rows, 1) / columns**0.5),
        kind,
        rows,
        columns,
        bias and torch.randn(rows).to(bias),
        torch.rand(columns) + 0.5 if scaled else None,
        torch.randperm(columns).int() if permuted else None,
    )


def norm_of(kind, width, dtype=torch.float32, affine=True):
    weight = (torch.rand(width) + 0.5).to(dtype) if affine else None
    bias = torch.randn(width).to(dtype) if affine and kind == "layer" else None
    return kind and ops.Norm(kind, 1e-5, weight, bias, float(dtype == torch.bfloat16))


def _is_near_tie(x, margin):
    return ((x / reference.int8_steps(x)) % 1 - 0.5).abs() < margin


def _away_from_ties(op, x):
    """Nudge inputs that float32 might round to int8 the other way, so the tolerance stays tight."""
    for _ in range(100):
        near = torch.zeros_like(x, dtype=torch.bool)
        for segment in op.segments:
            columns = reference.columns_for(segment, reference.normalized(op.norm, x))
            close = _is_near_tie(columns, 1e-4) | _is_near_tie(reference.remainders(columns), 5e-3)
            if segment.format.is_rotated:
                # Any one input moves all of its block.
                blocks = close.unflatten(1, (-1, 32)).any(2).repeat_interleave(32, 1)
                close = (blocks & (torch.arange(blocks.shape[1]) % 8 == 0))[:, : x.shape[1]]
            near |= (
                close if segment.permutation is None else close[:, segment.permutation.argsort()]
            )
        if not near.any():
            return x
        x = torch.where(near, x * 0.999, x)
    raise AssertionError("the input keeps landing on ties")


def linear(
    machine, formats, rows, width, tokens, norm=None, spread=0, size=1, extras=(), **options
):
    dtype = options.pop("dtype", None)
    segments = tuple(
        segment_of(format, count, width, dtype, "scaled" in extras, "permuted" in extras)
        for format, count in zip(itertools.cycle(formats), rows, strict=False)
    )
    if "transposed" in extras:
        segments = tuple(replace(each, data=each.data.T.contiguous().T) for each in segments)
    x = Buffer("x", width)
    y = Buffer("y", rows[0] if options.get("gated") else sum(rows))
    op = ops.Linear(segments, x, y, norm_of(norm, width, dtype or torch.float32), **options)
    block_sizes = (10 ** (spread * torch.randn(tokens, width // 32 + 1))).repeat_interleave(32, 1)
    inputs = _away_from_ties(op, (torch.randn(tokens, width) + 0.3) * block_sizes[:, :width] * size)
    before = torch.randn(tokens, y.width)
    given = {x: inputs.clone()} | ({y: before.clone()} if "combine" in options else {})
    actual = machine.run(op, rows_step(tokens, given))[y]
    expected = reference.linear(op, inputs, before.double(), machine.rounds_input(tokens))
    # A lone output may be a sum that nearly cancels, so judge it beside the other tokens'.
    assert_close(
        *(each.T if y.width == 1 else each for each in (actual, expected)), machine.tolerance
    )


def huge_activations(machine, format, width, tokens, gated=False):
    """The other inputs of their blocks survive. The weights ignore the huge ones themselves."""
    kind, x, y = ALL_FORMATS[format], Buffer("x", width), Buffer("y", 48)
    huge = [5, width // 2, width - 1]
    weights = torch.randn(1 + gated, 48, width).index_fill(2, torch.tensor(huge), 0)
    segments = tuple(ops.Segment(kind.encode(each), kind, 48, width) for each in weights)
    op, inputs = ops.Linear(segments, x, y, gated=gated), torch.randn(tokens, width)
    # As large where they are rounded, which is after any rotation.
    inputs[::2, huge] = torch.tensor([300.0, -500, 400]) * (32**0.5 if kind.is_rotated else 1)
    inputs[-1, 32:64] = 0
    inputs = _away_from_ties(op, inputs)
    actual = machine.run(op, rows_step(tokens, {x: inputs.clone()}))[y]
    assert_close(actual, reference.linear(op, inputs, 0, False), 0.02)
    assert_close(
        actual, reference.linear(op, inputs, 0, machine.rounds_input(tokens)), machine.tolerance
    )


def extreme_steps(machine, format):
    """The lowest levels under the lowest steps, which multiply as integers."""
    kind, x, y = ALL_FORMATS[format], Buffer("x", 256), Buffer("y", 16)
    steps = torch.full((16, 8), -128 if kind.bits > 3 else 15).to(kind.scaling.fields["steps"][0])
    codes = torch.zeros(16, 256, dtype=torch.uint8)
    data = kind.pack(codes, {"scale": torch.ones(16, 1).half(), "steps": steps})
    op = ops.Linear((ops.Segment(data, kind, 16, 256),), x, y)
    inputs = (32 * reference.ROTATION.sum(1)).repeat(1, 8).float()
    actual = machine.run(op, rows_step(1, {x: inputs}))[y]
    assert_close(actual, reference.linear(op, inputs, 0, True))


def extreme_codes(machine, format, tokens=2):
    """Every product at its largest, which is where 16-bit sums would overflow or saturate."""
    kind, x, y = ALL_FORMATS[format], Buffer("x", 64), Buffer("y", 16)
    weights = torch.ones(16, 64)
    weights[::2, 1:32], weights[::2, 33:] = -1, -1
    inputs = torch.tensor([[1.0], [-1.0]])[:tokens].repeat(1, 64)
    if kind.is_rotated:
        back = 32 * reference.ROTATION.T.float()
        weights, inputs = ((each.view(-1, 2, 32) @ back).flatten(1) for each in (weights, inputs))
    op = ops.Linear((ops.Segment(kind.encode(weights), kind, 16, 64),), x, y)
    actual = machine.run(op, rows_step(tokens, {x: inputs}))[y]
    assert_close(actual, reference.linear(op, inputs, 0, True))


def not_finite(machine, format, value):
    """A NaN or an infinity reaches its own token's outputs, and no other's."""
    x, y = Buffer("x", 70), Buffer("y", 20)
    inputs = torch.randn(3, 70)
    inputs[1, 40], inputs[2] = value, 0
    out = machine.run(ops.Linear((segment_of(format, 20, 70),), x, y), rows_step(3, {x: inputs}))[y]
    assert out[0].isfinite().all() and not out[1].isfinite().any() and not out[2].any()


def embed(machine, format, rows, width, scaled=False):
    table, out = segment_of(format, rows, width, scaled=scaled), Buffer("out", width)
    ids = torch.cat([torch.tensor([0, rows - 1]), torch.randint(rows, (19,))])
    actual = machine.run(ops.Embed(table, out), rows_step(21, {}, ids=ids))[out]
    expected = reference.weights_of(table.data, format, rows, width)[ids].float()
    assert torch.equal(actual, expected * table.column_scale if scaled else expected)


def normalize(machine, kind, width, dtype, affine=True):
    x, y, inputs = Buffer("x", width), Buffer("y", width), torch.randn(5, width) + 3
    op = ops.Normalize(norm_of(kind, width, dtype, affine), x, y)
    actual = machine.run(op, rows_step(5, {x: inputs}))[y]
    assert_close(actual, reference.normalized(op.norm, inputs))


def normalize_part(machine, columns, groups, adds):
    """In place, or added to another buffer."""
    x, y, inputs, before = Buffer("x", 200), Buffer("y", 200), *torch.randn(2, 3, 200)
    norm = norm_of("layer", len(columns))
    op = ops.Normalize(norm, x, y if adds else x, adds, 0.3, columns, groups)
    actual = machine.run(op, rows_step(3, {x: inputs.clone(), y: before.clone()}))[op.output]
    runs = inputs[:, columns].unflatten(1, (groups, -1))
    normed = reference.normalized(ops.Norm("layer", norm.eps), runs).flatten(1)
    expected = (before if adds else inputs).double()
    expected[:, columns] = (normed * norm.weight + norm.bias) * 0.3 + adds * before[:, columns]
    assert_close(actual, expected)


def gate(machine, width, groups, interleaved, limit=None):
    x, y = Buffer("x", 2 * groups * width), Buffer("y", groups * width)
    gates, ups = 3 * torch.randn(2, 3, groups, width)
    ups[2, 0, 0] = -torch.inf
    inputs = torch.stack([gates, ups], 3 if interleaved else 2).flatten(1)
    op = ops.Gate(x, y, "quick_gelu", groups, interleaved, limit, 1.0)
    actual = machine.run(op, rows_step(3, {x: inputs}))[y]
    bound = limit or torch.inf
    activated = reference.ACTIVATIONS["quick_gelu"](gates.double().clamp(max=bound))
    assert_close(actual[:2], (activated * (ups.clamp(-bound, bound) + 1)).flatten(1)[:2])
    assert actual[2, 0].isinf()


def gate_without_ups(machine, width):
    x, y, inputs = Buffer("x", width), Buffer("y", width), 3 * torch.randn(3, width)
    actual = machine.run(ops.Gate(x, y, "gelu"), rows_step(3, {x: inputs}))[y]
    assert_close(actual, reference.ACTIVATIONS["gelu"](inputs.double()))


def linear_into_part(machine, format, width, tokens):
    x, y, part = Buffer("x", width), Buffer("y", 100), slice(7, 7 + 37)
    segment = segment_of(format, 37, width, None, False, False)
    op = ops.Linear((segment,), x, y, combine="add", scale=2, first_column=part.start)
    inputs, expected = _away_from_ties(op, torch.randn(tokens, width)), torch.randn(tokens, 100)
    actual = machine.run(op, rows_step(tokens, {x: inputs, y: expected.clone()}))[y]
    expected, rounds = expected.double(), machine.rounds_input(tokens)
    expected[:, part] = reference.linear(op, inputs, expected[:, part], rounds)
    assert_close(actual, expected, machine.tolerance)


def route(machine, experts, chosen, scoring, normalizes, biased, groups=(1, 1), extras=()):
    x, y, logits = Buffer("x", experts), Buffer("y", 2 * chosen), 2 * torch.randn(9, experts)
    logits[0], logits[8, experts // 2] = 1, torch.nan
    bias = torch.randn(experts).bfloat16() / 8 if biased else None
    by_best, on_logits = "by_best" in extras, "on_logits" in extras
    scales = torch.rand(experts).half() if "scaled" in extras else None
    rule = ops.Routing(chosen, scoring, normalizes, 2.5, bias, *groups, by_best, on_logits, scales)
    op = ops.Route(x, y, rule)
    weights, indices = machine.run(op, rows_step(9, {x: logits}))[y].chunk(2, 1)
    scores = (
        logits[:8].double().softmax(1) if scoring == "softmax" else logits[:8].double().sigmoid()
    )
    ranks = ((logits[:8].double() if on_logits else scores) + (bias if biased else 0)).view(
        8, groups[0], -1
    )
    for row in ranks:
        row[(-row.sort().values[:, by_best - 2 :].sum(1)).argsort(stable=True)[groups[1] :]] = -9
    best = (-ranks.flatten(1)).argsort(stable=True)[:, :chosen]
    expected = scores.gather(1, best)
    assert torch.equal(indices[:8], best.float())
    expected = 2.5 * expected / (expected.sum(1, keepdim=True) if normalizes else 1)
    assert_close(weights[:8], expected if scales is None else expected * scales[best])
    assert weights[8].isnan().any() and 0 <= indices[8].min() <= indices[8].max() < experts


def expert_linear(machine, format, rows, width, tokens, shared_input, extras=()):
    """Expert 2 is never chosen, and all its bits are set, which makes NaN if it is read."""
    bias = torch.float16 if "biased" in extras else None
    experts = [segment_of(format, rows, width, bias, "scaled" in extras) for _ in range(5)]
    names = [name for name, value in vars(experts[0]).items() if torch.is_tensor(value)]
    stack = {name: torch.stack([getattr(each, name) for each in experts]) for name in names}
    stack["data"][2].view(torch.uint8).fill_(255)
    if "transposed" in extras:
        stack["data"] = stack["data"].mT.contiguous().mT
    chosen = torch.tensor([0, 1, 3, 4])[torch.rand(tokens, 4).argsort()[:, :3]]
    x, routes = Buffer("x", width * (1 if shared_input else 3)), Buffer("routes", 6)
    y, one = Buffer("y", 3 * rows), Buffer("one", width)
    every = ops.Linear(tuple(experts), one, y)
    vectors = _away_from_ties(every, torch.randn(tokens * x.width // width, width))
    given = {x: vectors.view(tokens, -1), routes: torch.cat([torch.rand(tokens, 3), chosen], 1)}
    op = ops.ExpertLinear(replace(experts[0], **stack), x, routes, y)
    actual = machine.run(op, rows_step(tokens, given))[y]
    products = reference.linear(every, vectors, 0, machine.rounds_input(tokens))
    products = products.view(tokens, -1, 5, rows).expand(-1, 3, -1, -1)
    assert_close(
        actual, products.take_along_dim(chosen[..., None, None], 2).flatten(1), machine.tolerance
    )


def every_expert(machine, format, width, tokens):
    experts = [segment_of(format, 40, width) for _ in range(3)]
    x, y = Buffer("x", 3 * width), Buffer("y", 3 * 40)
    every = ops.Linear(tuple(experts), Buffer("one", width), y)
    vectors = _away_from_ties(every, torch.randn(3 * tokens, width))
    stack = replace(experts[0], data=torch.stack([each.data for each in experts]))
    op = ops.ExpertLinear(stack, x, None, y)
    actual = machine.run(op, rows_step(tokens, {x: vectors.view(tokens, -1)}))[y]
    products = reference.linear(every, vectors, 0, machine.rounds_input(tokens))
    expected = products.view(tokens, 3, 3, 40).diagonal(dim1=1, dim2=2).mT.flatten(1)
    assert_close(actual, expected, machine.tolerance)


def mix(machine, width, parts, adds):
    x, w, y = Buffer("x", parts * width), Buffer("w", 2 * parts), Buffer("y", width)
    inputs, weights, before = (torch.randn(3, each.width) for each in (x, w, y))
    given = {x: inputs, w: weights} | ({y: before.clone()} if adds else {})
    actual = machine.run(ops.Mix(x, w, y, adds, 0.7), rows_step(3, given))[y]
    total = torch.einsum(
        "tpw,tp->tw", inputs.double().view(3, parts, -1), weights[:, :parts].double()
    )
    assert_close(actual, 0.7 * total + adds * before)
    plain = machine.run(ops.Mix(x, None, y), rows_step(3, {x: inputs}))[y]
    assert_close(plain, inputs.double().view(3, parts, -1).sum(1))


def rope_table(machine, half, dtype, given):
    frequencies, out = (1e4 ** -torch.linspace(0, 1, half)).to(dtype), Buffer("angles", 2 * half)
    batch = Batch.packed([2, 0, 3], [9, 4, 100_000], None, CPU)
    positions = torch.tensor([5, 0, 131_071, 7, 2] if given else [7, 8, 99_997, 99_998, 99_999])
    step = Step(batch, {}, positions=positions if given else None)
    actual = machine.run(ops.RopeTable(frequencies, 1.25, out), step)[out]
    # Transformers rounds the angle to float32, so that is part of the op.
    angles = (positions[:, None].float() * frequencies.float()).double()
    assert_close(actual, torch.cat([angles.cos(), angles.sin()], 1) * 1.25)


class Pool:
    """Cache pages that hold NaN wherever nothing has been put."""

    def __init__(
        self,
        dtype,
        heads,
        counts,
        lengths,
        page_size=None,
        first=0,
        transposed=False,
        profiled=False,
    ):
        self.first, self.size = first, page_size or max(lengths) - first + 3
        per_sequence = -(-(max(lengths) - first) // self.size)
        pages = len(counts) * per_sequence
        table = torch.randperm(pages).view(len(counts), -1).tolist() if page_size else None
        self.table = table or [[s] for s in range(len(counts))]
        is_dense = not page_size and len(set(zip(counts, lengths, strict=True))) == 1
        self.batch = (
            Batch.dense(len(counts), counts[0], lengths[0])
            if is_dense
            else Batch.packed(counts, lengths, table, CPU)
        )

        count, key_dim, value_dim = heads.cache_shape

        def poison(*dim):
            shape = (self.size, count) if transposed else (count, self.size)
            tensor = torch.full((pages, *shape, *dim), torch.nan).to(
                dtype if dim else torch.float32
            )
            return tensor.swapaxes(1, 2) if transposed else tensor

        scales = (poison(), poison()) if dtype in LARGEST_CODE else ()
        self.profile = torch.rand(2, count, key_dim) + 0.5 if profiled else None
        self.pages = KvPages(
            poison(key_dim), poison(value_dim), *scales, first=first, key_profile=self.profile
        )

    def _parts(self, which, sequence, places):
        stored = torch.as_tensor(places, dtype=torch.int64) - self.first
        where = (
            torch.tensor(self.table[sequence])[stored // self.size],
            slice(None),
            stored % self.size,
        )
        data = (self.pages.keys, self.pages.values)[which]
        bits = data.view(torch.uint8) if data.dtype in LARGEST_CODE else data
        return data.dtype, bits, (self.pages.key_scales, self.pages.value_scales)[which], where

    def put(self, which, sequence, places, states):
        dtype, bits, scales, where = self._parts(which, sequence, places)
        if scales is not None:
            scales[where] = states.abs().amax(-1) / LARGEST_CODE[dtype]
            states = states / scales[where][..., None]
        bits[where] = states.to(dtype).view(bits.dtype)

    def get(self, which, sequence, places):
        dtype, bits, scales, where = self._parts(which, sequence, places)
        states = bits[where].view(dtype).double()
        return states if scales is None else states * scales[where][..., None].double()


def rope_append(
    machine,
    dtype,
    heads,
    rotary,
    counts,
    lengths,
    interleaved=False,
    norm=None,
    scaled=False,
    **layout,
):
    pool = Pool(dtype, heads, counts, lengths, **layout)
    qkv, angles = Buffer("qkv", heads.qkv_width), Buffer("angles", rotary)
    # Sizes from e^-9 up reach every format's subnormals.
    inputs = torch.randn(sum(counts), qkv.width) * (torch.rand(qkv.width) * 12 - 9).exp()
    turns = torch.randn(sum(counts), rotary)
    scales, factors = Buffer("scales", 1), torch.rand(sum(counts), 1) + 1 if scaled else 1
    given = {qkv: inputs.clone(), angles: turns} | ({scales: factors} if scaled else {})
    norms = norm_of(norm, heads.dim), norm_of(norm, heads.dim, torch.bfloat16)
    op = ops.RopeAppend(
        qkv, angles if rotary else None, heads, 0, interleaved, *norms, scales if scaled else None
    )
    actual = machine.run(op, Step(pool.batch, given, KvTable([pool.pages])))[qkv]

    q, k, v = reference.split_heads(inputs, heads)
    queries, keys = (
        reference.rotated(reference.normalized(each, states), turns, interleaved)
        for each, states in zip(norms, (q, k), strict=True)
    )
    assert_close(reference.split_heads(actual, heads)[0].flatten(1), queries.flatten(1) * factors)
    keys = keys if pool.profile is None else (keys - pool.profile[0]) / pool.profile[1]
    for which, states in enumerate((keys, v.double())):
        for s, expected in enumerate(states.split(counts)):
            stored = pool.get(which, s, range(lengths[s] - counts[s], lengths[s]))
            largest = expected.abs().amax(-1, keepdim=True)
            step = largest / LARGEST_CODE[dtype] if dtype in LARGEST_CODE else torch.ones(())
            if dtype.is_floating_point:
                info = torch.finfo(dtype)
                step = info.eps * torch.maximum(expected.abs(), info.smallest_normal * step)
            assert ((stored - expected).abs() <= step / 2 + 1e-6 * largest).all()
    if dtype.is_floating_point:
        written = ~pool.pages.keys.float().isnan()
        assert written.sum() == sum(counts) * heads.keys * heads.dim
    if dtype in LARGEST_CODE:
        assert (~pool.pages.key_scales.isnan()).sum() == sum(counts) * heads.keys


def attention(
    machine,
    dtype,
    heads,
    counts,
    lengths,
    mask=None,
    window=None,
    causal=True,
    bends=(),
    blocks=None,
    **layout,
):
    pool = Pool(dtype, heads, counts, lengths, **layout)
    shown = torch.ones(len(counts), max(counts) if mask == "each" else 1, max(lengths), dtype=bool)
    if mask == "left":
        for s, length in enumerate(lengths):
            shown[s, :, : length - max(1, length // (2 * s + 1))] = False
    elif mask:
        shown = torch.rand(shown.shape) < 0.7
        shown[-1] &= mask != "blind"
    # With padding, positions count the keys that are shown.
    counted = (shown[:, 0].cumsum(1).int() - 1).clamp_min(0) if mask else None
    positions = torch.arange(max(lengths)).expand(len(counts), -1) if counted is None else counted
    for s, length in enumerate(lengths):
        places = [i for i in range(pool.first, length) if mask == "each" or shown[s, 0, i]]
        for which in (0, 1):
            states = torch.randn(len(places), heads.keys, heads.dim)
            if blocks:
                # A block that no head of a group sees must not be read.
                first = positions[s, length - counts[s]]
                sees = reference.pattern_shows(
                    blocks, torch.arange(heads.queries), first, positions[s, places, None]
                )
                states[~sees.unflatten(1, (heads.keys, -1)).any(2)] = torch.nan
            pool.put(which, s, places, states)

    q, out = Buffer("q", heads.qkv_width), Buffer("out", heads.query_width)
    terms = {
        "softcap": 3.0,
        "sinks": torch.randn(heads.queries).half() + 4,
        "slopes": torch.rand(heads.queries) / 9,
    }
    options = {name: terms[name] for name in bends}
    op = ops.Attention(
        q, out, heads, 0, 3 * heads.dim**-0.5, window, causal, blocks=blocks, **options
    )
    inputs = torch.randn(sum(counts), q.width)
    step = Step(pool.batch, {q: inputs}, KvTable([pool.pages]), mask=shown if mask else None)
    step.key_positions = counted
    actual = machine.run(op, step)[out]
    queries = reference.split_heads(inputs, heads)[0].split(counts)
    expected = []
    for s, length in enumerate(lengths):
        keys, values = (pool.get(which, s, range(pool.first, length)) for which in (0, 1))
        keys = keys if pool.profile is None else keys * pool.profile[1] + pool.profile[0]
        held = slice(pool.first, length)
        expected.append(
            reference.attention(op, queries[s], keys, values, shown[s, :, held], positions[s, held])
        )
    assert_close(actual, torch.cat(expected), machine.tolerance)


def random_bytes(format, rows, columns):
    """These reach codes and scales that the quantizer never writes."""
    kind = ALL_FORMATS[format]
    is_grid = format in reference.GRID_DIVISORS
    codes = torch.randint(2 if is_grid else 2**kind.bits, (rows, columns), dtype=torch.uint8)
    codes[~kind.levels.of(codes).isfinite()] = 0
    fields = {}
    for name, (dtype, group) in kind.scaling.fields.items():
        shape = rows, -(-columns // group)
        if name == "entry":
            size = len(grid_of(format, CPU))
            values = torch.randperm(shape[0] * shape[1]).view(shape) % size
        elif name == "exponent":
            values = torch.randint(120, 130, shape) * (torch.rand(shape) < 0.9)
        elif dtype == torch.float8_e4m3fn:
            # Subnormal ones too, beside others that do not drown them.
            values = (torch.randint(24, shape) + 34 * (torch.arange(rows) % 4)[:, None]).byte()
            values = values.view(dtype)
        elif dtype.is_floating_point:
            values = torch.randn(shape)
        elif dtype == torch.int8:
            values = torch.randint(-128, 128, shape)
        else:
            values = torch.randint(16 if name == "zero" or kind.bits < 4 else 64, shape)
        fields[name] = values.to(dtype)
    return ops.Segment(kind.pack(codes, fields), kind, rows, columns)


def every_code(machine, format, rows=16, width=300):
    x, y = Buffer("x", width), Buffer("y", rows)
    op = ops.Linear((random_bytes(format, rows, width),), x, y)
    inputs = _away_from_ties(op, torch.randn(1, width))
    actual = machine.run(op, rows_step(1, {x: inputs}))[y]
    assert_close(
        actual, reference.linear(op, inputs, 0, machine.rounds_input(1)), machine.tolerance
    )


def _table():
    # There are many of these, and they differ from the others only in how they are decoded.
    for format in reference.IMPORTED_LAYOUTS:
        yield partial(every_code, format=format, rows=37, width=600)
        yield partial(huge_activations, format=format, width=512, tokens=1, gated=True)
        yield partial(linear, formats=[format], rows=[37], width=600, tokens=70)
        yield partial(embed, format=format, rows=37, width=333)
    # Their sums are 16 bits wide.
    yield from (
        partial(extreme_codes, format=format, tokens=1)
        for format in ("mxfp4", "nvfp4", "q2_k", "q3_k")
    )
    for format in [name for name in reference.LAYOUTS if name not in reference.IMPORTED_LAYOUTS]:
        yield partial(every_code, format=format)
        if reference.has_integer_levels(format):
            yield partial(extreme_codes, format=format)
            yield partial(huge_activations, format=format, width=512, tokens=1, gated=True)
            yield partial(huge_activations, format=format, width=1100, tokens=7)
    # These add a decoder to the kernels of the others, so fewer cases cover them.
    for format in [
        name for name in ALL_FORMATS if name not in (*MAIN_FORMATS, *reference.IMPORTED_LAYOUTS)
    ]:
        for width, rows, tokens in [(1, 1, 3), (1100, 33, 1), (300, 50, 9), (600, 70, 70)]:
            yield partial(linear, formats=[format], rows=[rows], width=width, tokens=tokens)
        case = partial(linear, formats=[format], tokens=2)
        yield partial(case, rows=[37, 37], width=512, norm="rms", gated=True, spread=1)
        yield partial(embed, format=format, rows=37, width=333)
        yield partial(not_finite, format=format, value=torch.inf)
    yield partial(
        linear, formats=["q4_k", "fp8_e4m3", "q6_k"], rows=[33, 16, 5], width=88, tokens=1
    )
    yield from (partial(extreme_steps, format=format) for format in reference.ROTATED_LAYOUTS)
    # These must not share a prepared input.
    for tokens in (1, 70):
        mixed = ["rot_int4", "sym_int4", "rot_int5"]
        yield partial(linear, formats=mixed, rows=[33, 16, 5], width=96, tokens=tokens)
    yield partial(
        linear, formats=["rot_int4"], rows=[20], width=88, tokens=2, extras=["scaled", "permuted"]
    )
    for format in MAIN_FORMATS:
        for width, rows, tokens in [
            *((1, 1, 33), (63, 17, 1), (65, 1, 7), (100, 17, 2), (32, 16, 3), (576, 200, 4)),
            *(
                (96, 40, 5),
                (1100, 33, 8),
                (544, 50, 9),
                (64, 300, 33),
                (600, 70, 131),
                (8320, 20, 1),
            ),
        ]:
            yield partial(linear, formats=[format], rows=[rows], width=width, tokens=tokens)
        for tokens in (1, 2, 33):
            case = partial(linear, formats=[format], tokens=tokens)
            yield partial(case, rows=[24], width=200, spread=2)
            yield partial(case, rows=[24], width=64, size=1e6)
            yield partial(case, rows=[40, 9, 23], width=72, norm="rms", dtype=torch.bfloat16)
            yield partial(
                case, rows=[37, 37], width=75, norm="layer", gated=True, activation="silu"
            )
        yield partial(embed, format=format, rows=37, width=45)
        yield partial(embed, format=format, rows=300, width=96)
        yield partial(embed, format=format, rows=20, width=45, scaled=True)
        for value in (torch.nan, torch.inf):
            yield partial(not_finite, format=format, value=value)
    for tokens in (1, 6, 70):
        case = partial(linear, formats=["sym_int4"], width=88, tokens=tokens)
        for activation in reference.ACTIVATIONS:
            yield partial(case, rows=[45], activation=activation, size=8, dtype=torch.float16)
        for combine in ("add", "multiply"):
            yield partial(case, rows=[45], combine=combine, dtype=torch.float32, scale=0.3)
        for format in ("fp32", "bf16"):
            yield partial(case, rows=[45, 70], formats=[format], width=304, extras=["transposed"])
        for formats in (["sym_int4", "sym_int4", "sym_int8"], ["fp32", "sym_int4", "bf16"]):
            yield partial(case, rows=[33, 16, 5], formats=formats, norm="rms")
        for extras in (["scaled"], ["permuted"], ["scaled", "permuted"]):
            yield partial(case, rows=[20, 7, 7], extras=extras, norm="layer", width=77)
            yield partial(case, rows=[20, 20], extras=extras, norm="rms", gated=True)
            yield partial(case, rows=[20], extras=extras, formats=["fp16"])

    for kind, dtype in itertools.product(("rms", "layer"), CACHE_DTYPES[:3]):
        for width in (5, 64, 1031):
            yield partial(normalize, kind=kind, width=width, dtype=dtype)
    yield partial(normalize, kind="layer", width=50, dtype=torch.float32, affine=False)
    for half, dtype in ((3, torch.float32), (32, torch.bfloat16), (70, torch.float32)):
        for given in (False, True):
            yield partial(rope_table, half=half, dtype=dtype, given=given)

    for dtype in CACHE_DTYPES:
        case = partial(rope_append, dtype=dtype, counts=[3, 3], lengths=[10, 10])
        yield partial(case, heads=Heads(6, 2, 64), rotary=64)
        yield partial(case, heads=Heads(3, 3, 22), rotary=6, first=5)
        if dtype in LARGEST_CODE:
            yield partial(case, heads=Heads(4, 2, 22), rotary=6, profiled=True)
        yield partial(case, heads=Heads(2, 1, 7), rotary=0, transposed=True)
        yield partial(
            case, heads=Heads(4, 2, 40), rotary=40, counts=[1, 0, 9], lengths=[6, 2, 9], page_size=4
        )

        case = partial(
            attention, dtype=dtype, heads=Heads(6, 2, 32), counts=[1, 1], lengths=[70, 70]
        )
        for shape in (
            (2, 2, 64),
            (4, 2, 128),
            (9, 3, 64),
            (7, 1, 80),
            (12, 1, 16),
            (4, 2, 6),
            (2, 1, 272),
        ):
            yield partial(case, heads=Heads(*shape), counts=[1], lengths=[531])
            yield partial(case, heads=Heads(*shape), counts=[15], lengths=[83])
        if dtype in LARGEST_CODE:
            yield partial(case, profiled=True)
            yield partial(case, heads=Heads(4, 2, 6), counts=[20, 3], page_size=24, profiled=True)
        if dtype in (torch.float8_e5m2, torch.int8):
            # Only their loads differ from E4M3's.
            yield partial(case, mask="holes")
            continue
        yield partial(case, counts=[1], lengths=[1])
        yield partial(case, counts=[300], lengths=[300])
        yield partial(case, counts=[2], lengths=[1300], transposed=True)
        for counts in ([1] * 3, [4] * 3, [40] * 3):
            for mask in ("left", "holes", "blind", "each"):
                yield partial(
                    case, counts=counts, lengths=[300 if counts[0] < 40 else 40] * 3, mask=mask
                )
            yield partial(case, counts=counts, lengths=[400] * 3, window=290, first=60)
            yield partial(case, counts=counts, lengths=[50] * 3, window=1)
            yield partial(case, counts=counts, lengths=[9] * 3, causal=False)
        yield partial(case, counts=[1, 0, 20, 3], lengths=[200, 5, 20, 77])
        yield partial(
            case, counts=[1, 0, 20, 3], lengths=[300, 5, 20, 77], page_size=24, window=150
        )


def _mlp_table():
    for width, groups in ((5, 3), (1100, 1)):
        for interleaved in (False, True):
            yield partial(gate, width=width, groups=groups, interleaved=interleaved)
    for width in (5, 1100):
        yield partial(gate_without_ups, width=width)
    for format, width in (("fp32", 1), ("bf16", 16), ("sym_int4", 40)):
        for tokens in (1, 6, 70):
            yield partial(linear_into_part, format=format, width=width, tokens=tokens)
    yield partial(gate, width=70, groups=2, interleaved=True, limit=2.0)
    for experts, chosen in ((2, 2), (8, 1), (70, 20)):
        case = partial(route, experts=experts, chosen=chosen)
        yield partial(case, scoring="softmax", normalizes=False, biased=False)
        yield partial(case, scoring="softmax", normalizes=True, biased=True)
        yield partial(case, scoring="sigmoid", normalizes=True, biased=True)
    case = partial(route, experts=48, chosen=6, normalizes=True)
    yield partial(case, scoring="sigmoid", biased=True, extras=["on_logits", "scaled"])
    for extras in (["by_best"], []):
        yield partial(case, scoring="softmax", biased=False, groups=(8, 3), extras=extras)
    for format in ("sym_int4", "bf16"):
        yield from (partial(every_expert, format=format, width=64, tokens=n) for n in (1, 70))
    for groups in ((2, 1), (16, 5)):
        yield partial(
            route,
            experts=48,
            chosen=6,
            scoring="sigmoid",
            normalizes=True,
            biased=True,
            groups=groups,
        )
    for format in ALL_FORMATS:
        extras = ["scaled"] if format in reference.LAYOUTS else ["transposed"]
        yield partial(
            expert_linear,
            format=format,
            rows=37,
            width=300,
            tokens=1,
            shared_input=True,
            extras=extras,
        )
    for format, tokens in itertools.product(("sym_int4", "bf16"), (5, 100)):
        case = partial(expert_linear, format=format, tokens=tokens)
        yield partial(case, rows=48, width=64, shared_input=True)
        yield partial(case, rows=21, width=45, shared_input=False, extras=["biased", "scaled"])
    for width, parts, adds in ((7, 1, True), (600, 3, False), (600, 3, True)):
        yield partial(mix, width=width, parts=parts, adds=adds)
    for columns, groups, adds in (
        (range(200), 1, True),
        (range(30, 120), 1, False),
        (range(7, 112), 5, False),
    ):
        yield partial(normalize_part, columns=columns, groups=groups, adds=adds)


def _attention_variants():
    for dtype in (torch.float32, torch.float8_e4m3fn):
        profiled = dtype in LARGEST_CODE
        case = partial(rope_append, dtype=dtype, counts=[3, 3], lengths=[10, 10], profiled=profiled)
        yield partial(case, heads=Heads(6, 2, 40, True), rotary=40, scaled=True)
        yield partial(case, heads=Heads(3, 3, 22, True), rotary=10, interleaved=True, norm="layer")
        yield partial(case, heads=Heads(4, 2, 64), rotary=64, interleaved=True, norm="rms")
        yield partial(case, heads=Heads(4, 1, 24), rotary=0, norm="rms", scaled=True)
        for count in (1, 5, 40):
            case = partial(
                attention,
                dtype=dtype,
                heads=Heads(6, 2, 32),
                counts=[count] * 2,
                lengths=[400, 400],
                profiled=profiled,
            )
            yield partial(case, heads=Heads(6, 2, 32, True))
            for bend in ("softcap", "sinks", "slopes"):
                yield partial(case, bends=[bend])
            yield partial(case, bends=["softcap", "sinks", "slopes"], mask="holes", window=350)
            yield partial(case, heads=Heads(7, 1, 16), bends=["sinks", "slopes"])
            yield partial(case, heads=Heads(2, 2, 6), bends=["sinks"], mask="blind")
            for step in (0, 1):
                yield partial(case, blocks=ops.BlockPattern(16, 2, 8, step))
            yield partial(case, blocks=ops.BlockPattern(24, 1, 7, 2, 3), mask="left", page_size=50)
            yield partial(case, blocks=ops.BlockPattern(130, 1, 5, 0), mask="holes")


def gather(machine, run, combine, broadcasts=False):
    x, y, starts = Buffer("x", 4 * run + 9), Buffer("y", 3 * run), [3 * run + 9, 0, run + 1]
    inputs, before = torch.randn(5, x.width), torch.randn(5, y.width)
    activation = "none" if combine == "store" else "silu"
    op = ops.Gather(x, y, torch.tensor(starts).int(), activation, combine, broadcasts)
    actual = machine.run(op, rows_step(5, {x: inputs, y: before.clone()}))[y]
    runs = (inputs[:, first : first + (1 if broadcasts else run)] for first in starts)
    picked = reference.ACTIVATIONS[activation](
        torch.cat([each.expand(5, run) for each in runs], 1).double()
    )
    assert_close(
        actual, {"store": picked, "add": picked + before, "multiply": picked * before}[combine]
    )


def scale(machine, width, count):
    y, before = Buffer("y", width), torch.randn(3, width)
    factors = torch.randn(count).bfloat16() if count else None
    actual = machine.run(ops.Scale(y, factors, 0.7), rows_step(3, {y: before.clone()}))[y]
    each_column = factors.double().repeat_interleave(width // count) if count else 1
    assert_close(actual, 0.7 * before.double() * each_column)


def rotate(machine, dim, skipped, rotary, interleaved=False, separates=False, norm=None):
    y, angles = Buffer("y", 3 * dim + 5), Buffer("angles", rotary) if rotary else None
    before, turns = torch.randn(4, y.width), torch.randn(4, rotary)
    op = ops.Rotate(
        y, angles, 3, dim, skipped, interleaved, separates, norm_of(norm, dim - skipped)
    )
    actual = machine.run(
        op, rows_step(4, {y: before.clone()} | ({angles: turns} if rotary else {}))
    )[y]
    expected, half = before.double(), rotary // 2
    for head in expected[:, : 3 * dim].view(4, 3, dim).unbind(1):
        x = head[:, skipped:].copy_(reference.normalized(op.norm, head[:, skipped:]))
        pairs = (slice(0, rotary, 2), slice(1, rotary, 2)), (slice(half), slice(half, rotary))
        source, target = pairs[not interleaved], pairs[separates or not interleaved]
        turned = torch.complex(x[:, source[0]], x[:, source[1]]) * torch.complex(
            turns[:, :half], turns[:, half:]
        )
        x[:, target[0]], x[:, target[1]] = turned.real, turned.imag
    assert_close(actual, expected)


def shared_norm(machine, width):
    x, norm, inputs = Buffer("x", 3 * width), norm_of("layer", width), torch.randn(4, 3 * width)
    op = ops.Normalize(norm, x, x, groups=3, groups_share_norm=True)
    actual = machine.run(op, rows_step(4, {x: inputs.clone()}))[x]
    assert_close(actual, reference.normalized(norm, inputs.view(4, 3, -1)).flatten(1))


def multimodal_rope(machine, axes):
    y, frequencies, chosen = Buffer("y", 42), torch.rand(21), torch.arange(21).int() % 3
    positions = torch.randint(100, (6, 3))
    step = rows_step(6, {}, positions=positions if axes else positions[:, 0].contiguous())
    actual = machine.run(ops.RopeTable(frequencies, 1.0, y, chosen), step)[y]
    angles = (positions[:, chosen * axes] * frequencies).double()
    assert_close(actual, torch.cat([angles.cos(), angles.sin()], 1))


def latent_attention(machine, dtype, sizes, counts, lengths, page_size=None, masked=False):
    """The new tokens get into the cache through `LatentAppend`."""
    heads, is_code = ops.LatentHeads(*sizes), dtype in LARGEST_CODE
    pool, tokens = Pool(dtype, heads, counts, lengths, page_size, profiled=is_code), sum(counts)
    absorbed, y = (Buffer(name, heads.queries * heads.latent_dim) for name in "xy")
    q, new, own = (
        Buffer("q", heads.queries * (5 + heads.rope_dim)),
        Buffer("new", sum(sizes[1:])),
        Buffer("own", 1),
    )
    given = {each: torch.randn(tokens, each.width) for each in (absorbed, q, new, own)}
    mask = torch.rand(len(counts), 1, max(lengths)) > 0.3 * masked
    for s, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        past = mask[s, 0, : length - count].nonzero()[:, 0]
        for which, dim in enumerate(sizes[1:]):
            pool.put(which, s, past, torch.randn(len(past), 1, dim))
    step = Step(
        pool.batch,
        {b: x.clone() for b, x in given.items()},
        KvTable([pool.pages]),
        mask=mask if masked else None,
    )
    machine.run(ops.LatentAppend(new, heads, 0), step)
    actual = machine.run(ops.LatentAttention(absorbed, q, y, heads, 0, 0.05, own), step)[y]

    rotary = given[q].view(tokens, heads.queries, -1)[..., 5:]
    queries = torch.cat([given[absorbed].view(tokens, heads.queries, -1), rotary], 2).double()
    step_size = 1 / 127 if dtype == torch.int8 else torch.finfo(dtype).eps
    places = [(s, at) for s, n in enumerate(lengths) for at in range(n - counts[s], n)]
    for token, (s, place) in enumerate(places):
        latents, rest = (pool.get(which, s, range(place + 1))[:, 0] for which in (0, 1))
        latents = latents * pool.profile[1] + pool.profile[0] if is_code else latents
        keys = torch.cat([latents, rest], 1)
        assert_close(keys[-1], given[new][token].double(), 2 * step_size)
        seen = keys[mask[s, 0, : place + 1]]
        weights = (0.05 * given[own][token] * queries[token] @ seen.T).softmax(1)
        assert_close(actual[token], (weights @ seen[:, : heads.latent_dim]).flatten())


def _latent_table():
    for dtype in CACHE_DTYPES:
        case = partial(latent_attention, dtype=dtype)
        yield partial(case, sizes=(5, 512, 64), counts=[1], lengths=[400])
        yield partial(
            case,
            sizes=(3, 40, 8),
            counts=[1, 0, 20],
            lengths=[150, 9, 70],
            page_size=24,
            masked=True,
        )
    yield partial(
        latent_attention, dtype=torch.float32, sizes=(20, 32, 16), counts=[80] * 2, lengths=[90] * 2
    )


def _recurrent_step(counts, state, buffers, masked):
    """Also returns each sequence's rows, its slot, and which of its tokens are shown."""
    lengths, is_dense = [count + 3 for count in counts], len(set(counts)) == 1
    slots = list(range(len(counts))) if is_dense else [3, 0, 2][: len(counts)]
    batch = Batch.packed(counts, lengths, None, CPU, slots)
    batch = Batch.dense(len(counts), counts[0], lengths[0]) if is_dense else batch
    mask = torch.rand(len(counts), 1, max(lengths)) > 0.3 * masked
    rows = itertools.pairwise([0, *itertools.accumulate(counts)])
    shown = [mask[s, 0, 3:length, None] for s, length in enumerate(lengths)]
    step = Step(batch, buffers, KvTable([state]), mask=mask if masked else None)
    return step, zip(itertools.starmap(slice, rows), slots, shown, strict=True)


def causal_conv(machine, counts, channels, taps, held, precision=torch.float32, masked=False):
    x, y = Buffer("x", channels + 5), Buffer("y", channels)
    op = ops.CausalConv(x, y, torch.randn(channels, taps).to(precision), 0, "silu")
    if masked:
        op = replace(op, bias=torch.randn(channels).half(), first_column=3)
    before, inputs = torch.randn(4, channels, held).to(precision), torch.randn(sum(counts), x.width)
    state, after = RecurrentState(before.clone(), None), before.clone()
    step, sequences = _recurrent_step(counts, state, {x: inputs}, masked)
    actual = machine.run(op, step)[y]
    for rows, slot, shown in sequences:
        expected, after[slot] = reference.causal_conv(
            op, before[slot], inputs[rows].narrow(1, op.first_column, channels) * shown
        )
        assert_close(actual[rows], expected)
    assert torch.equal(state.inputs, after)


def delta_rule(machine, counts, shape, recorded=0, masked=False, by_row=False, lowest=None):
    heads = ops.DeltaHeads(*shape)
    decays = heads.values * (heads.key_dim if by_row else 1)
    x, g, y = (
        Buffer("x", heads.qkv_width),
        Buffer("g", heads.values + decays),
        Buffer("y", heads.value_width),
    )
    # From heads that forget nothing to ones that forget all.
    a_log = torch.linspace(-6, 3, heads.values)
    op = ops.DeltaRule(x, g, y, heads, a_log, torch.randn(decays).bfloat16(), 0, 1 + masked, lowest)
    before = torch.randn(4, *shape[1:])
    qkv, gates = torch.randn(sum(counts), x.width) + 0.5, 2 * torch.randn(sum(counts), g.width)
    qkv[0, : 2 * heads.keys * heads.key_dim] *= sum(counts) == 1 or not masked
    gates[-1, -1] = 100

    def expected_of(state, rows, shown):
        return reference.delta_rule(op, state, qkv[rows], gates[rows] * shown)

    _check_recurrence(
        machine, op, before, {x: qkv, g: gates}, expected_of, counts, recorded, masked
    )


def selective_scan(machine, counts, shape, recorded=0, masked=False):
    heads = ops.ScanHeads(*shape)
    x, s, y = Buffer("x", heads.xbc_width), Buffer("s", heads.count + 5), Buffer("y", heads.width)
    vectors = torch.linspace(-6, 3, heads.count), *torch.randn(2, heads.count).bfloat16()
    op, before = ops.SelectiveScan(x, s, y, heads, *vectors, 0), torch.randn(4, *heads.state_shape)
    xbc, steps = torch.randn(sum(counts), x.width), 2 * torch.randn(sum(counts), s.width)
    steps[-1, -1] = 100

    def expected_of(state, rows, shown):
        return reference.selective_scan(op, state, xbc[rows] * shown, steps[rows, 5:] * shown)

    _check_recurrence(
        machine, op, before, {x: xbc, s: steps}, expected_of, counts, recorded, masked
    )


def _check_recurrence(machine, op, before, given, expected_of, counts, recorded, masked):
    history = torch.zeros(recorded, *before.shape) if recorded else None
    state, untouched = RecurrentState(torch.zeros(4, 1, 1), before.clone(), history), {0, 1, 2, 3}
    step, sequences = _recurrent_step(counts, state, given, masked)
    actual = machine.run(op, step)[op.output]
    for rows, slot, shown in sequences:
        expected, states = expected_of(before[slot], rows, shown)
        assert_close(actual[rows], expected)
        assert_close(state.matrices[slot].flatten(), states[-1].flatten())
        for age in range(1, min(recorded, len(expected)) + 1):
            assert_close(history[-age, slot].flatten(), states[-1 - age].flatten())
        untouched.remove(slot)
    assert all(torch.equal(state.matrices[slot], before[slot]) for slot in untouched)


_FILTERS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 1, 0), (1.5, 0, 0.8, 0), (1, 0, 1, 0.05)]
_FILTERS += [(0.8, 50, 0.9, 0.02), (1, 1, 1, 0), (1, 0, 0, 0), (2, 1500, 0.99, 0), (1, 10**6, 1, 1)]


def _sampled(machine, logits, settings, precision="float32", **optional):
    given = {
        "logits": logits,
        "settings": settings,
        "output": torch.zeros(len(logits), 1),
    } | optional
    buffers = {name: Buffer(name, values.shape[1]) for name, values in given.items()}
    step = rows_step(len(logits), {buffers[name]: values.clone() for name, values in given.items()})
    step.ids = torch.full((len(logits),), -7)
    after = machine.run(ops.Sample(**buffers, precision=precision), step)
    return {name: after[buffer] for name, buffer in buffers.items()} | {"ids": step.ids}


def sample(machine, width, precision, extras):
    rows = [[*each, 1.3, 0.2, 0.4, seed, 99, seed * 7] for seed, each in enumerate(_FILTERS * 3)]
    logits, settings = 3 * torch.randn(len(rows), width), torch.tensor(rows)
    scores, optional = logits.to(getattr(torch, precision)).float(), {}
    if extras:
        counts = torch.randint(6, logits.shape) / 2 * (torch.rand(logits.shape) < 0.5)
        mask = torch.zeros_like(logits).masked_fill(torch.rand(logits.shape) < 0.3, -torch.inf)
        mask[:, 0], optional = 0, {"counts": counts, "mask": mask}
        scores = torch.where(
            counts > 0, torch.where(scores < 0, scores * 1.3, scores / 1.3), scores
        )
        scores = scores + mask - (counts >= 1) * (counts.floor() * 0.2 + 0.4)
    after = _sampled(machine, logits, settings, precision, **optional)
    tokens = after["ids"]
    for row, own, token in zip(rows, scores, tokens, strict=True):
        if row[0] == 0:
            assert token == own.argmax()
        else:
            p = reference.chances(own, *row[:4])
            place = p[: token + 1].sum() - reference.uniform(*row[7:])
            assert p[token] > 0 and -1e-5 < place < p[token] + 1e-5
    assert torch.equal(after["output"][:, 0], tokens.float())
    assert torch.equal(after["settings"] - settings, torch.eye(10)[[9] * len(rows)])
    if extras:
        assert torch.equal(
            after["counts"] - counts, torch.nn.functional.one_hot(tokens, width).float()
        )


def sample_from_odd_scores(machine, temperature):
    logits = torch.randn(5, 3000)
    logits[0, 1234], logits[1], logits[2, [2500, 7]] = torch.nan, -torch.inf, torch.inf
    logits[3:], logits[3, 2999], logits[4, 2048] = -torch.inf, -3e38, 3e38
    settings = torch.tensor([[temperature, 5, 0.9, 0.1, 1, 0, 0, 1, 2, 3]] * 5)
    after = _sampled(machine, logits, settings)
    assert after["output"][:, 0].tolist() == [ops.NOT_A_NUMBER, ops.NOTHING_ALLOWED, 7, 2999, 2048]
    assert after["ids"].tolist() == [0, 0, 7, 2999, 2048]


def _recurrent_table():
    for run in (1, 20, 600):
        yield from (partial(gather, run=run, combine=each) for each in ("store", "add", "multiply"))
        yield partial(gather, run=run, combine="multiply", broadcasts=True)
    for width, count in ((7, 0), (1100, 1), (1100, 1100), (1100, 55), (1100, 2)):
        yield partial(scale, width=width, count=count)
    yield partial(rotate, dim=512, skipped=0, rotary=512, norm="rms")
    yield partial(rotate, dim=21, skipped=2, rotary=0, norm="layer")
    for interleaved, separates in ((False, False), (True, False), (True, True)):
        yield partial(
            rotate, dim=70, skipped=13, rotary=38, interleaved=interleaved, separates=separates
        )
    yield from (partial(shared_norm, width=width) for width in (7, 128))
    yield from (partial(multimodal_rope, axes=axes) for axes in (False, True))
    for counts in ([1, 1], [14, 14], [2, 9, 1]):
        case = partial(causal_conv, counts=counts)
        for precision in (torch.float32, torch.float16, torch.bfloat16):
            yield partial(case, channels=300, taps=4, held=4, precision=precision)
        for taps, held in ((4, 9), (2, 1), (3, 4), (8, 8), (1, 1)):
            yield partial(case, channels=37, taps=taps, held=held, masked=True)
        case = partial(delta_rule, counts=counts)
        yield partial(case, shape=(1, 2, 128, 128))
        yield partial(case, shape=(2, 6, 20, 41), masked=True)
        yield partial(case, shape=(3, 3, 8, 160), recorded=3)
        yield partial(case, shape=(2, 2, 128, 32), by_row=True, recorded=2)
        yield partial(case, shape=(2, 4, 20, 41), by_row=True, masked=True, lowest=-5.0)
        case = partial(selective_scan, counts=counts)
        yield partial(case, shape=(2, 1, 64, 128))
        yield partial(case, shape=(6, 2, 7, 21), masked=True)
        yield partial(case, shape=(3, 3, 20, 256), recorded=3)
    yield partial(selective_scan, counts=[150], shape=(4, 2, 16, 32))
    yield partial(delta_rule, counts=[150], shape=(2, 4, 32, 16))


def _sampling_table():
    for width in (1, 50, 5000):
        for precision, extras in (("float32", True), ("bfloat16", False), ("float16", False)):
            yield partial(sample, width=width, precision=precision, extras=extras)
    yield from (partial(sample_from_odd_scores, temperature=each) for each in (0.0, 1.0))


def name_of(case):
    values = (f"{key}={value}" for key, value in case.keywords.items())
    return "-".join([case.func.__name__, *values]).replace("torch.", "").replace(" ", "")


_TABLES = _table, _mlp_table, _attention_variants, _latent_table, _recurrent_table, _sampling_table
CASES = {name_of(case): case for table in _TABLES for case in table()}
