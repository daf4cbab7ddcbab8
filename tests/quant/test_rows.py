"""Slices of a packed weight, and its backward pass, leave the other rows packed."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from support import EXACT, ROUNDED, error
from support.products import recording
from xpu_llm import optimize_model
from xpu_llm.quant import rows

FORMATS = ["sym_int4", "q4_k", "sym_int8", "fp8_e4m3", "bf16"]
SLICES = [slice(32, 64), slice(5, 6), slice(21, 50), slice(96, 999), slice(-3, None)]


def packed(low_bit="sym_int4", dtype=torch.float32):
    return optimize_model(nn.Sequential(nn.Linear(72, 100, dtype=dtype)), low_bit)[0].weight


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("low_bit", FORMATS)
def test_a_slice_reads_only_its_tiles(low_bit, mode, runs):
    weight, x = packed(low_bit), torch.randn(3, 72)
    whole = weight.dequantize()
    for some in SLICES:
        expected, out = x @ whole[some].T, torch.empty(3, 200)[:, : len(whole[some])]
        runs.clear()
        with mode(), recording() as work:
            assert torch.equal(weight[some].double(), whole[some].double())
            assert torch.equal(weight.T[:, some].double(), whole.T[:, some].double())
            assert torch.mm(x, weight[some].t(), out=out) is out
            products = [out, x @ weight[some].T, F.linear(x, weight[some])]
        assert all(error(each, expected) < ROUNDED for each in products)
        assert len(work.decoded) == 2 and work.decoded[0][0] < len(whole[some]) + 16
        assert len(runs) == 3 and runs.backends == {"cpu"}


def test_a_slice_multiplies_on_the_weights_backend(backend, runs):
    weight = optimize_model(nn.Sequential(nn.Linear(64, 64)), "sym_int4", backend=backend)[0].weight
    x = torch.randn(1, 64)
    assert error(F.linear(x, weight[21:50]), x @ weight.dequantize()[21:50].T) < ROUNDED
    assert runs.backends == {backend}


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
def test_a_slice_is_a_view(kind):
    weight = optimize_model(nn.Sequential(kind(64, 64)), "sym_int4")[0].weight
    stored = weight.T if kind is Conv1D else weight
    expected, early = stored.dequantize(), stored[16:40]
    stored[20:23] = 0
    stored[30:34][1].zero_()
    expected[[20, 21, 22, 31]] = 0
    assert torch.equal(stored.dequantize(), expected) and torch.equal(early + 0, expected[16:40])
    for index in (slice(0, 0), slice(1, 9, 2), (slice(None), slice(3, 9))):
        assert torch.equal(stored[index] + 0, expected[index])
    assert torch.equal(pickle.loads(pickle.dumps(early)), expected[16:40])


def test_a_cast_slice_is_a_copy_whose_products_are_fast():
    weight, x = packed(), torch.randn(3, 72, dtype=torch.bfloat16)
    before = weight.dequantize()
    with recording() as work, torch.autocast("cpu"):
        copy = weight[16:48].to(torch.bfloat16)
        product = torch.mm(x, copy.t(), out=x.new_empty(3, 32))
        copy += 1
    floats = before[16:48].bfloat16()
    assert work.decoded == [(32, 72)] and not work.slow
    assert torch.equal(product, (x.float() @ floats.float().T).bfloat16())
    assert torch.equal(copy.float(), (floats + 1).float())
    assert torch.equal(weight.dequantize(), before)
    assert type(weight[16:48].bfloat16()) is torch.Tensor


@pytest.mark.grad
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_backward_goes_through_runs_of_rows(dtype, monkeypatch):
    monkeypatch.setattr(rows, "_RUN_ELEMENTS", 72 * 40)
    weight, x = packed(dtype=dtype), torch.randn(2, 3, 72, dtype=dtype, requires_grad=True)
    direction = torch.randn(2, 3, 100, dtype=dtype)
    with recording() as work:
        (actual,) = torch.autograd.grad(F.linear(x, weight), x, direction)
    expected = direction.double() @ weight.matrix.decode(torch.float64)
    assert actual.dtype == dtype and error(actual, expected) < max(EXACT, torch.finfo(dtype).eps)
    assert [count for count, _ in work.decoded] == [40, 48, 20] and not work.slow


@pytest.mark.grad
def test_second_derivatives():
    weight, x = packed("bf16"), torch.randn(3, 72, requires_grad=True)

    def second(matrix):
        (first,) = torch.autograd.grad(F.linear(x, matrix).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    assert error(second(weight), second(weight.dequantize())) < EXACT
