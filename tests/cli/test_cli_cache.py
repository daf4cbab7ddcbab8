"""The cache of quantized models."""

import errno
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from support import ids_of, needs_sycl, tiny
from support.cli import command, saved, words
from support.mock_hub import mock_hub
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import explain
from xpu_llm.cli import model_cache, quantized_once
from xpu_llm.cli.model import ModelOptions
from xpu_llm.cli.model_cache import ModelCache
from xpu_llm.loading import saving
from xpu_llm.loading.quantizer import LowBitQuantizer
from xpu_llm.quant.host_experts import routed_experts

IDS = ids_of(1, 9)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XPU_LLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XPU_LLM_CACHE_GB", "1")
    monkeypatch.setattr(model_cache, "_SPARE_BYTES", 0)
    return ModelCache()


@pytest.fixture
def folder(tmp_path):
    return saved(tmp_path / "model", tiny(tie_word_embeddings=True))


@pytest.fixture
def start(monkeypatch):
    """Loads a model, and tells whether that has quantized anything."""
    quantize, names = LowBitQuantizer.quantize, []
    monkeypatch.setattr(LowBitQuantizer, "quantize", lambda *a: names.append(a) or quantize(*a))

    def start(name, low_bit="sym_int4", **options):
        names.clear()
        model, _ = ModelOptions(str(name), low_bit, **options).load()
        logits = model(IDS.to(model.device)).logits
        return SimpleNamespace(model=model, quantized=bool(names), logits=logits)

    return start


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_second_start_gives_the_same_model_without_quantizing(dtype, folder, start, runs):
    # Transformers refuses to save this one.
    (folder / "generation_config.json").write_text('{"top_p": 0.5, "eos_token_id": [7, 8]}')
    first, second = start(folder, dtype=dtype, kv_cache="int8"), start(folder, dtype=dtype)
    assert first.quantized and not second.quantized and explain(second.model).kv_cache == "normal"
    third = start(folder, dtype=dtype, kv_cache="int8")
    assert not third.quantized and torch.equal(first.logits, third.logits)
    assert first.model.generation_config == third.model.generation_config
    assert third.model.name_or_path == str(folder) and runs.fused[-1] == "cpu"


@needs_sycl
@needs_simulation
def test_a_mixture_that_a_gpu_shares_with_the_host(tmp_path, start, monkeypatch):
    folder = saved(tmp_path / "model", tiny("mixtral", num_local_experts=4))
    SimulatedXpu(monkeypatch)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    first, second = (start(folder, backend="torch", gpu_memory=0.001) for _ in range(2))
    assert not second.quantized and torch.equal(first.logits.cpu(), second.logits.cpu())
    places = {each.down_proj.device.type for each in routed_experts(second.model).values()}
    assert places == {"cpu"} and second.model.device.type == "xpu"


def test_whatever_changes_the_weights_has_its_own_entry(folder, start, tmp_path, monkeypatch):
    (text := tmp_path / "text").write_text(words(0, 20))
    ways = [{}, {"low_bit": "nf4"}, {"dtype": "float16"}, {"mixed_precision": True}]
    for options in [*ways, {"calibration": str(text)}]:
        assert start(folder, **options).quantized and not start(folder, **options).quantized
    text.write_text(words(1, 20))
    assert start(folder, calibration=str(text)).quantized
    monkeypatch.setattr(quantized_once, "__version__", "9.9")
    assert start(folder).quantized


def test_a_changed_file_is_seen_even_with_its_old_size_and_time(folder, start):
    first, weights = start(folder), folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + torch.tensor(9.0).numpy().tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not torch.equal((second := start(folder)).logits, first.logits)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert not torch.equal(start(folder).logits, second.logits)


def test_a_model_that_changes_while_it_loads_is_not_kept(folder, cache, monkeypatch):
    load = ModelOptions._from_checkpoint

    def load_and_change(self, **options):
        model = load(self, **options)
        tiny(num_hidden_layers=1).save_pretrained(folder)
        return model

    monkeypatch.setattr(ModelOptions, "_from_checkpoint", load_and_change)
    assert ModelOptions(str(folder)).load() and cache.entries() == []


def test_a_model_on_the_hub(folder, start, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.repositories["org/m"] = {each.name: each.read_bytes() for each in folder.iterdir()}
        assert start("org/m").quantized and not start("org/m").quantized
        hub.repositories["org/m"]["new_commit"] = b""
        assert start("org/m").quantized


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_damaged_entry_is_made_again(name, folder, cache, start, capsys):
    first, (entry,) = start(folder), cache.entries()
    (entry.folder / name).write_bytes((entry.folder / name).read_bytes()[:-3] + b"\1\2\3")
    assert torch.equal(start(folder).logits, first.logits)
    assert "quantized again" in capsys.readouterr().err
    assert not start(folder).quantized and len(cache.entries()) == 1


@pytest.mark.parametrize("fault", ["full", "nearly full", "no folder", "small", "off", "Ctrl-C"])
def test_a_cache_that_cannot_take_it_leaves_nothing(fault, folder, cache, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt if fault == "Ctrl-C" else OSError(errno.ENOSPC, "No space left")

    if fault in ("full", "Ctrl-C"):
        # By then the weights are written.
        monkeypatch.setattr(saving, "write_json", fail)
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    elif fault == "no folder":
        cache.folder.parent.write_text("")
    else:
        monkeypatch.setenv("XPU_LLM_CACHE_GB", "0" if fault == "off" else "0.0001")
    done = command("generate", folder, "w9", "-n2")
    assert done.status == 130 * (fault == "Ctrl-C")
    assert ("not kept" in done.err) == (fault not in ("off", "Ctrl-C"))
    assert {each.name for each in cache.folder.glob("*")} <= {".lock"}


def add(
    cache, letter, write=lambda folder: (folder / "model.safetensors").write_bytes(b"x" * 1000)
):
    cache.add(letter * 32, {"model": letter, "format": "f"}, 1100, write)
    return cache.find(letter * 32)


def held(cache):
    return "".join((each.label() or {"model": "?"})["model"] for each in cache.entries())


def test_the_least_recently_used_go_first(cache):
    cache.limit = 3500
    for time, letter in enumerate("abc"):
        os.utime(add(cache, letter).folder / model_cache._LABEL, (time, time))
    cache.find("a" * 32).mark_used()
    add(cache, "d")
    assert sorted(held(cache)) == list("acd")


def test_two_writers_make_one_entry_and_nobody_sees_half_of_it(cache):
    is_writing, may_end, writers = threading.Event(), threading.Event(), []

    def write(folder):
        writers.append(folder), is_writing.set(), may_end.wait(60)

    with ThreadPoolExecutor() as pool:
        both = [pool.submit(add, ModelCache(), "a", write) for _ in range(2)]
        assert is_writing.wait(60) and cache.find("a" * 32) is None
        may_end.set()
    assert both[0].result() == both[1].result() and len(writers) == 1 and held(cache) == "a"


def test_what_a_killed_writer_has_left_goes_with_the_next(cache):
    left = add(cache, "a").folder
    (left / model_cache._LABEL).write_text('{"mod')
    (left / ".saving-1").mkdir(), (left / ".saving-1/model.safetensors").touch()
    assert cache.find("a" * 32) is None and "unfinished" in command("cache").out
    add(cache, "b")
    assert not left.exists()


def test_only_its_own_files_are_cleared(folder, cache, start, tmp_path):
    start(folder), add(cache, "a"), add(cache, "b")
    listed = json.loads(command("cache", "--json").out)["models"]
    assert {(each["model"], each["format"]) for each in listed} > {(str(folder), "sym_int4")}
    assert "Removed" in command("cache", "--clear", folder).out and sorted(held(cache)) == [
        "a",
        "b",
    ]
    assert "has no c" in command("cache", "--clear", "c").failure

    (note := cache.find("a" * 32).folder / "notes.txt").touch()
    copy = shutil.copytree(cache.find("b" * 32).folder, cache.folder / "mine")
    unlabelled = shutil.copytree(folder, cache.folder / f"{'c' * 32}-{'0' * 8}")
    linked = shutil.copytree(copy, tmp_path / "elsewhere")
    (cache.folder / f"{'d' * 32}-{'0' * 8}").symlink_to(linked)
    assert command("cache", "--clear").status == 0 and "holds nothing" in command("cache").out
    assert list(note.parent.iterdir()) == [note]
    assert all((each / "model.safetensors").exists() for each in (copy, unlabelled, linked, folder))


def test_convert_makes_no_second_copy(folder, cache, tmp_path, monkeypatch):
    assert command("convert", folder, tmp_path / "out").status == 0
    assert command("generate", tmp_path / "out", "w9", "-n2").status == 0 and not cache.entries()
    monkeypatch.setenv("XPU_LLM_CACHE_GB", "20GB")
    assert "Set it to a number" in command("cache").failure
