"""Windows' rules for files, pipes and consoles. On another system they are simulated."""

import _thread
import errno
import gc
import io
import mmap
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import modeling_utils

import xpu_llm_cli
from support import ids_of, same_tensors, tiny
from support.cli import command, saved
from xpu_llm import AutoModelForCausalLM, optimize_model
from xpu_llm.checkpoints import mapped
from xpu_llm.cli.model import ModelOptions
from xpu_llm.loading import offloading
from xpu_llm.optimize import load_low_bit
from xpu_llm.patches.batching.results import Results
from xpu_llm.patches.batching.worker import Worker
from xpu_llm.quant import huge_pages
from xpu_llm.quant.convert import packed_weights
from xpu_llm_cli import failures

IDS = ids_of(1, 5)
LOADERS = {
    "from_pretrained": AutoModelForCausalLM.from_pretrained,
    "load_low_bit": lambda folder: load_low_bit(tiny(), folder),
}


class WindowsSys:
    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


def files_in_use():
    process = psutil.Process()
    return {Path(each.path) for each in (*process.memory_maps(), *process.open_files())}


def refusing_files_in_use(change):
    def changed(*paths, **options):
        for path in map(Path, paths):
            if (folder := options.get("dir_fd")) is not None:
                path = Path(f"/proc/self/fd/{folder}", path)
            # On Windows, filelock removes its file itself, after closing it.
            if path.is_file() and path.suffix != ".lock" and path.resolve() in files_in_use():
                raise PermissionError(errno.EACCES, "Access is denied", str(path))
        return change(*paths, **options)

    return changed


@pytest.fixture(autouse=True)
def windows(monkeypatch, tmp_path):
    if sys.platform == "win32":
        return
    for module in (modeling_utils, offloading, xpu_llm_cli, failures):
        monkeypatch.setattr(module, "sys", WindowsSys())
    for name in ("unlink", "rename", "replace"):
        monkeypatch.setattr(os, name, refusing_files_in_use(getattr(os, name)))
    monkeypatch.setattr(mapped, "_MAPS", tmp_path / "absent")
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_saving_over_the_folder_that_a_model_came_from(load, tmp_path):
    expected = optimize_model(tiny())
    expected.save_low_bit(tmp_path)
    names = sorted(tmp_path.iterdir())
    model = load(tmp_path)
    model.save_low_bit(tmp_path)
    assert sorted(tmp_path.iterdir()) == names
    assert torch.equal(model(IDS).logits, expected(IDS).logits)
    assert same_tensors(load(tmp_path).state_dict(), expected.state_dict())


def test_loaded_weights_start_on_cache_lines(tmp_path):
    optimize_model(tiny()).save_low_bit(tmp_path)
    weights = packed_weights(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert {each.packed.data_ptr() % huge_pages.ALIGNMENT for _, each in weights} == {0}


def test_a_file_that_is_held_open_loses_no_model(tmp_path):
    optimize_model(tiny(), "nf4").save_low_bit(tmp_path)
    names, new = sorted(tmp_path.iterdir()), optimize_model(tiny(), "sym_int8")
    with (tmp_path / "model.safetensors").open("rb"):
        with pytest.raises(PermissionError, match=r"model\.safetensors .* close the program"):
            new.save_low_bit(tmp_path)
        for load in LOADERS.values():
            assert same_tensors(load(tmp_path).state_dict(), new.state_dict())
    new.save_low_bit(tmp_path)
    assert sorted(tmp_path.iterdir()) == names


def test_disk_offload_leaves_no_file_behind(tmp_path):
    stock, disk = tiny(), (tmp_path / "disk").resolve()
    stock.save_pretrained(tmp_path / "floats")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "lm_head"], "cpu")
    places |= dict.fromkeys(["model.layers", "model.norm"], "disk")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats", load_in_4bit=True, device_map=places, offload_folder=disk
    )
    assert torch.equal(model(IDS).logits, optimize_model(stock)(IDS).logits)
    assert disk in {path.parent for path in files_in_use()}
    del model
    gc.collect()
    assert disk not in {path.parent for path in files_in_use()} and not any(disk.iterdir())


def test_convert_leaves_only_a_model(tmp_path):
    out = tmp_path / "out"
    assert command("convert", saved(tmp_path / "floats", tiny()), out).status == 0
    assert not list(out.glob(".*")) and command("generate", out, "w9", "--max-new-tokens=2").out


def _printing(monkeypatch, stream, text):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(stream, "cp1252", newline=""))
    printer = SimpleNamespace(run=lambda _: print(text, flush=True))
    monkeypatch.setattr(xpu_llm_cli, "_imported", lambda _: printer)
    xpu_llm_cli.main(["doctor"])


@pytest.mark.parametrize(
    ("asked", "written"), [("", "é東\n".encode()), ("cp1252", b"\xe9\\u6771\n")]
)
def test_redirected_output_is_utf_8_unless_asked(asked, written, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", asked)
    _printing(monkeypatch, stream := io.BytesIO(), "é東")
    assert stream.getvalue() == written


class ClosedPipe(io.FileIO):
    def write(self, data):
        try:
            return super().write(data)
        except BrokenPipeError:
            raise OSError(errno.EINVAL, "Invalid argument") from None


def test_a_closed_pipe_ends_the_command_quietly(monkeypatch):
    monkeypatch.setattr(sys, "stderr", errors := io.StringIO())
    reader, writer = os.pipe()
    os.close(reader)
    with pytest.raises(SystemExit, match="141"):
        _printing(monkeypatch, io.BufferedWriter(ClosedPipe(writer, "w")), "text")
    assert not errors.getvalue()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.EINVAL, "Invalid argument", "a?b"), "a?b: Invalid argument"),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried"), "xpu-llm fit"),
        (OSError("The paging file is too small. (os error 1455)"), "xpu-llm fit"),
    ],
)
def test_windows_own_errors_are_understood(error, message, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(ModelOptions, "check", fail)
    done = command("fit", "model")
    assert done.status == 1 and message in done.failure


@pytest.mark.parametrize("waits_for", ["a result", "the worker"])
def test_ctrl_c_ends_a_wait_of_batching(waits_for):
    """Like Ctrl-C on Windows, `interrupt_main` does not wake a thread that waits for a lock."""
    worker, ended = Worker(None, 0, print), threading.Event()
    worker._thread = work = threading.Timer(60, ended.set)
    work.start()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        worker.join(None) if waits_for == "the worker" else Results().take(None, 90, lambda: True)
    work.cancel()
    assert not ended.is_set()
