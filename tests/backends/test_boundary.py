"""No address reaches native code before its tensor has been checked."""

from dataclasses import replace

import pytest
import torch

import write_op_structs
from support import needs_sycl
from support.op_cases import CPU, segment_of
from xpu_llm.backends import get_backend, ops
from xpu_llm.backends.ops import Buffer, Heads
from xpu_llm.backends.step import Batch, KvPages, KvTable, RecurrentState, Step

native = pytest.mark.parametrize("name", ["cpu", pytest.param("sycl", marks=needs_sycl)])
X, Y, HEADS = Buffer("x", 64), Buffer("y", 32), Heads(2, 1, 16)


def _linear(**changes):
    return ops.Linear((replace(segment_of("sym_int4", 32, 64), **changes),), X, Y)


def _experts(**changes):
    one = segment_of("sym_int4", 32, 64)
    stack = replace(one, data=torch.stack([one.data] * 3), **changes)
    return ops.ExpertLinear(stack, X, Buffer("routes", 2), Y)


BAD_OPS = {
    "short_weight": lambda: _linear(data=torch.zeros(1, 2, 288, dtype=torch.uint8)),
    "weight_dtype": lambda: _linear(data=torch.zeros(2, 2, 288)),
    "weight_device": lambda: _linear(data=torch.zeros(2, 2, 288, dtype=torch.uint8, device="meta")),
    "misaligned": lambda: _linear(data=torch.zeros(1153, dtype=torch.uint8)[1:].view(2, 2, 288)),
    "short_bias": lambda: _linear(bias=torch.zeros(31)),
    "strided_bias": lambda: _linear(bias=torch.zeros(64)[::2]),
    "permutation": lambda: _linear(permutation=torch.arange(1, 65).int()),
    "narrow_output": lambda: replace(_linear(), output=Buffer("y", 16)),
    "linear_in_place": lambda: ops.Linear((segment_of("sym_int4", 64, 64),), X, X),
    "mix_over_its_weights": lambda: ops.Mix(X, Y, Y),
    "lone_gate": lambda: replace(_linear(), gated=True),
    "short_norm": lambda: ops.Normalize(ops.Norm("rms", 1e-5, torch.ones(3)), X, X),
    "unequal_groups": lambda: ops.Attention(X, Y, Heads(4, 3, 8), 0, 1.0),
    "wide_rotation": lambda: ops.RopeAppend(X, Buffer("angles", 18), HEADS, 0),
    "norm_past_the_row": lambda: ops.Normalize(ops.Norm("rms", 1e-5), X, X, columns=range(9, 65)),
    "narrow_gate": lambda: ops.Gate(Buffer("x", 48), Y, "silu"),
    "result_past_the_output": lambda: replace(_linear(), first_column=1),
    "result_before_the_output": lambda: replace(_linear(), first_column=-1),
    "too_many_chosen": lambda: ops.Route(Y, Buffer("routes", 66), ops.Routing(33)),
    "unequal_expert_groups": lambda: ops.Route(
        Y, Buffer("routes", 4), ops.Routing(2, groups=5, open_groups=5)
    ),
    "short_expert_biases": lambda: _experts(bias=torch.zeros(2, 32)),
    "few_expert_scales": lambda: _experts(column_scale=torch.ones(2, 64)),
    "unweighted_part": lambda: ops.Mix(X, Buffer("weights", 1), Y),
    "short_sinks": lambda: ops.Attention(X, Y, HEADS, 0, 1.0, sinks=torch.zeros(1)),
    "gather_past_the_row": lambda: ops.Gather(X, Y, torch.tensor([0, 49]).int()),
    "long_convolution": lambda: ops.CausalConv(X, Y, torch.zeros(32, 9), 0),
    "short_rates": lambda: ops.DeltaRule(
        X, Buffer("gates", 4), Y, ops.DeltaHeads(1, 2, 16, 16), torch.zeros(1), torch.zeros(2), 0
    ),
    "short_counts": lambda: ops.Sample(X, Buffer("settings", 10), Buffer("token", 1), Y),
    "zero_stride": lambda: ops.Attention(X, Y, HEADS, 0, 1.0, blocks=ops.BlockPattern(4, 1, 0, 1)),
}


@native
@pytest.mark.parametrize("make", BAD_OPS.values(), ids=BAD_OPS)
def test_bad_ops(name, make):
    with pytest.raises(ValueError, match="The kernels cannot run this"):
        get_backend(name, CPU).plan([make()])


def _pages(shape=(2, 1, 8, 16), dtype=torch.float32, **fields):
    return KvTable([KvPages(*(torch.zeros(shape, dtype=dtype) for _ in range(2)), **fields)])


BAD_STEPS = {
    "few_rows": {"buffers": {X: torch.zeros(3, 64), Y: torch.zeros(4, 32)}},
    "buffer_dtype": {"buffers": {X: torch.zeros(4, 64).half(), Y: torch.zeros(4, 32)}},
    "past_the_cache": {"batch": Batch.dense(2, 2, 9)},
    "before_the_cache": {"kv": _pages(first=4)},
    "more_queries_than_keys": {"batch": Batch.dense(2, 2, 1)},
    "few_pages": {"kv": _pages((1, 1, 8, 16))},
    "page_out_of_range": {"batch": Batch.packed([2, 2], [5, 5], [[0], [2]], CPU)},
    "head_size": {"kv": _pages((2, 1, 8, 8))},
    "no_layers": {"kv": KvTable()},
    "codes_without_scales": {"kv": _pages(dtype=torch.float8_e4m3fn)},
    "short_mask": {"mask": torch.ones(2, 1, 4, dtype=torch.bool)},
    "short_positions": {"positions": torch.zeros(3, dtype=torch.int64)},
}


@native
@pytest.mark.parametrize("changes", BAD_STEPS.values(), ids=BAD_STEPS)
def test_bad_steps(name, changes, runs):
    op_list = [ops.RopeAppend(X, None, HEADS, 0), ops.Attention(X, Y, HEADS, 0, 1.0)]
    plan = get_backend(name, CPU).plan(op_list)
    good = Step(Batch.dense(2, 2, 5), {X: torch.zeros(4, 64), Y: torch.zeros(4, 32)}, _pages())
    plan.run(good)
    with pytest.raises(ValueError, match="The kernels cannot run this"):
        plan.run(replace(good, **changes))
    assert len(runs) == 1


@native
@pytest.mark.parametrize(
    "state",
    [
        RecurrentState(torch.zeros(1, 32, 4), torch.zeros(1, 1)),
        RecurrentState(torch.zeros(2, 31, 4), torch.zeros(2, 1)),
        RecurrentState(torch.zeros(2, 32, 2), torch.zeros(2, 1)),
        KvPages(torch.zeros(2, 1, 8, 16), torch.zeros(2, 1, 8, 16)),
    ],
    ids=["few_slots", "few_channels", "few_inputs", "keys"],
)
def test_bad_recurrent_state(name, state):
    plan = get_backend(name, CPU).plan([ops.CausalConv(X, Y, torch.zeros(32, 4), 0)])
    with pytest.raises(ValueError, match="The kernels cannot run this"):
        plan.run(Step(Batch.dense(2, 2, 5), plan.allocate(4, {}), KvTable([state])))


def test_a_bound_step_cannot_outgrow_its_cache():
    plan = get_backend("cpu", CPU).plan([ops.RopeAppend(X, None, HEADS, 0)])
    step = Step(Batch.dense(2, 1, 5), {X: torch.zeros(2, 64)}, _pages())
    for call in (lambda: plan.bind(step, 9), lambda: plan.bind(step, 8)(9)):
        with pytest.raises(ValueError, match="longer than its cache"):
            call()


def test_the_header_follows_the_schemas():
    assert write_op_structs.HEADER.read_text(encoding="utf-8") == write_op_structs.TEXT
