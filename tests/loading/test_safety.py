"""Kills, full disks, Ctrl-C and lack of memory lose nothing."""

import errno
import itertools
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from support import CACHE, dequantized, ids_of, run_python, same_tensors, tiny
from xpu_llm import AutoModelForCausalLM, explain, optimize_model
from xpu_llm.backends import cpu
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.backends.ops import RopeAppend
from xpu_llm.checkpoints.publishing import replacing
from xpu_llm.kv import CACHES
from xpu_llm.optimize import load_low_bit
from xpu_llm.runtime import pauses

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits")
load = AutoModelForCausalLM.load_low_bit
_CHANGES = ("replace", "link", "unlink", "rmdir", "fsync")


def model_with(low_bit, end):
    model = optimize_model(tiny(), low_bit)
    model.generation_config.eos_token_id = end
    return model


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def no_links(*paths):
    raise PermissionError


@pytest.mark.parametrize(
    ("sizes", "has_links"),
    [(("1GB", "1GB"), True), (("60KB", "99KB"), True), (("1GB", "99KB"), False)],
)
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(sizes, has_links, tmp_path, monkeypatch):
    """A copy of the folder before each change to it is what a kill there would leave."""
    old, new, folder = model_with("nf4", 1), model_with("fp4", 2), tmp_path / "model"
    old.save_low_bit(folder, max_shard_size=sizes[0])
    (folder / "tokenizer.json").write_text("{}")
    moments = []

    def copying_first(change):
        def changed(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return change(*args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        patch.setattr(os, "link", os.link if has_links else no_links)
        for name in _CHANGES:
            patch.setattr(os, name, copying_first(getattr(os, name)))
        new.save_low_bit(folder, max_shard_size=sizes[1])

    found = []
    for moment in moments:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(moment)
        found.append(loaded.generation_config.eos_token_id)
        expected = {1: old, 2: new}[found[-1]].state_dict()
        assert same_tensors(loaded.state_dict(), expected)
        assert same_tensors(load_low_bit(tiny(), moment).state_dict(), expected)
        new.save_low_bit(moment, max_shard_size=sizes[1])
        assert listing(moment) == listing(folder)
    assert [end for end, _ in itertools.groupby(found)] == [1, 2]


@linux_only
def test_a_real_kill_and_a_write_that_fails(tmp_path):
    model_with("nf4", 1).save_low_bit(tmp_path)
    before = listing(tmp_path)
    script = """
import os, resource, signal, sys, pytest, support, xpu_llm
model = xpu_llm.optimize_model(support.tiny(), "sym_int8")
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, -1))
with pytest.raises(OSError, match="disk full"):
    model.save_low_bit(sys.argv[1])
print(sorted(os.listdir(sys.argv[1])))
if (child := os.fork()) == 0:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    model.save_low_bit(sys.argv[1])
    os._exit(0)
assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGXFSZ
"""
    assert run_python("-c", script, tmp_path).strip() == str(sorted(before))
    assert all((tmp_path / name).read_bytes() == data for name, data in before.items())
    assert explain(load(tmp_path)).low_bit == "nf4"


def test_a_failed_flush_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    model_with("nf4", 1).save_low_bit(tmp_path)
    before = listing(tmp_path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        model_with("sym_int8", 2).save_low_bit(tmp_path)
    assert listing(tmp_path) == before


def test_saves_to_one_folder_take_turns(tmp_path):
    models = [model_with(low_bit, end) for end, low_bit in enumerate(["nf4", "fp4", "sym_int8"])]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: model.save_low_bit(tmp_path), models * 2))
    loaded = load(tmp_path)
    assert same_tensors(
        loaded.state_dict(), models[loaded.generation_config.eos_token_id].state_dict()
    )


def test_a_staged_checkpoint_is_as_open_as_its_folder(tmp_path):
    """After a kill, it is the one that others load."""
    with replacing(tmp_path / "model") as staging:
        assert staging.stat().st_mode == staging.parent.stat().st_mode
        model_with("nf4", 1).save_low_bit(tmp_path / "other")
        shutil.copytree(tmp_path / "other", staging, dirs_exist_ok=True)
    assert listing(tmp_path / "model") == listing(tmp_path / "other")


@linux_only
def test_saving_where_there_are_no_locks(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    model_with("nf4", 1).save_low_bit(tmp_path)
    assert explain(load(tmp_path)).low_bit == "nf4" and not list(tmp_path.glob(".*"))


def interrupt_at(monkeypatch, owner, name, count):
    """Ctrl-C comes with that call. Returns all the calls."""
    original, calls = getattr(owner, name), []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == count:
            signal.raise_signal(signal.SIGINT)
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    return calls


@pytest.mark.parametrize("kv_cache", ["normal", "fp8"])
def test_ctrl_c_in_a_slow_prefill_waits_for_one_layer_and_spares_the_cache(kv_cache, monkeypatch):
    monkeypatch.setattr(pauses, "perf_counter", itertools.count().__next__)
    model, ids = optimize_model(tiny(num_hidden_layers=4)), ids_of(1, 1500)
    caches = [CACHES[kv_cache]() for _ in range(2)]
    for cache in caches:
        model(ids[:, :40], **{CACHE: cache})
    expected = model(ids, **{CACHE: caches[0]}).logits
    calls = interrupt_at(monkeypatch, CpuPlan, "_launch", 8)
    with pytest.raises(KeyboardInterrupt):
        model(ids, **{CACHE: caches[1]})
    assert len(calls) == 8 and caches[1].get_seq_length() == 40
    assert all(count <= len(plan.ops) // 4 and step.tokens <= 512 for plan, _, count, step in calls)
    assert torch.equal(model(ids, **{CACHE: caches[1]}).logits, expected)


@pytest.mark.parametrize("layer_seconds, layers", [(0, [2, 4, 8]), (0.03, [2, 3, 3, 3, 3])])
def test_a_prefill_of_quick_layers_pauses_after_several(layer_seconds, layers, monkeypatch):
    model, ids = optimize_model(tiny(num_hidden_layers=16)), ids_of(1, 128)
    monkeypatch.setattr(pauses, "perf_counter", itertools.count().__next__)
    expected = model(ids).logits
    launch, appends = CpuPlan._launch, []

    def counted(plan, address, count, step):
        first = next(i for i in range(len(plan.ops)) if plan._encoder.op_address(i) == address)
        appends.append(sum(isinstance(op, RopeAppend) for op in plan.ops[first : first + count]))
        launch(plan, address, count, step)

    monkeypatch.setattr(CpuPlan, "_launch", counted)
    monkeypatch.setattr(pauses, "perf_counter", lambda: layer_seconds * sum(appends))
    assert torch.equal(model(ids).logits, expected)
    assert [count for count in appends if count] == [*layers, 2]


def test_ctrl_c_in_a_large_weight_leaves_the_model_as_it_was(monkeypatch):
    model = tiny(intermediate_size=20_000, num_hidden_layers=1)
    before = dequantized(model)
    calls = interrupt_at(monkeypatch, cpu, "search", 7)
    with pytest.raises(KeyboardInterrupt):
        optimize_model(model)
    assert len(calls) == 7 and same_tensors(dequantized(model), before)
    assert explain(model).backend is None


@linux_only
def test_the_model_works_after_running_out_of_memory():
    script = """
import resource, torch, support, xpu_llm
torch.set_grad_enabled(False)
sizes = {"intermediate_size": 8192, "vocab_size": 4096}
model, floats = xpu_llm.optimize_model(support.tiny(**sizes)), support.tiny(**sizes)
ids = support.ids_of(2, 600)
expected, plain = model(ids).logits, floats(ids[:, :9]).logits

def fails_with(spare, work):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, -1))
    try:
        work()
    except (MemoryError, RuntimeError) as error:
        assert isinstance(error, MemoryError) or "allocate memory" in str(error), error
        return True
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    return False

failures = 0
for megabytes in range(1, 80, 3):
    failures += fails_with(megabytes << 20, lambda: model(ids))
    assert torch.equal(model(ids).logits, expected) and xpu_llm.explain(model).fused
assert 3 < failures < 27, failures
assert fails_with(1 << 20, lambda: xpu_llm.optimize_model(floats))
assert torch.equal(floats(ids[:, :9]).logits, plain)
"""
    # Or the allocator would serve the calls from what earlier ones gave back.
    run_python("-c", script, MALLOC_MMAP_THRESHOLD_="65536")


def test_a_lack_of_memory_does_not_cost_the_fused_tier(monkeypatch):
    model = optimize_model(tiny()).half()

    def refuse(*args):
        return torch.empty(1 << 60, dtype=torch.uint8)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="allocate memory"):
        patch.setattr(CpuPlan, "allocate", refuse)
        model(ids_of(1, 3))
    assert explain(model).fused


@pytest.mark.parametrize("work", ["forward", "search"])
def test_native_calls_release_the_gil(work, monkeypatch):
    """With so long a switch interval, the other thread runs only when the lock is let go."""
    model, ticks, seen = optimize_model(tiny(intermediate_size=4096)), [0], []
    extension, name = cpu._extension(), {"forward": "run"}.get(work, work)
    native, done = getattr(extension, name), threading.Event()

    def watched(*args):
        before = ticks[0]
        native(*args)
        seen.append(ticks[0] > before)

    def tick():
        while not done.wait(1e-4):
            ticks[0] += 1

    monkeypatch.setattr(extension, name, watched)
    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(1000)
    thread.start()
    try:
        for _ in range(50):
            model(ids_of(1, 512)) if work == "forward" else optimize_model(
                torch.nn.Linear(512, 512)
            )
            if any(seen):
                break
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert any(seen)


@linux_only
def test_memory_grows_linearly_with_the_prompt():
    script = """
import re, torch, support, xpu_llm
torch.set_grad_enabled(False)
model = xpu_llm.optimize_model(support.tiny(max_position_embeddings=8192))

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

for length in (64, 2048, 4096, 8192):
    ids, mask = support.left_padded([length, length - 9])
    open("/proc/self/clear_refs", "w").write("5")
    before = kilobytes("VmRSS")
    support.greedy(model, ids, 2, attention_mask=mask)
    print(kilobytes("VmHWM") - before)
"""
    _, *peaks = map(int, run_python("-c", script, MALLOC_MMAP_THRESHOLD_="65536").split())
    assert peaks[1] < 2.3 * peaks[0] and peaks[2] < 2.3 * peaks[1] and peaks[2] < 48 << 10
