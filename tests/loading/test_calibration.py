import weakref

import pytest
import torch
import transformers
from torch import nn

from support import VOCABULARY, dequantized, ids_of, left_padded, same_tensors, tiny
from xpu_llm import AutoModelForCausalLM, explain, optimize_model
from xpu_llm.loading import auto, quantizer

IDS = ids_of(4, 24)


def uneven(family="llama"):
    """Its linears have a few huge inputs, which nothing in their own weights gives away."""
    model = tiny(family)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):
            parameter.mul_(0.25)[::16] *= 16
    return model


def weights_with(calibration):
    return optimize_model(uneven(), calibration=calibration).state_dict()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("calibration", ["self", IDS], ids=["self", "ids"])
def test_calibration_lowers_the_error_on_other_text(family, calibration):
    other = ids_of(4, 24, seed=1)
    exact = uneven(family)(other).logits
    plain, calibrated = (optimize_model(uneven(family), calibration=c) for c in (None, calibration))
    errors = [(model(other).logits - exact).norm() for model in (plain, calibrated)]
    assert errors[1] < 0.8 * errors[0]
    assert explain(calibrated) == explain(plain)


def test_self_calibration_repeats_and_leaves_the_random_state_alone():
    model = uneven().train()
    state = torch.get_rng_state()
    optimize_model(model, calibration="self")
    assert torch.equal(torch.get_rng_state(), state) and model.training
    assert same_tensors(model.state_dict(), weights_with("SELF"))


def test_ids_come_in_any_of_the_usual_forms():
    for same in (IDS.tolist(), list(IDS), IDS.numpy(), {"input_ids": IDS}, iter(IDS.int())):
        assert same_tensors(weights_with(same), weights_with(IDS))
    assert same_tensors(weights_with(IDS[0].tolist()), weights_with(IDS[:1]))
    ids, mask = left_padded([9, 4])
    encoded = transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})
    assert same_tensors(weights_with(encoded), weights_with([ids[0], ids[1, -4:]]))


def test_a_text_longer_than_the_model_takes():
    model = optimize_model(tiny("gpt2", max_position_embeddings=16), calibration=ids_of(50))
    assert explain(model).low_bit == "sym_int4"


@pytest.mark.parametrize("calibration", ["self", IDS], ids=["self", "ids"])
def test_loading_calibrates_on_a_low_bit_model_that_it_then_frees(
    calibration, tmp_path, monkeypatch
):
    uneven().save_pretrained(tmp_path)
    gather, pack, first = auto.gather, quantizer.pack, []

    def spy_on_gather(model, given):
        assert explain(model).low_bit == "sym_int4"
        first.append(weakref.ref(model.lm_head.weight.matrix))
        return gather(model, given)

    def spy_on_pack(*args):
        assert not any(each() for each in first)
        return pack(*args)

    monkeypatch.setattr(auto, "gather", spy_on_gather)
    monkeypatch.setattr(quantizer, "pack", spy_on_pack)
    load = AutoModelForCausalLM.from_pretrained
    calibrated = load(tmp_path, load_in_4bit=True, calibration=calibration)
    plain, exact = load(tmp_path, load_in_4bit=True), uneven()(IDS).logits
    assert len(first) == 1 and explain(calibrated) == explain(plain)
    assert (calibrated(IDS).logits - exact).norm() < 0.7 * (plain(IDS).logits - exact).norm()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": "Some text."}, ValueError, "token ids.*not the text"),
        ({"calibration": ["Some text."]}, TypeError, "token ids"),
        ({"calibration": torch.rand(2, 5)}, TypeError, "token ids"),
        ({"calibration": True}, TypeError, "token ids"),
        ({"calibration": [[]]}, ValueError, "empty"),
        ({"calibration": [1, VOCABULARY]}, ValueError, "vocabulary of 203"),
        ({"calibration": "self", "low_bit": None}, ValueError, "low-bit format"),
    ],
)
def test_bad_calibration_changes_nothing(options, kind, message):
    model = tiny()
    before = dequantized(model)
    with pytest.raises(kind, match=message):
        optimize_model(model, **options)
    assert same_tensors(dequantized(model), before) and explain(model).backend is None


def test_weights_that_are_low_bit_already_cannot_be_calibrated(tmp_path):
    model = optimize_model(tiny())
    model.save_low_bit(tmp_path)
    with pytest.raises(ValueError, match="needs a float model"):
        optimize_model(model, calibration="self")
    with pytest.raises(ValueError, match="needs a float model"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, calibration="self")


def test_other_modules_take_ids_but_cannot_sample():
    def module():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.Linear(64, 16))

    with pytest.raises(ValueError, match="causal language model"):
        optimize_model(module(), calibration="self")
    plain, calibrated = (optimize_model(module(), calibration=c).state_dict() for c in (None, IDS))
    assert not same_tensors(plain, calibrated)
