"""Packed bytes in a state dict are never read as another format or layout."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from support import DATA, error, ids_of, same_tensors, tiny
from xpu_llm import AutoModelForCausalLM, optimize_model
from xpu_llm.optimize import load_low_bit
from xpu_llm.quant import CHOICES

IDS = ids_of(2, 5)
# Each pair stores a weight in the same number of bytes.
LOOKALIKES = [("nf4", "sym_int4"), ("fp4", "iq4_nl"), ("fp8_e4m3", "fp8_e5m2")]


def linear(low_bit="sym_int4", inputs=70, outputs=20):
    return optimize_model(nn.Linear(inputs, outputs, bias=False), low_bit)


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


ROUTES = {
    "as it is": lambda state: state,
    "rebuilt": lambda state: {name: each.clone() for name, each in state.items()},
    "torch.save": through_torch,
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
}


def unlabelled(state):
    return {name: each for name, each in state.items() if not name.endswith(".format")}


@pytest.mark.parametrize("options", [{}, {"assign": True}, {"strict": False}], ids=str)
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize(("given", "held"), LOOKALIKES)
def test_another_format_is_refused_and_the_same_one_loads(given, held, route, options):
    source, target = linear(given), linear(held)
    state, before = route(source.state_dict()), target.weight.dequantize()
    with pytest.raises(RuntimeError, match=f"weight is {given}.* {held}"):
        target.load_state_dict(state, **options)
    assert torch.equal(target.weight.dequantize(), before)
    target = linear(given)
    assert target.load_state_dict(state, **options) == ([], [])
    assert torch.equal(target.weight.dequantize(), source.weight.dequantize())


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_refusal_leaves_the_whole_model_as_it_was(family):
    source = tiny(family)
    for parameter in source.parameters():
        parameter.mul_(1.5)
    state, model = (
        optimize_model(source, "nf4").state_dict(),
        optimize_model(tiny(family), "rot_int4"),
    )
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"is nf4.* rot_int4"):
        model.load_state_dict(state)
    assert same_tensors(model.state_dict(), before)
    model = optimize_model(tiny(family), "nf4")
    model.load_state_dict(state)
    assert torch.equal(model(IDS).logits, source(IDS).logits)


@pytest.mark.parametrize("pattern", ["down_proj", "embed_tokens"])
def test_experts_and_embeddings_say_their_format(pattern):
    source, target = (optimize_model(tiny("mixtral"), {pattern: each}) for each in ("nf4", "fp4"))
    with pytest.raises(RuntimeError, match=f"{pattern}.* is nf4"):
        target.load_state_dict(source.state_dict())


def test_another_size_in_the_same_tiles_is_refused():
    with pytest.raises(RuntimeError, match=r"\[17, 70\].*\[20, 70\]"):
        linear().load_state_dict(linear(outputs=17).state_dict())


def test_bytes_that_do_not_say_their_format():
    """A checkpoint's files hold such tensors, and so do the state dicts of earlier releases."""
    source, target = linear(), linear()
    state = unlabelled(source.state_dict())
    with pytest.raises(RuntimeError, match=r"does not say.*sym_int4.*nf4"):
        target.load_state_dict(state)
    # The remedy that the message gives.
    target.load_state_dict(target.state_dict() | state)
    assert torch.equal(target.weight.packed, source.weight.packed)
    assert target.load_state_dict(state) == ([], [])

    source, target = linear("sym_int8"), linear("sym_int8")
    target.load_state_dict(unlabelled(source.state_dict()))
    assert torch.equal(target.weight.packed, source.weight.packed)


def test_a_damaged_entry_is_refused():
    module = linear()
    state = module.state_dict() | {"weight.format": torch.ones(3)}
    with pytest.raises(RuntimeError, match=r"weight\.format is damaged"):
        module.load_state_dict(state)


@pytest.mark.parametrize("low_bit", CHOICES)
def test_floats_are_quantized(low_bit):
    floats, module = nn.Linear(70, 20, bias=False), linear(low_bit)
    expected = optimize_model(copy.deepcopy(floats), low_bit).weight.dequantize()
    # The second time, they differ from the weight by less than its rounding.
    for state in (module.state_dict() | floats.state_dict(), floats.state_dict()):
        module.load_state_dict(state)
        assert error(module.weight.dequantize(), expected) < 1e-6


def test_a_16_bit_state_dict_is_an_ordinary_one():
    source, floats, other = linear("fp16"), nn.Linear(70, 20, bias=False), linear("bf16")
    for target in (floats, other):
        target.load_state_dict(source.state_dict())
        assert error(target.weight + 0, source.weight + 0) < 0.005


def test_square_floats_are_not_taken_for_transposed_16_bit_data():
    stock = Conv1D(32, 32).half()
    ours, twin = (optimize_model(Conv1D(32, 32).half(), "fp16") for _ in range(2))
    with pytest.raises(RuntimeError, match="does not say"):
        ours.load_state_dict(stock.state_dict())
    ours.load_state_dict(copy.deepcopy(stock).float().state_dict())
    twin.load_state_dict(ours.state_dict())
    assert torch.equal(twin.weight.dequantize(), stock.weight)


def test_pytorchs_distributed_checkpoints_keep_the_formats():
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    with pytest.raises(RuntimeError, match="is nf4"):
        linear().load_state_dict(get_model_state_dict(linear("nf4")))


def test_a_checkpoint_fills_a_model_that_is_already_packed(tmp_path):
    optimize_model(tiny()).save_low_bit(tmp_path)
    for folder in (tmp_path, DATA / "ipex_llm_checkpoints" / "llama"):
        expected = AutoModelForCausalLM.from_pretrained(folder)
        model = load_low_bit(copy.deepcopy(expected), folder)
        assert same_tensors(model.state_dict(), expected.state_dict())


def test_a_checkpoint_holds_only_the_weights(tmp_path):
    model = optimize_model(tiny())
    for options in ({}, {"state_dict": model.state_dict()}):
        model.save_pretrained(tmp_path, **options)
        stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
        assert stored.keys() == tiny().state_dict().keys()
    with pytest.raises(RuntimeError, match="is nf4"):
        model.save_pretrained(tmp_path, state_dict=optimize_model(tiny(), "nf4").state_dict())
    assert torch.equal(AutoModelForCausalLM.load_low_bit(tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.grad
@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning", "ignore:.*pin_memory")
def test_trainer_resumes_only_in_the_format_that_it_saved(tmp_path):
    from transformers import Trainer, TrainingArguments

    def train(low_bit, **options):
        model = optimize_model(tiny(), low_bit)
        arguments = TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.1, use_cpu=True, disable_tqdm=True
        )
        rows = [{"input_ids": row, "labels": row} for row in IDS]
        Trainer(model, arguments, train_dataset=rows).train(**options)
        return model.model.norm.weight

    whole, first = train("nf4"), str(tmp_path / "checkpoint-1")
    assert error(train("nf4", resume_from_checkpoint=first), whole) < 1e-4
    with pytest.raises(RuntimeError, match="does not say"):
        train("sym_int4", resume_from_checkpoint=first)
