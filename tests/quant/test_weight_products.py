"""A product with a packed weight runs on the kernels whatever its form, or warns."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import EXACT, ROUNDED, error
from xpu_llm import SlowPathWarning, optimize_model

modes = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
ON_THE_KERNELS = {
    "the last token": lambda weight, x: F.linear(x[:, -1:], weight),
    "a slice": lambda weight, x: F.linear(x[:, 1:4], weight),
    "a slice, with a bias": lambda weight, x: F.linear(x[:, 1:4], weight, x[0, 0, :32]),
    "swapped dimensions": lambda weight, x: F.linear(x.transpose(0, 1), weight),
    "four dimensions": lambda weight, x: F.linear(x.view(2, 2, 3, 64)[:, :, 1:], weight),
    "matmul": lambda weight, x: x[:, 1:4] @ weight.T,
    "on the left": lambda weight, x: weight @ x[0].T,
    "on the left of a batch": lambda weight, x: weight @ x.mT,
    "on the left of a contiguous batch": lambda weight, x: weight @ x.mT.contiguous(),
    "on the left of a batch of one": lambda weight, x: weight @ x[:1].mT,
}
DEQUANTIZED = {
    "untransposed": lambda weight, x: x[0, :, :32] @ weight,
    "untransposed, for a slice": lambda weight, x: x[:, 1:4, :32] @ weight,
    "by its own rows": lambda weight, x: F.linear(weight[:3], weight),
    "einsum": lambda weight, x: torch.einsum("goi,gbi->gbo", weight.view(2, 16, 64), x),
    "in groups": lambda weight, x: torch.bmm(x, weight.view(2, 16, 64).mT),
}


@pytest.fixture
def weight():
    return optimize_model(nn.Sequential(nn.Linear(64, 32)))[0].weight


@modes
@pytest.mark.parametrize("form", ON_THE_KERNELS)
def test_on_the_kernels(form, mode, weight, runs, monkeypatch):
    product, x = ON_THE_KERNELS[form], torch.randn(2, 6, 64)
    expected = product(weight.dequantize(), x)
    monkeypatch.setattr(type(weight), "dequantize", lambda self: pytest.fail("dequantized"))
    runs.clear()
    with mode():
        actual = product(weight, x)
    assert actual.shape == expected.shape and error(actual, expected) < ROUNDED
    assert runs.backends == {"cpu"}


@pytest.mark.grad
@pytest.mark.parametrize("form", ON_THE_KERNELS)
def test_gradients_are_those_of_the_dequantized_weight(form, weight):
    x = torch.randn(2, 6, 64, requires_grad=True)
    outputs = [ON_THE_KERNELS[form](each, x) for each in (weight, weight.dequantize())]
    direction = torch.randn_like(outputs[1])
    assert error(*(torch.autograd.grad(each, x, direction)[0] for each in outputs)) < EXACT


@modes
@pytest.mark.parametrize("form", DEQUANTIZED)
def test_any_other_warns(form, mode, weight):
    product, x = DEQUANTIZED[form], torch.randn(2, 6, 64)
    with mode(), pytest.warns(SlowPathWarning, match="dequantizes a weight of"):
        actual = product(weight, x)
    assert error(actual, product(weight.dequantize(), x)) < EXACT


def test_a_repeated_weight_reads_and_writes_as_a_view(weight):
    assert torch.equal(weight.expand(3, 32, 64)[2] + 0, weight.dequantize())
    weight.expand(1, 32, 64)[0, 5] = 0
    assert not weight.dequantize()[5].any() and weight.dequantize()[4].any()
    weight.expand(1, 32, 64).zero_()
    assert not weight.dequantize().any()
