"""Weights, config and model class have to agree, on every route. Only a task head may be new."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import xpu_llm.transformers as ours
from support import DATA, ROUNDED, error, ids_of, tiny
from xpu_llm import (
    AutoModelForCausalLM,
    CheckpointError,
    LowBitConfig,
    SlowPathWarning,
    explain,
    optimize_model,
)
from xpu_llm.cli.model import ModelOptions
from xpu_llm.optimize import load_low_bit, low_memory_init
from xpu_llm.quant import PackedWeight

IDS = ids_of(2, 6)
STOCK = transformers.AutoModelForCausalLM


def with_config(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, config=config, load_in_4bit=True)


def filled(folder, auto=STOCK):
    with low_memory_init():
        model = auto.from_pretrained(folder)
    return load_low_bit(model, folder)


FLOAT_ROUTES = {
    "low_bit": lambda folder: AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True),
    "floats": AutoModelForCausalLM.from_pretrained,
    "stock": lambda folder: STOCK.from_pretrained(folder, quantization_config=LowBitConfig()),
    "config": with_config,
    "ignoring": lambda folder: AutoModelForCausalLM.from_pretrained(
        folder, ignore_mismatched_sizes=True
    ),
}
SAVED_ROUTES = {
    "load_low_bit": AutoModelForCausalLM.load_low_bit,
    "from_pretrained": AutoModelForCausalLM.from_pretrained,
    "stock": STOCK.from_pretrained,
    "filled": filled,
}
float_routes = pytest.mark.parametrize("load", FLOAT_ROUTES.values(), ids=FLOAT_ROUTES)
saved_routes = pytest.mark.parametrize("load", SAVED_ROUTES.values(), ids=SAVED_ROUTES)


def edit_weights(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True))


def replace_in_config(folder, old, new, count=-1):
    path = folder / "config.json"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, count))


def refused(load, folder, message):
    """None of these faults is mended by downloading the files again."""
    with pytest.raises(CheckpointError, match=message) as caught:
        load(folder)
    assert "Download" not in str(caught.value)


@float_routes
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.mlp.down_proj.weight",
        "model.layers.0.input_layernorm.weight",
        "model.layers.0.self_attn.q_proj.bias",
        "model.embed_tokens.weight",
        "model.norm.weight",
        "lm_head.weight",
    ],
)
def test_a_missing_tensor_is_refused(load, name, tmp_path):
    tiny(attention_bias=True).save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.pop(name))
    refused(load, tmp_path, f"lacks {name}")


@pytest.mark.parametrize(
    ("family", "saved_as", "loaded_as", "name"),
    [
        ("llama", "ForCausalLM", "", "model.norm.weight"),
        ("llama", "ForCausalLM", "ForSequenceClassification", "model.norm.weight"),
        ("llama", "ForSequenceClassification", "ForSequenceClassification", "score.weight"),
        ("bert", "ForSequenceClassification", "ForSequenceClassification", "pooler.dense.bias"),
        ("t5", "ForSeq2SeqLM", "ForQuestionAnswering", "shared.weight"),
        ("mixtral", "ForCausalLM", "ForCausalLM", "layers.1.block_sparse_moe.gate.weight"),
    ],
)
def test_only_the_head_of_another_task_is_new(family, saved_as, loaded_as, name, tmp_path):
    tiny(family, getattr(transformers, f"AutoModel{saved_as}")).save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda all: all.pop(next(key for key in all if key.endswith(name))))
    refused(getattr(ours, f"AutoModel{loaded_as}").from_pretrained, tmp_path, "lacks")


def test_a_missing_shard_is_named(tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="200KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is missing"):
        FLOAT_ROUTES["low_bit"](tmp_path)


@float_routes
@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"num_hidden_layers": 1}, "1 entries, and the weights have 2"),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("llama", {"attention_bias": False}, r"no place for .*_proj\.bias"),
        ("qwen3", {"model_type": "llama"}, r"no place for .*k_norm\.weight"),
        ("llama", {"vocab_size": 300}, r"is \[203, 96\] .* makes it \[300, 96\]"),
    ],
)
def test_a_config_that_drops_or_invents_weights(load, family, change, message, tmp_path):
    tiny(family, attention_bias=True).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(change))
    refused(load, tmp_path, message)


@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
@pytest.mark.parametrize("by_config", [False, True])
def test_fewer_layers_on_request(low_bit, by_config, tmp_path):
    optimize_model(tiny(), low_bit).save_pretrained(tmp_path)
    options = {"num_hidden_layers": 1}
    if by_config:
        options = {"config": transformers.AutoConfig.from_pretrained(tmp_path, **options)}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, **options)
    assert explain(model).fused_layers == 1


def test_what_published_checkpoints_lack_or_have_over(tmp_path):
    """GPT-2's has its masks, and no prefix. Many an embedding model has no pooler."""
    stock = tiny("gpt2")
    stock.transformer.save_pretrained(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_weights(tmp_path, lambda tensors: tensors.update(masks))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="fp16")
    assert error(model(IDS).logits, stock(IDS).logits) < ROUNDED

    stock = tiny()
    stock.save_pretrained(tmp_path)
    zeros = {"model.layers.0.self_attn.o_proj.bias": torch.zeros(96)}
    edit_weights(tmp_path, lambda tensors: tensors.update(zeros))
    assert error(FLOAT_ROUTES["floats"](tmp_path)(IDS).logits, stock(IDS).logits) < ROUNDED

    stock = tiny("bert", transformers.AutoModel)
    stock.pooler = None
    stock.save_pretrained(tmp_path)
    model = ours.AutoModel.from_pretrained(tmp_path, load_in_low_bit="fp16")
    assert error(model(IDS)[0], stock(IDS)[0]) < ROUNDED


@pytest.mark.grad
@pytest.mark.parametrize("source", ["floats", "saved"])
@pytest.mark.parametrize("resized", [False, True])
def test_a_new_head_can_be_trained(source, resized, tmp_path):
    model = tiny(auto=transformers.AutoModelForSequenceClassification) if resized else tiny()
    (optimize_model(model) if source == "saved" else model).save_pretrained(tmp_path)
    model = ours.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, load_in_4bit=True, num_labels=5, ignore_mismatched_sizes=resized
    )
    assert not isinstance(model.score.weight, PackedWeight)
    assert any("untrained" in note and "score" in note for note in explain(model).notes)
    with pytest.warns(SlowPathWarning, match="training mode"):
        model.train()(IDS, labels=torch.tensor([1, 4])).loss.backward()
    assert model.score.weight.grad.shape == (5, 96) and model.score.weight.grad.any()


@pytest.mark.parametrize("route", ["ours", "stock", "filled"])
@pytest.mark.parametrize(
    ("family", "options", "saved_as", "loaded_as"),
    [
        ("llama", {}, "ForCausalLM", "ForSequenceClassification"),
        ("llama", {}, "ForCausalLM", "ForTokenClassification"),
        ("llama", {"tie_word_embeddings": True}, "ForCausalLM", ""),
        ("llama", {"tie_word_embeddings": True}, "", "ForCausalLM"),
        ("llama", {}, "ForSequenceClassification", "ForCausalLM"),
        ("llama", {}, "ForTokenClassification", "ForSequenceClassification"),
        ("laguna", {"num_experts": 4, "num_experts_per_tok": 2}, "ForCausalLM", ""),
        ("bert", {}, "ForMaskedLM", "ForSequenceClassification"),
        ("bert", {}, "", "ForMaskedLM"),
    ],
)
def test_a_saved_model_opens_for_another_task(
    route, family, options, saved_as, loaded_as, tmp_path
):
    first = tiny(family, getattr(transformers, f"AutoModel{saved_as}"), **options)
    # A mapping may name a module that the other class has not.
    head = {"lm_head": "q6_k"} if hasattr(first, "lm_head") else {}
    optimize_model(first, head | {"*": "sym_int4"}).save_low_bit(tmp_path / "first")
    auto, stock = (getattr(each, f"AutoModel{loaded_as}") for each in (ours, transformers))
    routes = {"ours": auto.load_low_bit, "stock": stock.from_pretrained}
    model = routes.get(route, lambda folder: filled(folder, stock))(tmp_path / "first")
    assert torch.equal(model.base_model(IDS)[0], first.base_model(IDS)[0])
    assert model(IDS)[0].isfinite().all() and model(IDS)[0].any()
    if options and loaded_as:
        assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_low_bit(tmp_path / "second")
    assert torch.equal(auto.load_low_bit(tmp_path / "second")(IDS)[0], model(IDS)[0])


@pytest.mark.parametrize("route", ["ours", "filled"])
@pytest.mark.parametrize("task", ["", "ForSequenceClassification"])
def test_ipex_llms_folder_opens_for_another_task(route, task):
    folder, auto = DATA / "ipex_llm_checkpoints" / "llama", f"AutoModel{task}"
    if route == "ours":
        model = getattr(ours, auto).load_low_bit(folder)
    else:
        model = filled(folder, getattr(transformers, auto))
    ids = torch.tensor([[3, 9, 4]])
    expected = AutoModelForCausalLM.load_low_bit(folder).model(ids)[0]
    assert torch.equal(model.base_model(ids)[0], expected) and model(ids)[0].isfinite().all()


@pytest.mark.filterwarnings("ignore:.*has no place for")
def test_a_gptq_folder_opens_for_another_task():
    folder, ids = DATA / "imported" / "autogptq_act_order", torch.tensor([[3, 9, 4]])
    model = ours.AutoModelForSequenceClassification.from_pretrained(folder)
    assert torch.equal(model.model(ids)[0], FLOAT_ROUTES["floats"](folder).model(ids)[0])
    assert model(ids).logits.isfinite().all()


@pytest.mark.parametrize("change", [{"intermediate_size": 32}, {"num_hidden_layers": 9999}])
def test_an_imported_folders_config_is_blamed(change, tmp_path):
    shutil.copytree(DATA / "imported" / "autogptq_act_order", tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, lambda config: config.update(change))
    refused(FLOAT_ROUTES["floats"], tmp_path, "config")


def test_the_commands_need_a_trained_head(tmp_path, monkeypatch):
    tiny(auto=transformers.AutoModelForSequenceClassification).save_pretrained(tmp_path)
    monkeypatch.setattr(ModelOptions, "load_tokenizer", lambda self: None)
    refused(lambda folder: ModelOptions(str(folder)).load(), tmp_path, "no head that generates")


def _segment(config, name="model.layers.0.mlp.up_proj.weight"):
    return config["quantization_config"]["segments"][name]


@saved_routes
@pytest.mark.parametrize("count", [1, -1], ids=["low_bit", "everywhere"])
def test_another_format_in_a_saved_config_is_refused(load, count, tmp_path):
    optimize_model(tiny(), "sym_int4").save_low_bit(tmp_path)
    replace_in_config(tmp_path, "sym_int4", "nf4", count)
    refused(load, tmp_path, r"config\.json .*was changed")


@saved_routes
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: _segment(c).update(format="iq4_nl"), "was changed"),
        (lambda c: c["quantization_config"].update(rounded_buffers={"x": "float16"}), "changed"),
        (
            lambda c: c.update(num_attention_heads=12, num_key_value_heads=4, head_dim=8),
            "12 attention heads.* 6",
        ),
        (lambda c: c.update(tie_word_embeddings=False), "lacks lm_head.weight"),
        (lambda c: c.update(attention_bias=False), "no place for .*bias"),
        (lambda c: c.update(num_hidden_layers=1), "1 entries, and the weights have 2"),
        (lambda c: c.update(intermediate_size=137), "config.json makes it .*137"),
    ],
)
def test_other_edits_that_change_what_the_bytes_mean(load, change, message, tmp_path):
    optimize_model(tiny(tie_word_embeddings=True, attention_bias=True)).save_low_bit(tmp_path)
    edit_config(tmp_path, change)
    refused(load, tmp_path, message)


@saved_routes
def test_options_in_a_saved_config_may_be_edited(load, tmp_path):
    model = optimize_model(tiny(), {"up_proj": "nf4", "*": "sym_int4"}, kv_cache="int8")
    model.save_low_bit(tmp_path)
    replace_in_config(tmp_path, '"kv_cache": "int8"', '"kv_cache": "normal"')
    edit_config(tmp_path, lambda config: config.update(max_position_embeddings=99, eos_token_id=3))
    loaded = load(tmp_path)
    assert explain(loaded).kv_cache == "normal"
    assert torch.equal(loaded(IDS, use_cache=False).logits, model(IDS, use_cache=False).logits)


@pytest.mark.parametrize(
    ("version", "old", "new", "message"),
    [
        ("v1", "sym_int4", "nf4", "version 1 has no nf4"),
        ("v1", "sym_int4", "sym_int8", "is stored as"),
        ("v2", "q6_k", "q5_k", "is stored as"),
    ],
)
def test_edits_of_released_checkpoints(version, old, new, message, tmp_path):
    shutil.copytree(DATA / "checkpoints" / version, tmp_path, dirs_exist_ok=True)
    replace_in_config(tmp_path, old, new)
    refused(AutoModelForCausalLM.load_low_bit, tmp_path, message)


def test_a_checkpoint_without_a_checksum_may_hold_only_other_formats_than_its_own(tmp_path):
    model = tiny()
    optimize_model(model.model, "nf4")
    optimize_model(model).save_low_bit(tmp_path)

    def as_released(config):
        del config["quantization_config"]["checksum"]
        config["quantization_config"]["low_bit"] = "sym_int4"

    edit_config(tmp_path, as_released)
    assert torch.equal(AutoModelForCausalLM.load_low_bit(tmp_path)(IDS).logits, model(IDS).logits)


def test_edits_of_a_checkpoint_without_a_checksum(tmp_path):
    model = optimize_model(tiny(), "fp16")
    model.save_low_bit(tmp_path)
    edit_config(tmp_path, lambda config: config["quantization_config"].pop("checksum", None))
    assert torch.equal(AutoModelForCausalLM.load_low_bit(tmp_path)(IDS).logits, model(IDS).logits)
    replace_in_config(tmp_path, '"fp16"', '"bf16"')
    refused(AutoModelForCausalLM.load_low_bit, tmp_path, "is stored as torch.float16")
