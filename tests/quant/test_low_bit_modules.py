"""Linears and embeddings that hold packed weights."""

import copy
import pickle

import pytest
import torch
from torch import nn

from support import error
from xpu_llm import optimize_model
from xpu_llm.mixins import original_class
from xpu_llm.quant import CHOICES, LowBitLinear, PackedWeight


def linear(inputs=70, outputs=20, low_bit="sym_int4", dtype=None, **options):
    return optimize_model(nn.Linear(inputs, outputs, dtype=dtype), low_bit, **options)


def through_floats(module, x):
    return nn.functional.linear(
        x.double(), module.weight.dequantize().double(), module.bias.double()
    )


@pytest.mark.parametrize("inputs", [1, 63, 65, 100])
@pytest.mark.parametrize("outputs", [1, 17])
def test_odd_sizes(inputs, outputs, backend, runs):
    module, x = linear(inputs, outputs, backend=backend), torch.randn(3, 5, inputs)
    assert original_class(module) is LowBitLinear and module.weight.shape == (outputs, inputs)
    assert error(module(x), through_floats(module, x)) < 0.01
    assert runs.backends == {backend}


def test_strided_weights_and_inputs(backend):
    strided, plain = nn.Linear(40, 24), nn.Linear(40, 24)
    strided.weight.data = torch.randn(80, 24).T[:, ::2]
    plain.load_state_dict(strided.state_dict())
    x = torch.randn(80, 6).T[::2, ::2]
    strided, plain = (optimize_model(each, backend=backend) for each in (strided, plain))
    assert torch.equal(strided(x), plain(x.contiguous()))
    assert strided(torch.empty(2, 0, 40)).shape == (2, 0, 24)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 100])
def test_activations_beyond_float16(dtype, rows, backend):
    module, x = linear(dtype=dtype, backend=backend), (torch.randn(rows, 70) * 1e7).to(dtype)
    assert module(x).dtype == dtype and error(module(x), through_floats(module, x)) < 0.02


def test_column_scales_do_not_overflow_float16(backend):
    module, x = nn.Linear(70, 20, dtype=torch.float16), torch.randn(100, 70).half()
    module.weight[:, 0] *= 4
    x[:, 0] = 6e4
    module = optimize_model(module, backend=backend)
    assert error(module(x), through_floats(module, x)) < 0.02


def test_an_input_of_the_wrong_width():
    with pytest.raises(RuntimeError, match=r"\[2, 35\].*20x70"):
        linear()(torch.randn(2, 35))


@pytest.mark.parametrize("low_bit", CHOICES)
def test_casts_never_touch_packed_data(low_bit):
    module = linear(low_bit=low_bit)
    before = module.state_dict()["weight"].clone()
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.float32):
        assert module.to(dtype).to("cpu").weight.dtype == module.bias.dtype == dtype
        assert module(torch.ones(70, dtype=dtype)).dtype == dtype
        assert torch.equal(module.state_dict()["weight"], before)


def test_weight_reads_as_floats():
    module = linear()
    weight, values = module.weight, module.weight.dequantize()
    assert isinstance(weight, PackedWeight) and isinstance(weight, nn.Parameter)
    for read in (lambda w: w + 1, lambda w: w[3:5].clone(), lambda w: w.T.double(), torch.norm):
        assert torch.equal(read(weight), read(values))
    assert weight.tolist() == values.tolist()


WRITES = {
    "add": lambda w: w.add_(torch.ones(20, 70)),
    "data_add": lambda w: w.data.add_(1),
    "row": lambda w: w.__setitem__(3, torch.ones(70)),
    "column": lambda w: w.T[5].fill_(1),
    "copy": lambda w: w.copy_(torch.ones(70)),
    "data": lambda w: setattr(w, "data", torch.ones(20, 70)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_to_weight_reach_the_kernels(write):
    module, x = linear(low_bit="sym_int8"), torch.randn(4, 70)
    module(x)
    expected = module.weight.dequantize()
    write(module.weight), write(expected)
    assert isinstance(module.weight, PackedWeight)
    assert error(module(x), x @ expected.T + module.bias) < 0.02


@pytest.mark.parametrize("low_bit", ["sym_int4", "q4_k", "nf4"])
def test_a_write_to_one_row_leaves_the_others_as_they_were(low_bit):
    module = linear(low_bit=low_bit)
    before = module.weight.dequantize()
    module.weight[3] = before[7]
    after, others = module.weight.dequantize(), torch.arange(20) != 3
    assert torch.equal(after[others], before[others]) and error(after[3], before[7]) < 0.1


def test_a_state_dict_with_other_extras_loads_exactly(backend):
    """Format version 1 has no column scales, and an imported weight may have a permutation."""
    module, x = linear(backend=backend), torch.randn(2, 70)
    format, scaled = CHOICES["sym_int4"], module.state_dict()["weight"].clone()
    permuted = torch.cat([scaled, torch.randperm(70).int().view(torch.uint8)])
    for data in (format.encode(torch.randn(20, 70)), permuted, scaled):
        module(x)
        module.load_state_dict(module.state_dict() | {"weight": data})
        assert torch.equal(module.state_dict()["weight"], data)
        assert error(module(x), through_floats(module, x)) < 0.01


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("low_bit", ["sym_int4", "fp16"])
def test_a_state_dict_moves_weights_exactly(low_bit, assign):
    source, target, x = linear(low_bit=low_bit), linear(low_bit=low_bit), torch.randn(70)
    target(x)
    state = source.state_dict()
    assert all(type(tensor) is torch.Tensor for tensor in state.values())
    target.load_state_dict(state, assign=assign)
    assert torch.equal(target(x), source(x))
    assert all(type(tensor) is torch.Tensor for tensor in state.values())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights(duplicate):
    module, x = linear(), torch.randn(70)
    expected = module(x)
    twin = duplicate(module)
    module.weight.zero_()
    assert torch.equal(twin(x), expected)


@pytest.mark.grad
def test_gradients_reach_the_input_and_the_bias(runs):
    module, x = linear(), torch.randn(3, 70, requires_grad=True)
    module(x).sum().backward()
    assert runs.backends == {"cpu"}
    assert error(x.grad, module.weight.dequantize().sum(0).expand(3, -1)) < 1e-5
    assert torch.equal(module.bias.grad, torch.full((20,), 3.0))
