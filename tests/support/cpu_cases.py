"""Op cases for what only the CPU kernels promise."""

from dataclasses import replace
from functools import partial

import torch

from support import reference
from support.op_cases import assert_close, rows_step, segment_of
from xpu_llm.backends import ops
from xpu_llm.backends.ops import Buffer
from xpu_llm.quant.formats import FORMATS

HAVE_BF16 = "avx512_bf16", "amx"
_FLOATS = "bf16", "fp16", "fp8_e4m3", "fp8_e5m2"


def _product(segment, x, is_rounded):
    sizes = segment.rows, segment.columns
    weights = reference.stored_values(segment.data, segment.format.name, *sizes)
    x, weights = (each.float().bfloat16() if is_rounded else each for each in (x, weights))
    return x.double() @ weights.double().T + (0 if segment.bias is None else segment.bias.double())


def in_a_bf16_model(machine, formats, rows, width, tokens, is_rounded, dtype=torch.bfloat16):
    segments = tuple(segment_of(each, rows, width, torch.float32) for each in formats)
    x, y, inputs = Buffer("x", width), Buffer("y", rows * len(formats)), torch.randn(tokens, width)
    actual = machine.run(ops.Linear(segments, x, y), rows_step(tokens, {x: inputs}, dtype=dtype))[y]
    expected = [_product(each, inputs, is_rounded and each.format.bits < 32) for each in segments]
    assert_close(actual, torch.cat(expected, 1))


def experts_in_a_bf16_model(machine, format, is_rounded):
    experts = [segment_of(format, 72, 96) for _ in range(3)]
    x, y, inputs = Buffer("x", 3 * 96), Buffer("y", 3 * 72), torch.randn(19, 3 * 96)
    stack = replace(experts[0], data=torch.stack([each.data for each in experts]))
    step = rows_step(19, {x: inputs}, dtype=torch.bfloat16)
    actual = machine.run(ops.ExpertLinear(stack, x, None, y), step)[y]
    parts = zip(experts, inputs.chunk(3, 1), strict=True)
    assert_close(actual, torch.cat([_product(*each, is_rounded) for each in parts], 1))


def alone_as_in_a_batch(machine, format):
    """To the last bit, since the next linear's int8 rounding can make a token of any difference."""
    x, y, inputs = Buffer("x", 608), Buffer("y", 40), torch.randn(37, 608)
    inputs[::2, 300] = 3000
    op = ops.Linear((segment_of(format, 40, 608, scaled=True),), x, y)
    batch = machine.run(op, rows_step(37, {x: inputs}))[y]
    for tokens in (1, 3, 8, 16):
        some = machine.run(op, rows_step(tokens, {x: inputs[:tokens].clone()}))[y]
        assert torch.equal(some, batch[:tokens]), tokens


def for_isa(isa):
    rounds, linear = isa in HAVE_BF16, in_a_bf16_model
    cases = {
        "mixed": partial(linear, formats=("bf16", "fp32", "fp16"), rows=40, width=70, tokens=16),
        **{
            f"{format}-{width}-{tokens}": partial(
                linear, formats=(format, format), rows=rows, width=width, tokens=tokens
            )
            for format in _FLOATS
            for rows, width, tokens in ((64, 512, 32), (45, 301, 57), (20, 24, 133))
        },
        **{f"experts-{each}": partial(experts_in_a_bf16_model, format=each) for each in _FLOATS},
    }
    cases = {f"bf16_model-{name}": partial(case, is_rounded=rounds) for name, case in cases.items()}
    exact = partial(linear, formats=("bf16", "bf16"), rows=48, width=64, is_rounded=False)
    cases |= {
        "bf16_model-drafts": partial(exact, tokens=15),
        "bf16_model-router": partial(exact, formats=("bf16",), tokens=40),
        "float32_model": partial(exact, tokens=40, dtype=torch.float32),
    }
    integers = filter(reference.has_integer_levels, FORMATS)
    return cases | {f"alone-{each}": partial(alone_as_in_a_batch, format=each) for each in integers}
