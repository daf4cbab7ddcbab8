"""One table of cases for every op, which any backend must pass.

A case is called with a `Machine`, runs its op there, and compares with the float64 reference.
"""

import itertools
from dataclasses import dataclass
from functools import partial

import torch

import reference
from xpu_llm.backends import ops
from xpu_llm.backends.ops import Buffer, Heads
from xpu_llm.backends.step import Batch, KvPages, KvTable, Step
from xpu_llm.quant.formats import FORMATS, PLAIN_FORMATS

LARGEST_CODE = {torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344, torch.int8: 127}
ALL_FORMATS = FORMATS | {"fp32": PLAIN_FORMATS[torch.float32]}
MAIN_FORMATS = ("sym_int4", "sym_int8", "fp16", "bf16", "fp32")
CACHE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, *LARGEST_CODE)
CPU = torch.device("cpu")


@dataclass
class Machine:
    make_plan: object
    rounds_input: object
    """Given a number of tokens, whether a quantized linear rounds its input to int8."""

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
    return kind and ops.Norm(kind, 1e-5, weight, bias)


def _away_from_ties(op, x):
    """Nudge inputs that float32 might round to int8 the other way, so the tolerance stays tight."""
    for _ in range(100):
        near = torch.zeros_like(x, dtype=torch.bool)
        for segment in op.segments:
            columns = reference.columns_for(segment, reference.normalized(op.norm, x))
            close = ((columns / reference.int8_steps(columns)) % 1 - 0.5).abs() < 1e-4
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
    assert_close(*(each.T if y.width == 1 else each for each in (actual, expected)))


def extreme_codes(machine, format):
    """Every product at its largest, which is where 16-bit sums would overflow or saturate."""
    kind, x, y = ALL_FORMATS[format], Buffer("x", 64), Buffer("y", 16)
    weights = torch.ones(16, 64)
    weights[::2, 1:32], weights[::2, 33:] = -1, -1
    op = ops.Linear((ops.Segment(kind.encode(weights), kind, 16, 64),), x, y)
    inputs = torch.tensor([[1.0], [-1.0]]).repeat(1, 64)
    actual = machine.run(op, rows_step(2, {x: inputs}))[y]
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

        def poison(*dim):
            shape = (self.size, heads.keys) if transposed else (heads.keys, self.size)
            tensor = torch.full((pages, *shape, *dim), torch.nan).to(
                dtype if dim else torch.float32
            )
            return tensor.swapaxes(1, 2) if transposed else tensor

        scales = (poison(), poison()) if dtype in LARGEST_CODE else ()
        self.profile = torch.rand(2, heads.keys, heads.dim) + 0.5 if profiled else None
        self.pages = KvPages(
            poison(heads.dim), poison(heads.dim), *scales, first=first, key_profile=self.profile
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


def rope_append(machine, dtype, heads, rotary, counts, lengths, **layout):
    pool = Pool(dtype, heads, counts, lengths, **layout)
    qkv, angles = Buffer("qkv", heads.qkv_width), Buffer("angles", rotary)
    # Sizes from e^-9 up reach every format's subnormals.
    inputs = torch.randn(sum(counts), qkv.width) * (torch.rand(qkv.width) * 12 - 9).exp()
    turns = torch.randn(sum(counts), rotary)
    step = Step(pool.batch, {qkv: inputs.clone(), angles: turns}, KvTable([pool.pages]))
    actual = machine.run(ops.RopeAppend(qkv, angles if rotary else None, heads, 0), step)[qkv]

    q, k, v = inputs.unflatten(1, (-1, heads.dim)).split([heads.queries, heads.keys, heads.keys], 1)
    assert_close(actual[:, : heads.query_width], reference.rotated(q, turns).flatten(1))
    keys = reference.rotated(k, turns)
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
    machine, dtype, heads, counts, lengths, mask=None, window=None, causal=True, **layout
):
    pool = Pool(dtype, heads, counts, lengths, **layout)
    shown = torch.ones(len(counts), max(counts) if mask == "each" else 1, max(lengths), dtype=bool)
    if mask == "left":
        for s, length in enumerate(lengths):
            shown[s, :, : length - max(1, length // (2 * s + 1))] = False
    elif mask:
        shown = torch.rand(shown.shape) < 0.7
        shown[-1] &= mask != "blind"
    for s, length in enumerate(lengths):
        places = [i for i in range(pool.first, length) if mask == "each" or shown[s, 0, i]]
        for which in (0, 1):
            pool.put(which, s, places, torch.randn(len(places), heads.keys, heads.dim))

    q, out = Buffer("q", heads.qkv_width), Buffer("out", heads.query_width)
    op = ops.Attention(q, out, heads, 0, 3 * heads.dim**-0.5, window, causal)
    inputs = torch.randn(sum(counts), q.width)
    step = Step(pool.batch, {q: inputs}, KvTable([pool.pages]), mask=shown if mask else None)
    actual = machine.run(op, step)[out]
    queries = inputs[:, : heads.query_width].unflatten(1, (-1, heads.dim)).split(counts)
    expected = []
    for s, length in enumerate(lengths):
        keys, values = (pool.get(which, s, range(pool.first, length)) for which in (0, 1))
        keys = keys if pool.profile is None else keys * pool.profile[1] + pool.profile[0]
        expected.append(
            reference.attention(op, queries[s], keys, values, shown[s, :, pool.first : length])
        )
    assert_close(actual, torch.cat(expected))


def every_code(machine, format):
    """Random bytes, which reach codes and scales that the quantizer never writes."""
    kind, x, y = ALL_FORMATS[format], Buffer("x", 300), Buffer("y", 16)
    codes = torch.randint(2**kind.bits, (16, 300), dtype=torch.uint8)
    codes[~kind.levels.of(codes).isfinite()] = 0
    fields = {}
    for name, (dtype, group) in kind.scaling.fields.items():
        shape = 16, -(-300 // group)
        bounds = {"zero": (0, 16), "steps": (-128, 128) if dtype == torch.int8 else (0, 64)}
        whole = torch.randint(*bounds.get(name, (0, 64)), shape)
        fields[name] = (torch.randn(shape) if dtype.is_floating_point else whole).to(dtype)
    op = ops.Linear((ops.Segment(kind.pack(codes, fields), kind, 16, 300),), x, y)
    inputs = _away_from_ties(op, torch.randn(1, 300))
    actual = machine.run(op, rows_step(1, {x: inputs}))[y]
    assert_close(actual, reference.linear(op, inputs, 0, machine.rounds_input(1)))


def _table():
    for format in reference.LAYOUTS:
        yield partial(every_code, format=format)
        if reference.has_integer_levels(format):
            yield partial(extreme_codes, format=format)
    # These add a decoder to the kernels of the others, so fewer cases cover them.
    for format in [name for name in ALL_FORMATS if name not in MAIN_FORMATS]:
        for width, rows, tokens in [(1, 1, 3), (1100, 33, 1), (300, 50, 9), (600, 70, 70)]:
            yield partial(linear, formats=[format], rows=[rows], width=width, tokens=tokens)
        case = partial(linear, formats=[format], tokens=2)
        yield partial(case, rows=[37, 37], width=512, norm="rms", gated=True, spread=1)
        yield partial(embed, format=format, rows=37, width=333)
        yield partial(not_finite, format=format, value=torch.inf)
    yield partial(
        linear, formats=["q4_k", "fp8_e4m3", "q6_k"], rows=[33, 16, 5], width=88, tokens=1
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
            yield partial(case, rows=[45], combine=combine, dtype=torch.float32)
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


def _name(case):
    values = (f"{key}={value}" for key, value in case.keywords.items())
    return "-".join([case.func.__name__, *values]).replace("torch.", "").replace(" ", "")


CASES = {_name(case): case for case in _table()}
