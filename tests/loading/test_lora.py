"""PEFT's adapters on an optimized model, against the same adapters on a stock one."""

import copy
import json

import peft
import pytest
import torch
import transformers
from peft.utils import hotswap
from safetensors.torch import load_file

from support import (
    EXACT,
    ROUNDED,
    dequantized,
    error,
    greedy,
    ids_of,
    in_steps,
    pair,
    same_tensors,
    tiny,
)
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


def test_adapter_on_4_bits_matches_the_eager_path(backend, runs):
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
def test_other_adapters_take_the_eager_path(targets, options):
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


@pytest.mark.parametrize("rank", [None, 8])
@pytest.mark.parametrize("prepared", [False, True])
def test_hotswapping_to_another_alpha(prepared, rank, tmp_path, runs):
    """Preparing for it makes each scale a tensor, which the swap then fills in place."""
    targets = [*QV, "lm_head"]
    adapted(tiny(), targets, lora_alpha=16).save_pretrained(tmp_path, save_embedding_layers=False)
    models = adapted_pair(tiny(), FP8, targets, lora_alpha=4)
    for model in models:
        if prepared:
            hotswap.prepare_model_for_compiled_hotswap(model, target_rank=rank)
        before = logits(model.eval())
        hotswap.hotswap_adapter(model, str(tmp_path), "default")
    runs.clear()
    actual, expected = map(logits, models)
    assert error(actual, expected) < EXACT and error(before, expected) > ROUNDED
    assert runs.fused[-3:] == ["cpu"] * 3


@pytest.mark.parametrize("targets", [r".*_proj", r".*mlp\..*up_proj", r".*v_proj", "all-linear"])
def test_patterns_find_what_they_find_on_stock(targets, runs):
    models = pair(tiny(), FP8)
    assert len({tuple(dict(each.named_modules())) for each in models}) == 1
    ours, stock = (adapted(each, targets) for each in models)
    assert ours.targeted_module_names == stock.targeted_module_names
    assert error(logits(ours), logits(stock)) < EXACT
    assert runs.fused[-3:] == ["cpu"] * 3


VOCABULARY_ADAPTERS = {
    "head": (["lm_head"], {}, {}),
    "embedding": (["embed_tokens", "q_proj"], {}, {}),
    "asked for": (QV, {}, {"save_embedding_layers": True}),
    "torch.save": (["lm_head"], {}, {"safe_serialization": False}),
    "modules_to_save": (QV, {"modules_to_save": ["lm_head"]}, {"save_embedding_layers": True}),
    "tied copies": (QV, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, {}),
    "tokens": (QV, {"trainable_token_indices": [1, 2]}, {"save_embedding_layers": True}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("case", VOCABULARY_ADAPTERS.values(), ids=VOCABULARY_ADAPTERS)
def test_a_saved_adapter_holds_floats(case, tied, tmp_path):
    targets, options, saving = case
    base = tiny(tie_word_embeddings=tied)
    ours, stock = adapted_pair(base, FP8, targets, **options)
    trained = [[n for n, p in m.named_parameters() if p.requires_grad] for m in (ours, stock)]
    assert trained[0] == trained[1]
    ours.save_pretrained(tmp_path / "ours", **saving)
    stock.save_pretrained(tmp_path / "stock", **saving)
    actual, expected = (peft.load_peft_weights(str(tmp_path / each)) for each in ("ours", "stock"))
    assert same_tensors(actual, expected)
    assert {type(each) for each in actual.values()} == {torch.Tensor}
    for model in pair(base, FP8):
        model = peft.PeftModel.from_pretrained(model, tmp_path / "ours")
        assert error(logits(model), logits(stock)) < EXACT


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_transformers_own_adapter_on_the_head_holds_floats(tmp_path):
    ours, stock = pair(tiny(), FP8)
    ours.add_adapter(config(["lm_head"]))
    ours.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert torch.equal(saved["base_model.model.lm_head.base_layer.weight"], stock.lm_head.weight)


def test_an_adapter_with_added_tokens_opens_on_the_float_model(tmp_path):
    models = pair(tiny(tie_word_embeddings=True), FP8)
    for model in models:
        model.resize_token_embeddings(220, mean_resizing=False)
    ours = adapted(models[0])
    ours.save_pretrained(tmp_path, save_embedding_layers=True)
    assert error(logits(peft.PeftModel.from_pretrained(models[1], tmp_path)), logits(ours)) < EXACT


def test_a_state_dict_with_adapters_dequantizes_nothing(monkeypatch):
    source, target = (adapted(optimize_model(tiny()), ["lm_head"]) for _ in range(2))
    target.get_input_embeddings().weight.zero_()
    monkeypatch.setattr(PackedWeight, "dequantize", lambda self: pytest.fail("dequantized"))
    target.load_state_dict(source.state_dict())
    assert torch.equal(logits(target), logits(source))


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("all-linear", "sym_int8"),
        (QV, {"q_proj": "sym_int8", "v_proj": "sym_int8", "*": "nf4"}),
        (r".*1.mlp.up_proj", {"1.mlp.up_proj": "sym_int8", "*": "nf4"}),
        (["lm_head"], {"lm_head": "fp16", "*": "nf4"}),
    ],
)
def test_a_merged_model_reports_the_formats_that_it_has(targets, expected, tmp_path):
    model = adapted(optimize_model(tiny(), "nf4"), targets)
    with pytest.warns(SlowPathWarning, match="widens"):
        model.merge_adapter()
        assert explain(model).low_bit == expected
        model.unmerge_adapter()
        assert explain(model).low_bit == "nf4"
        model = model.merge_and_unload()
    model.save_low_bit(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path)
    assert explain(model).low_bit == saved["low_bit"] == explain(loaded).low_bit == expected
    assert explain(optimize_model(tiny(), expected)).formats.keys() == explain(model).formats.keys()
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.filterwarnings("ignore:.*widens:xpu_llm.SlowPathWarning")
def test_unmerging_what_was_merged_as_floats():
    model = adapted(tiny(), lora_alpha=0.3)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    model.merge_adapter()
    optimize_model(model)
    before, meant = layer.weight + 0, -layer.get_delta_weight("default")
    model.unmerge_adapter()
    made = layer.weight - before
    assert (made * meant).sum() / meant.square().sum() == pytest.approx(1, abs=0.02)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::xpu_llm.SlowPathWarning")
def test_unmerging_two_adapters_of_a_tied_weight():
    model = optimize_model(tiny(tie_word_embeddings=True))
    model = adapted(model, ["embed_tokens", "lm_head"], lora_alpha=0.2)
    before = model.get_input_embeddings().weight + 0
    model.merge_adapter()
    model.unmerge_adapter()
    assert error(model.get_input_embeddings().weight + 0, before) < HALF


@pytest.mark.filterwarnings("ignore:.*widens:xpu_llm.SlowPathWarning")
def test_unmerging_keeps_an_edit_made_meanwhile():
    model = adapted(optimize_model(tiny()))
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    before = layer.weight + 0
    model.merge_adapter()
    layer.weight[0] += 1
    model.unmerge_adapter()
    before[0] += 1
    assert error(layer.weight + 0, before) < 0.02


def test_merging_into_a_module_that_is_no_transformers_model():
    model = optimize_model(torch.nn.Sequential(torch.nn.Linear(64, 64)))
    options = peft.LoraConfig(target_modules=["0"], lora_alpha=0.1, init_lora_weights=False)
    model = peft.get_peft_model(model, options)
    layer = model.base_model.model[0]
    expected = layer.weight + layer.get_delta_weight("default")
    with pytest.warns(SlowPathWarning, match="widens"):
        model = model.merge_and_unload()
    assert error(model[0].weight + 0, expected) < 0.01 and explain(model).low_bit == "sym_int8"


def test_a_tuned_prompt_with_its_embedding_opens_on_the_float_model(tmp_path):
    ours, stock = pair(tiny(), FP8)
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ours = peft.get_peft_model(ours, tuning)
    ours.save_pretrained(tmp_path, save_embedding_layers=True)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert torch.equal(saved["base_model.lm_head.weight"], stock.lm_head.weight)
    assert error(logits(peft.PeftModel.from_pretrained(stock, tmp_path)), logits(ours)) < EXACT
