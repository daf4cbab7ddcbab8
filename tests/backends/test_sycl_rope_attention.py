"""Split-K decode attention, which also does the work of the RopeAppend before it."""

import pytest
import torch

from support import error, needs_sycl
from xpu_llm.backends import get_backend, ops, pages
from xpu_llm.backends.step import Batch, KvPages, KvTable, Step
from xpu_llm.backends.sycl.kernels import KernelPlan
from xpu_llm.backends.torch_backend import TorchPlan

pytestmark = needs_sycl
CPU = torch.device("cpu")
PAGE, PAGES = 64, 8


def results(make_plan, heads, dtype, queries, lengths, **options):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    parts = []
    for _ in range(2):
        states = random(PAGES * len(lengths), heads.keys, PAGE, heads.dim)
        scales = torch.empty_like(states[..., 0]) if dtype in pages.LARGEST_CODE else None
        pages.write(data := torch.empty_like(states, dtype=dtype), scales, ..., states)
        parts += data, scales
    profile = None if scales is None else (random(2, heads.keys, heads.dim) / 4).exp()
    kv = KvPages(*parts[::2], *parts[1::2], key_profile=profile)
    table = torch.randperm(len(data), generator=generator).view(-1, PAGES).tolist()

    qkv, out = ops.Buffer("qkv", heads.qkv_width), ops.Buffer("out", heads.query_width)
    angles, gains = ops.Buffer("angles", heads.dim // 2), ops.Buffer("gains", 1)
    norm = ops.Norm("rms", 1e-5, 1 + random(heads.dim) / 4)
    plan = make_plan(
        [
            ops.RopeAppend(qkv, angles, heads, 0, False, norm, norm, gains),
            ops.Attention(qkv, out, heads, 0, heads.dim**-0.5, **options),
        ]
    )
    given = {each: random(sum(queries), each.width) for each in (qkv, angles, gains)}
    buffers = plan.allocate(sum(queries), given)
    plan.run(Step(Batch.packed(queries, lengths, table, CPU), buffers, KvTable([kv])))
    stored = (pages.read(*parts[at : at + 2], ..., torch.float32) for at in (0, 2))
    return buffers[out], *stored


@pytest.mark.parametrize(
    ("heads", "dtype", "queries", "options", "launches"),
    [
        (ops.Heads(6, 2, 32), torch.float32, [1, 1, 1], {}, 2),
        (ops.Heads(8, 2, 256, grouped=True), torch.float32, [1, 1, 1], {"window": 200}, 2),
        (ops.Heads(6, 2, 32), torch.float8_e4m3fn, [1, 1, 1], {"sinks": torch.ones(6)}, 2),
        # Another work-group would need the new key: a later token's, or that of further heads.
        (ops.Heads(6, 2, 32), torch.float32, [1, 2, 1], {}, 3),
        (ops.Heads(12, 2, 32), torch.float32, [1, 1, 1], {"softcap": 5.0}, 3),
    ],
)
def test_a_paged_batch_matches_torch(heads, dtype, queries, options, launches, monkeypatch):
    kernels = get_backend("sycl", CPU).kernels
    monkeypatch.setattr(kernels, "sub_groups", 4096)
    # The new key is the first of a span, the last of one, and alone.
    case, before = (heads, dtype, queries, [385, 512, 1]), kernels.launches
    actual = results(lambda op_list: KernelPlan(op_list, kernels), *case, **options)
    assert kernels.launches - before == launches
    expected = results(lambda op_list: TorchPlan(op_list, CPU), *case, **options)
    for ours, reference in zip(actual, expected, strict=True):
        assert error(ours, reference) < 1e-4
