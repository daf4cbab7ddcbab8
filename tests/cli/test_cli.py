"""The command's start, its failures, and `convert`, `bench` and `eval`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file

from support import EXACT, tiny
from support.chat import letter_tokenizer
from support.cli import command, saved, word_tokenizer, words
from support.gguf_writer import converted
from xpu_llm import AutoModelForCausalLM, explain
from xpu_llm.cli import main
from xpu_llm.cli.bit_budget import bits_that_fit
from xpu_llm.cli.model import ModelOptions
from xpu_llm.cli.text import read_text, typed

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


def _results_for(data, folder, place):
    place.mkdir()
    (path := place / "text").write_bytes(data)
    return [
        command("eval", folder, "--text", path),
        command("generate", folder, "-", SHORT, stdin=data),
        command("chat", folder, SHORT, stdin=data),
        command("convert", folder, place / "out", "--calibration", path),
    ]


def test_text_from_windows_gives_the_same_results(tmp_path):
    # Its tokenizer, unlike the one of words, has a token for each kind of line end.
    tokenizer = letter_tokenizer()
    tokenizer.add_tokens(["\r", "\ufeff", "\0"])
    tiny().save_pretrained(folder := tmp_path / "model"), tokenizer.save_pretrained(folder)

    def results(text, encoding):
        *printed, _ = _results_for(text.encode(encoding), folder, tmp_path / encoding)
        weights = (tmp_path / encoding / "out/model.safetensors").read_bytes()
        return [each.out for each in printed], weights

    clean = results("One line.\nAnd more.\n", "utf-8")
    assert all(clean[0])
    for encoding in ("utf-8-sig", "utf-16"):
        assert results("One line.\r\nAnd more.\r\n", encoding) == clean


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(encoding, tmp_path):
    (path := tmp_path / "text").write_bytes("\ufeff\ufeffé\r\n🙂".encode(encoding))
    assert read_text(path) == "é\n🙂"
    assert typed("\ufeffa\r\nb\r", "PROMPT") == "a\nb"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Café €1".encode("cp1252"), "not text in UTF-8"),
        ("w9 w12".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("w9 w12".encode("utf-16")[:-1], "not text in UTF-16"),
    ],
)
def test_text_of_an_unknown_encoding_is_refused(data, cause, folder, tmp_path):
    for done in _results_for(data, folder, tmp_path / "place"):
        assert done.status == 2 and cause in done.failure and "Save it as UTF-8" in done.failure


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
    options = "--calibration", text, "--low-bit=Q4_0"
    assert command("convert", folder, tmp_path / "out", *options).status == 0
    ids = [word_tokenizer()(words(0, 40)).input_ids]
    expected = AutoModelForCausalLM.from_pretrained(
        folder, load_in_low_bit="sym_int4", calibration=ids
    )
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


def test_convert_saves_a_generation_config_that_transformers_only_loads(folder, tmp_path):
    config = shutil.copytree(folder, tmp_path / "model") / "generation_config.json"
    config.write_text('{"temperature": 0.5, "do_sample": false}')
    assert command("convert", config.parent, tmp_path / "out").status == 0
    assert ModelOptions(str(tmp_path / "out")).load()[0].generation_config.temperature == 0.5


def test_the_bits_that_fit():
    assert bits_that_fit(5 * 10**9, 10**9, 8 * 10**9) == 4
    assert bits_that_fit(5 * 10**9 - 1, 10**9, 8 * 10**9) == 3.99
    assert bits_that_fit(3_300_000_000, 10**9, 8 * 10**9) == 2.3
    assert bits_that_fit(10**11, 10**9, 8 * 10**9) == 8.5
    for memory in (3_299_999_999, 10**8):
        with pytest.raises(ValueError, match=r"needs 3\.30 GB, of which the context takes 1\.00"):
            bits_that_fit(memory, 10**9, 8 * 10**9)


def test_convert_leaves_room_for_what_fit_shows(tmp_path, monkeypatch):
    folder = saved(tmp_path / "model", model := tiny(tie_word_embeddings=True))
    asked, options = [], ["--context", 512, "--kv-cache=int8"]
    monkeypatch.setattr(
        ModelOptions, "load", lambda self: asked.append(self.low_bit) or _interrupt()
    )
    told = json.loads(command("fit", folder, *options, "--json").out)
    working = told["cache_bytes"]["512"] + told["scratch_bytes"]["512"]
    fit = f"--fit={(working + model.num_parameters() * 3.505 / 8) / 1e6:.6f}MB"
    command("convert", folder, tmp_path / "out", fit, *options)
    assert asked == [3.5]
    for more, cause in {
        (fit,): "lower --context",
        (fit, "--context=99999"): "Lower --context",
        (fit, "--low-bit=nf4"): "not go with --low-bit",
        ("--context=9",): "Add --fit",
    }.items():
        assert cause in command("convert", folder, tmp_path / "out", *more).failure


def test_threads(folder, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", (asked := []).append)
    assert command("generate", folder, "w9", SHORT, "-t", 3).status == 0 and asked[0] == 3


def test_a_log_gets_no_progress_bars(folder, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "HF_HUB_DISABLE_PROGRESS_BARS"}
    words = [sys.executable, "-m", "xpu_llm", "convert", folder, tmp_path / "out"]
    log = subprocess.run(words, env=environment, capture_output=True, check=True).stderr
    assert b"Writing" in log and b"\r" not in log.replace(b"\r\n", b"") and b"%|" not in log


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

    report = json.loads(
        command(*arguments, "--against", folder, "--low-bit=sym_int4", "--json").out
    )
    ours = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_int4")
    actual, exact = (each(windows).logits[:, :-1].log_softmax(-1) for each in (ours, tiny()))
    divergence = torch.nn.functional.kl_div(actual, exact, reduction="sum", log_target=True) / 38
    assert report["kl_divergence"] == pytest.approx(float(divergence), abs=EXACT)
    assert "longer text" in command(*arguments, "--tokens=1").failure
    assert "No such file" in command("eval", folder, "--text", tmp_path / "absent").failure


def test_convert_fits_a_size(tmp_path):
    model = tiny(hidden_size=768, intermediate_size=1024, head_dim=32)
    folder, context = saved(tmp_path / "model", model), ["--context", 512]

    def total(name):
        told = json.loads(command("fit", name, *context, "--json").out)
        return told["weight_bytes"], told["cache_bytes"]["512"] + told["scratch_bytes"]["512"]

    working = total(folder)[1]
    room = round(model.num_parameters() * 3.505 / 8)
    fit = f"--fit={(working + room) / 1e6:.6f}MB"
    done = command("convert", folder, tmp_path / "out", fit, *context)
    assert done.status == 0 and "3.5 bits a weight" in done.err
    assert 0.9 * room < total(tmp_path / "out")[0]["as stored"] <= room
    assert command("generate", tmp_path / "out", "w9", SHORT).out
