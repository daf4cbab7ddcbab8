"""Names, paths and files as people give them."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from support import ids_of, tiny
from xpu_llm import AutoModelForCausalLM, CheckpointError, LowBitConfig, explain, optimize_model
from xpu_llm.optimize import load_low_bit, low_memory_init

IDS = ids_of(2, 6)
load = AutoModelForCausalLM.from_pretrained


def saved(source, folder):
    model = tiny()
    model.generation_config.eos_token_id = [7, 8]
    (optimize_model(model) if source == "low_bit" else model).save_pretrained(folder)
    return optimize_model(model)


def test_names_in_any_letter_case():
    told = explain(optimize_model(tiny(), "Sym_INT8", kv_cache="FP8", backend="Torch"))
    assert (told.low_bit, told.kv_cache, told.backend) == ("sym_int8", "fp8", "torch")


@pytest.mark.parametrize("kind", [str, Path])
def test_the_home_folder(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    expected = saved("floats", tmp_path / "my modèl")(IDS).logits
    load(kind("~/my modèl"), load_in_4bit=True).save_low_bit(kind("~/a/b"))
    for model in (
        AutoModelForCausalLM.load_low_bit(kind("~/a/b")),
        load_low_bit(tiny(), kind("~/a/b")),
    ):
        assert torch.equal(model(IDS).logits, expected)
    assert not Path(tmp_path, "~").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("source", ["floats", "low_bit"])
def test_json_from_a_windows_editor(encoding, source, tmp_path):
    expected = saved(source, tmp_path / "model")(IDS).logits
    for path in tmp_path.glob("model/*.json"):
        text = json.dumps(
            json.loads(path.read_text()) | {"note": "é"}, indent=2, ensure_ascii=False
        )
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    model = load(tmp_path / "model", load_in_4bit=True, use_cache=False)
    assert torch.equal(model(IDS).logits, expected)
    assert (model.config.note, model.config.use_cache) == ("é", False)
    assert model.generation_config.eos_token_id == [7, 8]
    model.save_low_bit(tmp_path / ("model" if source == "low_bit" else "again"))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_a_slip_in_json_is_named(file, tmp_path):
    saved("floats", tmp_path)
    (tmp_path / file).write_text((tmp_path / file).read_text().rstrip("}\n") + ",}")
    with pytest.raises(CheckpointError, match=rf"/{file} is .*line \d+.*Correct it"):
        load(tmp_path, load_in_4bit=True)


def test_a_code_page_is_not_guessed(tmp_path):
    saved("floats", tmp_path)
    path = tmp_path / "config.json"
    path.write_bytes(path.read_text().replace("{", '{"note": "да",', 1).encode("cp1251"))
    with pytest.raises(CheckpointError, match=r"config\.json .*Save it as UTF-8"):
        load(tmp_path)


def by_every_route(folder, low_bit="sym_int4", **options):
    saved("floats", folder)
    yield lambda: optimize_model(tiny(), low_bit, **options)
    yield lambda: load(folder, load_in_low_bit=low_bit, **options)
    yield lambda: transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=LowBitConfig(low_bit, **options)
    )


@pytest.mark.parametrize(
    ("options", "nearest"),
    [
        ({"modules_to_not_convert": ["lm_haed"]}, "lm_head"),
        ({"modules_to_not_convert": "lm_haed"}, "lm_head"),
        ({"modules_to_not_convert": ["lm_head", "mlp.dwon_proj"]}, "mlp.down_proj"),
        ({"modules_to_not_convert": ["lm_head.weight"]}, "lm_head"),
        ({"modules_to_not_convert": ["LM_HEAD"]}, "lm_head"),
        ({"modules_to_not_convert": ["down"]}, "down_proj"),
        ({"low_bit": {"dwon_proj": "q6_k", "*": "nf4"}}, "down_proj"),
    ],
    ids=str,
)
def test_a_misspelt_module_gets_the_nearest_name(options, nearest, tmp_path):
    for route in by_every_route(tmp_path, **options):
        with pytest.raises(ValueError, match=f"Did you mean '{nearest}'"):
            route()


def test_a_misspelt_module_for_a_low_bit_checkpoint(tmp_path):
    saved("low_bit", tmp_path)
    with pytest.raises(ValueError, match="Did you mean 'lm_head'"):
        load(tmp_path, modules_to_not_convert=["lm_haed"])


def test_ipex_llms_usual_names_are_harmless(tmp_path):
    names = ["lm_head", "wo", "c_fc", "out_proj", "vpm", "resampler", "vision_embed_tokens", "qkv"]
    expected = optimize_model(tiny(), "sym_int4", modules_to_not_convert=["lm_head"])(IDS).logits
    for route in by_every_route(tmp_path, modules_to_not_convert=names):
        assert torch.equal(route()(IDS).logits, expected)
    headless = optimize_model(tiny("bert", transformers.AutoModel), modules_to_not_convert=names)
    assert "sym_int8" in explain(headless).formats


def test_a_usual_name_that_ipex_llm_would_find_inside_another():
    with pytest.raises(ValueError, match="Did you mean 'qkv_proj'"):
        optimize_model(tiny("phi3"), modules_to_not_convert=["qkv"])


def test_a_switch_takes_no_other_value(tmp_path):
    saved("floats", tmp_path)
    for name, call in {
        "optimize_llm": lambda: optimize_model(tiny(), "nf4", ["lm_head"]),
        "mixed_precision": lambda: optimize_model(tiny(), mixed_precision="false"),
        "cpu_embedding": lambda: LowBitConfig(cpu_embedding="no"),
        "load_in_4bit": lambda: load(tmp_path, load_in_4bit="nf4"),
        "speculative": lambda: load(tmp_path, speculative="other/model"),
    }.items():
        with pytest.raises(TypeError, match=f"{name} takes True or False"):
            call()


def test_a_misspelt_option_gets_the_nearest_name(tmp_path):
    model = saved("floats", tmp_path)
    for nearest, call in {
        "load_in_low_bit": lambda: load(tmp_path, load_in_lowbit="nf4"),
        "kv_cache": lambda: load(tmp_path, kv_cahce="int8"),
        "max_shard_size": lambda: model.save_low_bit(tmp_path / "new", max_shard_sise="1KB"),
    }.items():
        with pytest.raises(TypeError, match=f"Did you mean '{nearest}'"):
            call()


def test_config_options_reach_a_model_without_weights(tmp_path):
    saved("low_bit", tmp_path)
    with low_memory_init():
        model = transformers.LlamaForSequenceClassification.from_pretrained(tmp_path, num_labels=5)
    assert load_low_bit(model, tmp_path)(IDS).logits.shape == (2, 5)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": 102},
        {"intermediate_size": 128},
        {"vocab_size": 300},
        {"num_key_value_heads": 3},
        {"num_attention_heads": 12},
        {"head_dim": 8},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("source", "low_bit"), [("floats", None), ("floats", "nf4"), ("low_bit", None)]
)
def test_sizes_that_contradict_the_tensors(change, source, low_bit, tmp_path, runs):
    saved(source, tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    runs.clear()
    with pytest.raises(
        (CheckpointError, ValueError, RuntimeError), match=r"config|mismatched_sizes"
    ):
        load(tmp_path, load_in_low_bit=low_bit)
    assert not runs
