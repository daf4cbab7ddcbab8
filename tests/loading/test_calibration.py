import weakref

import pytest
import torch
import transformers
from torch import nn

from census import tiny_model
from support import VOCABULARY, dequantized, ids_of, left_padded, same_tensors, tiny
from xpu_llm import AutoModelForCausalLM, LowBitConfig, explain, optimize_model
from xpu_llm.loading import calibrating, quantizer
from xpu_llm.quant.calibration import hessians, journal, text
from xpu_llm.quant.calibration.budget import RELATIVE_ERRORS, Budget
from xpu_llm.quant.convert import packed_weights

IDS = ids_of(4, 24)


@pytest.fixture(autouse=True)
def journals(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("journals")
    monkeypatch.setattr(journal, "cache_folder", lambda: folder)
    monkeypatch.setattr(text, "SAMPLE_LENGTH", 48)
    return lambda: [each for each in journal.journals_folder().iterdir() if each.is_dir()]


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
    assert explain(model).low_bit == "auto"


@pytest.mark.parametrize("calibration", ["self", IDS], ids=["self", "ids"])
def test_loading_calibrates_on_a_low_bit_model_that_it_then_frees(
    calibration, tmp_path, monkeypatch
):
    uneven().save_pretrained(tmp_path)
    gather, pack, first = calibrating.gather, quantizer.pack, []

    def spy_on_gather(model, *given):
        assert "rot_int4" in explain(model).formats
        first.append(weakref.ref(model.lm_head.weight.matrix))
        return gather(model, *given)

    def spy_on_pack(*args):
        assert not any(each() for each in first)
        return pack(*args)

    monkeypatch.setattr(calibrating, "gather", spy_on_gather)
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
        ({"low_bit": 16}, ValueError, "from 2.3 to 8.5"),
        ({"low_bit": float("nan")}, ValueError, "from 2.3 to 8.5"),
        ({"low_bit": 2.3}, ValueError, r"does not fit in 2.3 bits a weight. The least is \d"),
        ({"low_bit": 5, "mixed_precision": True}, ValueError, "Leave out mixed_precision"),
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


@pytest.mark.parametrize("low_bit", ["sym_int4", "rot_tcq3"])
def test_a_named_format_is_calibrated_and_kept(low_bit):
    other = ids_of(4, 24, seed=1)
    exact = uneven()(other).logits
    plain, calibrated = (optimize_model(uneven(), low_bit, calibration=c) for c in (None, IDS))
    assert (calibrated(other).logits - exact).norm() < 0.8 * (plain(other).logits - exact).norm()
    assert explain(calibrated) == explain(plain) and explain(plain).low_bit == low_bit


def test_an_interrupted_calibration_resumes(journals, monkeypatch):
    expected, model = weights_with("self"), uneven()
    assert not journals()
    before, finished, done = dequantized(model), hessians._Sums.finished, []

    def interrupted(sums):
        done.append(sums)
        if len(done) == 6:
            raise KeyboardInterrupt
        return finished(sums)

    monkeypatch.setattr(hessians._Sums, "finished", interrupted)
    with pytest.raises(KeyboardInterrupt):
        optimize_model(model, calibration="self")
    assert same_tensors(dequantized(model), before) and len(journals()) == 1
    monkeypatch.setattr(text, "sample", None)
    assert same_tensors(optimize_model(model, calibration="self").state_dict(), expected)
    # Four inputs in each layer, and the head's. Only the interrupted one was measured twice.
    assert len(done) == 4 * model.config.num_hidden_layers + 1 + 1 and not journals()


def test_other_text_or_weights_do_not_resume_from_it(monkeypatch):
    expected = weights_with(IDS)
    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "discard", lambda self: None)
        weights_with(IDS.flip(1))
        optimize_model(tiny(), calibration=IDS)
    assert same_tensors(weights_with(IDS), expected)


def test_only_one_layers_hessians_are_in_memory(monkeypatch):
    alive, most, init = weakref.WeakSet(), [], hessians._Sums.__init__

    def counted(sums, *args):
        init(sums, *args)
        alive.add(sums)
        most.append(len(alive))

    monkeypatch.setattr(hessians._Sums, "__init__", counted)
    optimize_model(tiny(num_hidden_layers=5), calibration=[*IDS, ids_of(9), ids_of(17)])
    assert len(most) == 21 and max(most) <= 5


@pytest.mark.parametrize("kind", ["qwen3_next", "gpt_oss", "llama4_text"])
def test_experts_and_recurrent_blocks_are_measured(kind, monkeypatch):
    gather, found = calibrating.gather, {}

    def spy(model, *given):
        statistics = gather(model, *given)
        for name, _ in packed_weights(model):
            found[name] = statistics.inputs(name), statistics.formats[name]
        return statistics

    monkeypatch.setattr(calibrating, "gather", spy)
    model = optimize_model(tiny_model(kind), 8.5, calibration=ids_of(8, 24) % 100)
    assert [name for name, (inputs, _) in found.items() if not inputs] == [
        "model.embed_tokens.weight"
    ]
    downs = [inputs for name, (inputs, _) in found.items() if name.endswith("experts.down_proj")]
    assert downs and all(each.tokens.ndim == 1 and each.tokens.sum() >= 8 * 24 for each in downs)
    assert {name: each.format for name, each in packed_weights(model)} == {
        name: format for name, (_, format) in found.items()
    }
    assert explain(model).fused


def wide():
    """What the first layer's MLP adds outweighs the rest, and the last one's hardly counts."""
    model = tiny(hidden_size=256, intermediate_size=512, num_attention_heads=4, head_dim=64)
    model.model.layers[0].mlp.down_proj.weight.mul_(8)
    model.model.layers[-1].mlp.down_proj.weight.div_(8)
    return model


@pytest.mark.parametrize("bits", [3, 4.5])
def test_a_budget_is_spent_where_it_counts(bits, tmp_path):
    wide().save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", load_in_low_bit=bits)
    found = explain(model)
    assert bits - 0.1 < 8 * found.weight_bytes / model.num_parameters() <= bits
    assert found.fused and found.low_bit == bits
    first, last = (model.model.layers[i].mlp.down_proj.weight.matrix.format for i in (0, -1))
    assert first.bits > last.bits
    assert same_tensors(optimize_model(wide(), bits).state_dict(), model.state_dict())
    model.save_low_bit(tmp_path / "saved")
    for options in ({}, {"load_in_low_bit": bits}, {"load_in_4bit": True}):
        again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", **options)
        assert torch.equal(again(IDS).logits, model(IDS).logits) and explain(again) == found


def test_a_table_that_is_only_looked_up_gets_more_bits_than_its_text_suggests():
    model = optimize_model(tiny(tie_word_embeddings=False, hidden_size=256, num_attention_heads=4))
    formats = Budget(model, 4.0).spend({name: w.numel() for name, w in packed_weights(model)})
    table, head = (formats[f"{each}.weight"] for each in ("model.embed_tokens", "lm_head"))
    assert RELATIVE_ERRORS[table] < RELATIVE_ERRORS[head]


def test_sensitivities_predict_the_kl_divergence(monkeypatch):
    spend, costs = Budget.spend, {}
    monkeypatch.setattr(Budget, "spend", lambda self, each: costs.update(each) or spend(self, each))
    ids, other = ids_of(32, 32), ids_of(32, 32, seed=1)
    model = optimize_model(wide(), 4.0, calibration=ids)
    errors = {name: RELATIVE_ERRORS[each.format] for name, each in packed_weights(model)}
    exact, found = (each(other).logits.log_softmax(-1) for each in (wide(), model))
    divergence = (exact.exp() * (exact - found)).sum(-1).mean()
    assert 0.5 < sum(costs[name] * errors[name] for name in errors) / divergence < 2


def test_stock_loading_cannot_spend_a_budget(tmp_path):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Use xpu_llm\.AutoModelForCausalLM"):
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=LowBitConfig(4.5)
        )
