"""An edit to a packed weight takes effect, or raises and leaves the weight as it was."""

import pytest
import torch
from torch import nn

from support import error, tiny
from xpu_llm import optimize_model
from xpu_llm.quant import CHOICES, PackedWeight

EDITS = {
    "add_": lambda w, change: w.add_(change),
    "data.add_": lambda w, change: w.data.add_(change),
    "copy_": lambda w, change: w.copy_(w + change),
    "data =": lambda w, change: setattr(w, "data", w.data + change),
    "out=": lambda w, change: torch.add(w, change, out=w),
    "setitem": lambda w, change: w.__setitem__(slice(None), w + change),
    "a row": lambda w, change: w[3].add_(change[3]),
    "indexed rows": lambda w, change: w.index_add_(0, torch.tensor([1, 2]), change[1:3]),
    "columns": lambda w, change: w[..., :40].add_(change[..., :40]),
    "transposed": lambda w, change: w.mT.add_(change.mT),
    "flattened": lambda w, change: w.view(-1).add_(change.flatten()),
    "foreach": lambda w, change: torch._foreach_add_([w], [change]),
}


def matrix(low_bit="sym_int4"):
    return optimize_model(nn.Linear(96, 40), low_bit).weight


def experts():
    return (
        optimize_model(tiny("mixtral", num_hidden_layers=1)).model.layers[0].mlp.experts.down_proj
    )


def noise_for(weight, share):
    return torch.randn(weight.shape) * weight.dequantize().std() * share


@pytest.mark.parametrize("make", [matrix, experts])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_small_edit_raises_and_a_large_one_is_kept(edit, make):
    weight = make()
    before = weight.dequantize()
    with pytest.raises(RuntimeError, match=r"_int\d would round this change away"):
        edit(weight, noise_for(weight, 0.01))
    assert torch.equal(weight.dequantize(), before)

    expected, change = before.clone(), noise_for(weight, 1)
    edit(weight, change), edit(expected, change)
    assert isinstance(weight, PackedWeight)
    assert (weight.dequantize() - expected).norm() < 0.2 * (expected - before).norm()


# At 2 bits, the best rounding shrinks all weights by a tenth.
@pytest.mark.parametrize("low_bit", [name for name in CHOICES if name != "rot_tcq2"])
@pytest.mark.parametrize("share", [0.001, 0.01, 0.1, 1])
def test_noise_of_any_size_in_any_format(low_bit, share):
    weight = matrix(low_bit)
    before, noise = weight.dequantize(), noise_for(weight, share)
    try:
        weight.data.add_(noise)
    except RuntimeError:
        assert share < 1 and torch.equal(weight.dequantize(), before)
    else:
        kept = ((weight.dequantize() - before) * noise).sum() / noise.square().sum()
        assert kept == pytest.approx(1, abs=0.1)


def test_one_expert_that_would_lose_its_edit_leaves_them_all():
    weight = experts()
    before, change = weight.dequantize(), noise_for(weight, 1)
    change[-1] /= 100
    with pytest.raises(RuntimeError, match="round this change away"):
        weight.add_(change)
    assert torch.equal(weight.dequantize(), before)


@pytest.mark.parametrize("low_bit", ["sym_int4", "nf4", "sym_int8"])
def test_ablating_columns_leaves_the_other_blocks(low_bit):
    weight = matrix(low_bit)
    before = weight.dequantize()
    weight[:, :32] = 0
    after = weight.dequantize()
    assert error(after[:, 32:], before[:, 32:]) < 0.03 and after[:, :32].abs().max() < 1e-3


@pytest.mark.parametrize("initialize", [nn.init.normal_, nn.init.orthogonal_, nn.init.zeros_])
def test_initializers(initialize):
    weight, expected = matrix(), torch.empty(40, 96)
    for each in (weight, expected):
        torch.manual_seed(1)
        initialize(each)
    assert (weight.dequantize() - expected).norm() <= 0.1 * expected.norm()


def test_a_view_follows_its_weight():
    weight = matrix()
    row = weight[3]
    with pytest.raises(RuntimeError):
        row.add_(noise_for(row, 0.01))
    assert torch.equal(row + 0, weight.dequantize()[3])
    weight.zero_()
    row.mul_(2)
    assert not row.any() and not weight.any()


@pytest.mark.parametrize(
    "use", [lambda w: w.apply_(abs), lambda w: w.map_(w, max), torch.from_dlpack]
)
def test_what_needs_the_floats_memory_raises(use):
    for tensor in (matrix().data, matrix()[:3]):
        with pytest.raises(RuntimeError, match="dequantize"):
            use(tensor)


def test_sharing_a_weights_memory():
    module, x = optimize_model(nn.Linear(96, 40)), torch.randn(96)
    before = module(x)
    assert module.weight.share_memory_().packed.is_shared() and torch.equal(module(x), before)


def test_an_array_of_the_values_cannot_be_written():
    with pytest.raises(ValueError, match="read-only"):
        matrix().detach().numpy()[0] = 1


@pytest.mark.parametrize("tokens", [150, 240])
@pytest.mark.parametrize("low_bit", ["sym_int8", "sym_int4", "fp16"])
def test_resizing_the_vocabulary_keeps_its_rows(low_bit, tokens):
    model = optimize_model(tiny(tie_word_embeddings=True), {"embed_tokens": low_bit})
    before = model.lm_head.weight.dequantize()[:tokens]
    model.resize_token_embeddings(tokens)
    after = model.lm_head.weight.dequantize()
    assert len(after) == tokens and torch.equal(after[: len(before)], before)
    assert torch.allclose(after[len(before) :], before.mean(0), atol=0.005)


def test_a_matrix_cannot_become_a_stack():
    weight = optimize_model(torch.nn.Linear(64, 32)).weight
    with pytest.raises(ValueError, match=r"\[32, 64\] cannot become \[2, 32, 64\]"):
        weight.data = torch.ones(2, 32, 64)
