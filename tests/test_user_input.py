"""Names, paths and files as people give them."""

import json
from pathlib import Path

import pytest
import torch

from support import ids_of, tiny
from xpu_llm import AutoModelForCausalLM, CheckpointError, explain, optimize_model
from xpu_llm.optimize import load_low_bit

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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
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
    with pytest.raises(CheckpointError, match=rf"/{file} is .*line \d+"):
        load(tmp_path, load_in_4bit=True)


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


def test_fewer_layers_on_request_and_a_new_head(tmp_path):
    saved("floats", tmp_path)
    assert len(load(tmp_path, load_in_4bit=True, num_hidden_layers=1).model.layers) == 1
    from xpu_llm.transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, load_in_4bit=True)
    assert model(IDS).logits.isfinite().all()
