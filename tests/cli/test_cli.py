"""The command's start, its failures, and `convert`, `bench` and `eval`."""

import json
import os
import shutil
import sys

import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file

from support import EXACT, tiny
from support.cli import command, saved, word_tokenizer, words
from support.gguf_writer import converted
from xpu_llm import AutoModelForCausalLM, explain
from xpu_llm.cli import main
from xpu_llm.cli.model import ModelOptions

SHORT = "--max-new-tokens=4"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), tiny())


def test_a_model_that_is_absent_or_damaged(folder, tmp_path):
    assert "There is no" in command("chat", tmp_path / "absent").failure
    assert "no config.json" in command("fit", tmp_path).failure
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    assert "only causal" in command("fit", tmp_path).failure
    (tmp_path / "a.gguf").write_bytes(b"GGUF\3\0\0")
    assert "a.gguf" in command("bench", tmp_path / "a.gguf").failure
    weights = shutil.copytree(folder, tmp_path / "model") / "model.safetensors"
    tensors = load_file(folder / weights.name)
    del tensors["model.norm.weight"]
    save_file(tensors, weights)
    assert "model.norm.weight" in command("generate", weights.parent, "w9").failure
    weights.write_bytes(weights.read_bytes()[:-100])
    assert str(weights) in command("generate", weights.parent, "w9").failure


def _interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), 1, "not enough memory"),
        (_interrupt, 130, "Interrupted"),
        (lambda: {}["key"], 1, "XPU_LLM_TRACEBACK=1"),
    ],
)
def test_a_failure_is_one_line_and_leaves_no_output_folder(
    fault, status, message, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(ModelOptions, "load", lambda _: fault())
    done = command("convert", folder, tmp_path / "new/out")
    assert done.status == status and message in done.failure and done.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_closed_pipe_ends_the_command_quietly(folder, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, pytest.raises(SystemExit, match="141"):
        monkeypatch.setattr(sys, "stdout", pipe)
        monkeypatch.setattr(sys, "stdin", None)
        main(["generate", str(folder), "w9"])
    assert "xpu-llm" not in capsys.readouterr().err.replace(str(folder), "")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
def test_text_that_is_not_utf_8_is_refused(folder, tmp_path, encoding):
    (path := tmp_path / "text").write_text("w9 Café €1 w12", encoding)
    for done in (
        command("eval", folder, "--text", path),
        command("convert", folder, tmp_path / "out", "--calibration", path),
        command("generate", folder, "-", SHORT, stdin=path.read_bytes()),
        command("chat", folder, SHORT, stdin=path.read_bytes()),
    ):
        assert done.status == 2 and "Save it as UTF-8" in done.failure


def test_text_past_the_limit_is_refused(folder, tmp_path):
    (path := tmp_path / "text").write_bytes(data := b" " * (16 << 20) + b"w9")
    for done in (
        command("eval", folder, "--text", path),
        command("generate", folder, "-", SHORT, stdin=data),
        command("chat", folder, SHORT, stdin=data),
    ):
        assert done.status == 2 and "16 MiB" in done.failure


@pytest.mark.parametrize("name", ["out.gguf", "out.GGUF", "model.safetensors", "out.bin"])
def test_convert_refuses_the_name_of_a_model_file(folder, tmp_path, name):
    assert "writes a folder" in command("convert", folder, tmp_path / name).failure
    assert not list(tmp_path.iterdir())


def test_a_converted_folder_is_a_model_and_is_never_replaced(folder, tmp_path):
    out, options = tmp_path / "out", ["--low-bit=nf4", "--kv-cache=int8"]
    assert command("convert", folder, out, *options).status == 0
    found = explain(ModelOptions(str(out)).load()[0])
    assert (found.low_bit, found.kv_cache) == ("nf4", "int8")
    answer = command("generate", out, "w9", SHORT).out
    assert answer and answer == command("generate", folder, "w9", SHORT, *options).out
    files = {path: path.read_bytes() for path in out.iterdir()}
    assert "Choose another OUT" in command("convert", folder, out).failure
    assert files == {path: path.read_bytes() for path in out.iterdir()}
    assert "float MODEL" in command("convert", out, tmp_path / "b", "--mixed-precision").failure


def test_convert_calibrates_on_a_file(folder, tmp_path):
    (text := tmp_path / "text").write_text(words(0, 40), "utf-8-sig")
    assert command("convert", folder, tmp_path / "out", "--calibration", text).status == 0
    ids = [word_tokenizer()(words(0, 40)).input_ids]
    expected = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, calibration=ids)
    name, actual = (
        "model.layers.0.mlp.up_proj.weight",
        load_file(tmp_path / "out/model.safetensors"),
    )
    assert torch.equal(actual[name], expected.state_dict()[name])


def test_convert_takes_a_gguf_file(folder, tmp_path):
    path = converted(tiny(intermediate_size=64), GGMLQuantizationType.Q8_0).write(tmp_path / "a")
    assert command("convert", path, tmp_path / "out", "--tokenizer", folder).status == 0
    answer = command("generate", tmp_path / "out", "w9", SHORT).out
    assert answer and answer == command("generate", path, "w9", SHORT, "--tokenizer", folder).out


def test_bench_times_the_fused_tier(folder, runs):
    sizes = "--prompt-tokens=8", "--new-tokens=5", "--runs=2", "--batch=2"
    report = json.loads(command("bench", folder, *sizes, "--json").out)
    assert len(report["decode_tokens_per_s"]) == 2 and report["peak_bytes"] > report["weight_bytes"]
    assert runs.fused.count("cpu") >= 3 * (1 + 5)
    assert "for 2 x 5 tokens" in command("bench", folder, *sizes).out
    assert "Lower --prompt-tokens" in command("bench", folder, "--prompt-tokens=9999").failure


def test_eval_gives_the_perplexity_of_transformers(folder, tmp_path, runs):
    (text := tmp_path / "text").write_text(words(0, 41), "utf-8-sig")
    arguments = "eval", folder, "--text", text, "--window=20"
    report = json.loads(command(*arguments, "--low-bit=none", "--json").out)
    windows = torch.tensor(word_tokenizer()(words(0, 40)).input_ids).view(2, 20)
    expected = float(tiny()(windows, labels=windows).loss.exp())
    assert report["tokens"] == 38 and report["perplexity"] == pytest.approx(expected, rel=EXACT)
    assert set(runs.fused) == {"cpu"}

    report = json.loads(command(*arguments, "--against", folder, "--json").out)
    ours = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    actual, exact = (each(windows).logits[:, :-1].log_softmax(-1) for each in (ours, tiny()))
    divergence = torch.nn.functional.kl_div(actual, exact, reduction="sum", log_target=True) / 38
    assert report["kl_divergence"] == pytest.approx(float(divergence), abs=EXACT)
    assert "longer text" in command(*arguments, "--tokens=1").failure
    assert "No such file" in command("eval", folder, "--text", tmp_path / "absent").failure
