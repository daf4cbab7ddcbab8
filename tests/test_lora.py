"""PEFT's adapters on an optimized model, against the same adapters on a stock one."""

import copy

import peft
import pytest
import torch
import transformers

from support import EXACT, ROUNDED, dequantized, error, greedy, ids_of, in_steps, pair, tiny
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, explain, optimize_model
from xpu_llm.quant import PackedWeight

IDS = ids_of(2, 9)
# Its kernels don't round activations, so it must match its dequantized weights closely.
FP8 = dict.fromkeys(["*", "embed_tokens", "lm_head"], "fp8_e4m3")
HALF = 0.005
QV = ["q_proj", "v_proj"]


def config(targets=QV, kind=peft.LoraConfig, **options):
    if kind is peft.LoraConfig:
        options = {"r": 5, "lora_alpha": 3, "init_lora_weights": False} | options
    return kind(target_modules=targets, task_type="CAUSAL_LM", **options)


def adapted(model, *args, **options):
    torch.manual_seed(3)
    return peft.get_peft_model(model, config(*args, **options)).eval()


def adapted_pair(model, low_bit, *args, backend="auto", **options):
    return [adapted(each, *args, **options) for each in pair(model, low_bit, backend=backend)]


def logits(model):
    return in_steps(model, IDS, [7, 1, 1])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two adapters, made for the stock model."""
    folder = tmp_path_factory.mktemp("adapters")
    adapted(tiny()).save_pretrained(folder / "qv")
    adapted(tiny(), ["v_proj", "down_proj"], r=3).save_pretrained(folder / "other")
    return folder


@pytest.mark.parametrize("low_bit", [None, FP8])
@pytest.mark.parametrize("order", ["before", "after"])
def test_saved_adapter(saved, order, low_bit, backend, runs):
    ours, stock = pair(tiny(), low_bit, backend=backend)
    plain = logits(stock)
    if order == "after":
        ours = peft.PeftModel.from_pretrained(ours, saved / "qv")
    else:
        ours = peft.PeftModel.from_pretrained(tiny(), saved / "qv")
        assert optimize_model(ours, low_bit, backend=backend) is ours
    expected = logits(peft.PeftModel.from_pretrained(stock, saved / "qv"))
    assert error(plain, expected) > 4 * ROUNDED
    assert error(logits(ours), expected) < EXACT
    runs.clear()
    greedy(ours, IDS, 3)
    assert runs.fused == [backend] * 3
    assert explain(ours).fused


def test_adapter_on_4_bits_matches_the_module_tier(backend, runs):
    fused, unfused = (
        adapted(optimize_model(tiny(), backend=backend, optimize_llm=fuses), "all-linear")
        for fuses in (True, False)
    )
    assert error(logits(fused), logits(unfused)) < ROUNDED
    assert runs.fused[-3:] == [backend] * 3


@pytest.mark.parametrize(
    ("model_type", "targets", "options"),
    [
        ("llama", "all-linear", {"use_rslora": True, "rank_pattern": {"k_proj": 40}}),
        ("llama", ["up_proj", "lm_head", "embed_tokens"], {}),
        ("starcoder2", "all-linear", {"lora_bias": True, "lora_dropout": 0.5}),
        ("gpt2", ["c_attn", "c_proj", "c_fc"], {"fan_in_fan_out": True}),
        ("phi3", "all-linear", {}),
        ("gemma2", "all-linear", {}),
        ("granite", "all-linear", {}),
        ("gpt_neox", "all-linear", {}),
        ("opt", "all-linear", {}),
        ("qwen3_moe", QV, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_targets(model_type, targets, options, runs):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes = {"qwen3_moe": sizes, "granite": {"residual_multiplier": 0.5}}.get(model_type, {})
    ours, stock = adapted_pair(tiny(model_type, **sizes), None, targets, **options)
    assert error(logits(ours), logits(stock)) < EXACT
    assert runs.fused[-3:] == ["cpu"] * 3


def test_half_precision_model_with_float32_adapter(runs):
    ours, stock = adapted_pair(tiny().bfloat16(), "sym_int8")
    assert error(logits(ours), logits(stock.float())) < ROUNDED
    assert runs.fused


def test_every_change_between_calls_takes_effect(saved, runs):
    models = [peft.PeftModel.from_pretrained(each, saved / "qv") for each in pair(tiny())]

    def scale(model):
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.set_scale("default", 0.3)

    def train_a_little(model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.mul_(-2)

    changes = [
        lambda model: None,
        lambda model: (model.load_adapter(saved / "other", "other"), model.set_adapter("other")),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        scale,
        train_a_little,
        lambda model: model.disable_adapter_layers(),
        lambda model: model.enable_adapter_layers(),
        lambda model: (model.set_adapter("default"), model.delete_adapter("other")),
        lambda model: model.unload(),
    ]
    before = torch.zeros(*IDS.shape, models[0].config.vocab_size)
    for change in changes:
        for model in models:
            change(model)
        runs.clear()
        actual, expected = (logits(model.get_base_model()) for model in models)
        assert error(actual, expected) < EXACT < error(before, expected)
        assert runs.fused[-3:] == ["cpu"] * 3
        before = expected


def test_disabled_adapter_gives_the_very_same_logits():
    model = optimize_model(tiny())
    plain = logits(model)
    model = adapted(model)
    with_adapter = logits(model)
    with model.disable_adapter():
        assert torch.equal(logits(model), plain)
    assert torch.equal(logits(model), with_adapter)


def test_transformers_own_load_adapter(saved, tmp_path, runs):
    tiny().save_pretrained(tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit=FP8)
    stock, plain = pair(tiny(), FP8)[1], logits(ours)
    for model in (ours, stock):
        model.load_adapter(str(saved / "qv"))
    runs.clear()
    assert error(logits(ours), logits(stock)) < EXACT
    assert runs.fused
    ours.disable_adapters()
    assert torch.equal(logits(ours), plain)


def test_from_pretrained_on_an_adapters_folder(tmp_path, runs):
    tiny().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    stock = adapted(pair(base, FP8)[1])
    stock.save_pretrained(tmp_path / "adapter")
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", load_in_low_bit=FP8)
    assert error(logits(ours), logits(stock)) < EXACT
    assert runs.fused


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_merge_keeps_a_change_smaller_than_a_step(model_type, safe_merge, tmp_path, runs):
    targets = {"llama": QV, "gpt2": ["c_attn"]}[model_type]
    options = {"lora_alpha": 0.3, "fan_in_fan_out": model_type == "gpt2"}
    ours, stock = adapted_pair(tiny(model_type), "sym_int4", targets, **options)
    before = dequantized(copy.deepcopy(stock).unload())
    with pytest.warns(SlowPathWarning, match="widens its layers to sym_int8"):
        ours = ours.merge_and_unload(safe_merge=safe_merge)
    expected = dequantized(stock.merge_and_unload())
    changed = [name for name in before if not torch.equal(before[name], expected[name])]
    assert changed
    for name in changed:
        weight = ours.get_parameter(name)
        assert isinstance(weight, PackedWeight)
        made, meant = weight.dequantize() - before[name], expected[name] - before[name]
        assert (made * meant).sum() / meant.square().sum() == pytest.approx(1, abs=0.02)
        assert (made - meant).norm() < 0.01 * expected[name].norm()
    ours.save_low_bit(tmp_path)
    runs.clear()
    assert torch.equal(logits(AutoModelForCausalLM.load_low_bit(tmp_path)), logits(ours))
    assert runs.fused


def test_unmerge_restores_every_bit(runs):
    model = adapted(optimize_model(tiny(), FP8))
    before = logits(model)
    with pytest.warns(SlowPathWarning, match="widens"):
        model.merge_adapter()
    runs.clear()
    assert 0 < error(logits(model), before) < HALF
    assert runs.fused
    model.unmerge_adapter()
    assert torch.equal(logits(model), before)


def test_merge_of_an_adapter_loaded_before_optimizing(saved):
    model = optimize_model(peft.PeftModel.from_pretrained(tiny(), saved / "qv"), FP8)
    before = logits(model)
    with pytest.warns(SlowPathWarning, match="widens"):
        assert error(logits(model.merge_and_unload()), before) < HALF


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (QV, {"use_dora": True}),
        (
            ["v_proj"],
            {"kind": peft.IA3Config, "feedforward_modules": [], "init_ia3_weights": False},
        ),
        (QV, {"kind": peft.LoHaConfig, "init_weights": False}),
    ],
)
def test_other_adapters_take_the_module_tier(targets, options):
    ours, stock = adapted_pair(tiny(), FP8, targets, **options)
    with pytest.warns(SlowPathWarning, match="merge_and_unload"):
        assert error(logits(ours), logits(stock)) < EXACT
    with pytest.warns(SlowPathWarning, match="widens"):
        assert error(logits(ours.merge_and_unload()), logits(stock)) < HALF


def test_an_adapter_for_each_row(saved, runs):
    models = [peft.PeftModel.from_pretrained(each, saved / "qv") for each in pair(tiny())]
    rows = {"adapter_names": ["__base__", "default"]}
    with pytest.warns(SlowPathWarning, match="hook"):
        actual, expected = (model(IDS, **rows).logits for model in models)
    assert error(actual, expected) < EXACT
    assert error(*map(logits, models)) < EXACT
    assert runs.fused


@pytest.mark.filterwarnings("ignore:.*dequantizes a weight:xpu_llm.SlowPathWarning")
@pytest.mark.parametrize("parameter", ["mlp.gate.weight", "mlp.experts.down_proj"])
def test_adapted_router_or_experts(parameter):
    model = tiny("qwen3_moe", num_experts=4, num_experts_per_tok=4, moe_intermediate_size=32)
    plain = logits(model)
    ours, stock = adapted_pair(model, "fp16", [], target_parameters=[parameter], lora_alpha=30)
    with pytest.warns(SlowPathWarning, match="adapter"):
        assert error(logits(ours), logits(stock)) < 0.01 < error(plain, logits(stock))


def test_saving_with_an_adapter_in_place_is_refused(tmp_path):
    model = adapted(optimize_model(tiny()))
    with pytest.raises(ValueError, match="merge_and_unload"):
        model.save_low_bit(tmp_path / "model")
    assert not (tmp_path / "model").exists()
