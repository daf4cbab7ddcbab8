"""The `xpu` path, on simulated devices. Nothing here runs on an Intel GPU."""

import json
import math
import re
import struct

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from census import tiny_model
from support import (
    CACHE,
    EXACT,
    FAMILIES,
    ROUNDED,
    VOCABULARY,
    cache_of,
    error,
    greedy,
    ids_of,
    left_padded,
    needs_sycl,
    pair,
    tiny,
)
from support.native_models import tiny_phi3small, tiny_qwen
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, explain, kv, optimize_model
from xpu_llm.backends import boundary, get_backend
from xpu_llm.backends.sycl.kernels import KernelSet
from xpu_llm.kv import CACHES, DynamicFp8Cache
from xpu_llm.loading.quantizer import LowBitQuantizer
from xpu_llm.patches import building

pytestmark = [needs_sycl, needs_simulation]
IDS = ids_of(2, 9)
A770_ALLOCATION_LIMIT = 4e9


@pytest.fixture(autouse=True)
def xpu(monkeypatch):
    return SimulatedXpu(monkeypatch)


def test_the_simulation_is_as_strict_as_a_gpu(xpu):
    x = torch.ones(3, device="xpu")
    for other in ("cpu", "xpu:1"):
        with pytest.raises(RuntimeError, match=r"mixes|same device"):
            x + torch.ones(3, device=other)
    assert xpu.host_reads == 0
    assert (x[0].item(), x.tolist(), x.cpu().sum()) == (1, [1, 1, 1], 3)
    assert xpu.host_reads == 3


@pytest.mark.parametrize("host", ["cpu", "disk"])
@pytest.mark.parametrize("tied", [False, True])
def test_offload_beside_a_gpu(host, tied, tmp_path, xpu, monkeypatch):
    monkeypatch.setattr("accelerate.utils.modeling.is_xpu_available", lambda: True)
    places = {"model.embed_tokens": "xpu:0", "model.layers.0": "xpu:0", "model.layers.1": host}
    places |= {"model.norm": host, "model.rotary_emb": host, "lm_head": host}
    stock = tiny(tie_word_embeddings=tied)
    with pytest.warns(SlowPathWarning, match="offloaded"):
        model = _loaded(stock, tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    expected, held = optimize_model(stock), []
    for _ in range(2):
        assert error(model(IDS.to("xpu")).logits.cpu(), expected(IDS).logits) < ROUNDED
        held.append(xpu.baseline())
    assert held[0] == held[1]
    assert model.model.layers[1].mlp.up_proj.weight.is_meta and explain(model).backend == "sycl"
    assert greedy(model, IDS.to("xpu"), 3).shape == (2, 12)
    model.save_low_bit(tmp_path / "saved")
    assert torch.equal(
        AutoModelForCausalLM.load_low_bit(tmp_path / "saved")(IDS).logits, expected(IDS).logits
    )


@pytest.mark.parametrize(
    ("model_type", "options"), [("llama", {}), ("qwen", {"kv_cache": "int8", "backend": "torch"})]
)
def test_a_model_on_two_cards_is_fused_on_each(model_type, options, tmp_path, runs, monkeypatch):
    monkeypatch.setattr("accelerate.utils.modeling.is_xpu_available", lambda: True)
    stock = (tiny_qwen if model_type == "qwen" else tiny)(num_hidden_layers=4)
    first = re.compile(r"embed_tokens|wte|rotary_emb|\.[01]$")
    names = [name for name, _ in stock.named_modules() if name.count(".") == 2]
    names += [f"{stock.base_model_prefix}.{name}" for name, _ in stock.base_model.named_children()]
    names = [name for name in names if not name.endswith((".layers", ".h"))] + ["lm_head"]
    places = {name: "xpu:0" if first.search(name) else "xpu:1" for name in names}
    model = _loaded(stock, tmp_path, device_map=places, load_in_low_bit="sym_int4", **options)
    expected, (ids, mask) = optimize_model(stock, "sym_int4", **options), left_padded([20, 7])
    assert explain(model).fused

    output = model(ids.to("xpu"), mask.to("xpu"))
    assert error(output.logits.cpu()[mask > 0], expected(ids, mask).logits[mask > 0]) < ROUNDED
    assert [layer.pages.keys.device.index for layer in cache_of(output).layers] == [0, 0, 1, 1]
    runs.clear()
    step = model(ids[:, :1].to("xpu"), **{CACHE: cache_of(output)})
    assert runs.fused == [options.get("backend", "sycl")] * 2
    assert step.logits.device == torch.device("xpu:0")
    for beams in (1, 2):
        found = greedy(model, ids.to("xpu"), 4, attention_mask=mask.to("xpu"), num_beams=beams)
        assert (
            found.tolist()
            == greedy(expected, ids, 4, attention_mask=mask, num_beams=beams).tolist()
        )


def test_a_draft_moves_with_its_model(tmp_path):
    model = _loaded(tiny(), tmp_path, speculative=True).half().to("xpu")
    assert (model.draft_model.device.type, model.draft_model.dtype) == ("xpu", torch.float16)


def _loaded(model, folder, **options):
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, **options)


WAYS = {
    "optimize_then_move": lambda model, to, _: optimize_model(model).to(to),
    "move_then_optimize": lambda model, to, _: optimize_model(model.to(to)),
    "device_map": lambda model, to, folder: _loaded(model, folder, device_map=to),
    "low_bit_checkpoint": lambda model, to, folder: _loaded(
        optimize_model(model), folder, device_map=to
    ),
    "named_backend": lambda model, to, _: optimize_model(model.to(to), backend="sycl"),
    "from_another_gpu": lambda model, to, _: optimize_model(model.to("xpu:1")).to(to),
}


@pytest.mark.parametrize(
    ("way", "device"), [*((way, "xpu") for way in WAYS), ("device_map", "xpu:1")]
)
def test_ways_onto_the_device(way, device, tmp_path, xpu, runs):
    expected = pair(tiny(), "auto")[1](IDS).logits
    model, ids = WAYS[way](tiny(), device, tmp_path), IDS.to(device)
    assert explain(model).fused and explain(model).backend == "sycl"
    runs.clear(), xpu.reset()
    logits = model(ids).logits
    assert logits.device == model.device == ids.device and runs.fused == ["sycl"]
    assert set(xpu.streams_asked_of) == {ids.device}
    assert error(logits.cpu(), expected) < ROUNDED
    assert error(model.cpu()(IDS).logits, expected) < ROUNDED


@pytest.mark.parametrize("family", [*FAMILIES, "mistral"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kv_cache", ["normal", "fp8"])
def test_prefill_and_decode_match_stock(family, dtype, kv_cache, runs):
    ours, stock = pair(tiny(family), "sym_int4")
    ids, mask = left_padded([50, 71])

    def logits(model, device):
        options = {CACHE: CACHES[kv_cache]()}
        model(ids[:, :-1].to(device), attention_mask=mask[:, :-1].to(device), **options)
        return model(ids[:, -1:].to(device), attention_mask=mask.to(device), **options).logits.cpu()

    exact = logits(stock, "cpu")
    runs.clear()
    actual = logits(ours.to(dtype).to("xpu"), "xpu")
    assert actual.dtype == dtype and runs.backends == {"sycl"}
    assert error(actual, exact) < ROUNDED + error(logits(stock.to(dtype), "cpu"), exact)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_generate(options, runs):
    ours, stock = pair(tiny())
    ids = ids_of(1, 4).repeat(1, 3)
    actual = greedy(ours.to("xpu"), ids.to("xpu"), **options)
    assert "sycl" in runs.fused and torch.equal(actual.cpu(), greedy(stock, ids, **options))


@pytest.mark.parametrize(
    "family",
    ["opt", "gpt2", "bloom", "gemma3_text", "qwen2_moe", "gpt_oss", "qwen", "phi3small"],
)
def test_other_families_decode_without_a_wait(family, xpu, runs):
    bundled = {"qwen": tiny_qwen, "phi3small": tiny_phi3small}
    ours, stock = pair(bundled[family]() if family in bundled else tiny_model(family))
    # Transformers would ask the driver which of its own loops over experts to use.
    ours.config._experts_implementation = "eager"
    ids, mask = left_padded([50, 72])
    ids = ids % 80

    def last_logits(model, device):
        on_device, shown, past = ids.to(device), mask.to(device), {}
        for begin, end in ((0, 70), (70, 71), (71, 72)):
            runs.clear(), xpu.reset()
            output = model(on_device[:, begin:end], attention_mask=shown[:, :end], **past)
            past = {CACHE: cache_of(output)}
        return output.logits

    expected, actual = last_logits(stock, "cpu"), last_logits(ours.to("xpu"), "xpu")
    assert set(runs.fused) == {"sycl"} and xpu.host_reads == 0
    assert error(actual.cpu(), expected) < EXACT


def test_a_batch_gets_8_bits_only_if_memory_forces_it(monkeypatch):
    model, ids = optimize_model(tiny()).to("xpu"), ids_of(8, 20).to("xpu")
    options = {"max_new_tokens": 1, "return_dict_in_generate": True}
    needed = 8 * 20 * 2 * 2 * 32 * 4
    for call in (lambda: model(ids), lambda: model.generate(ids, **options)):
        monkeypatch.setattr(kv, "free_bytes", lambda device: needed)
        assert type(cache_of(call())) is CACHES["normal"]
        monkeypatch.setattr(kv, "free_bytes", lambda device: needed - 1)
        with pytest.warns(UserWarning, match="int8"):
            assert type(cache_of(call())) is CACHES["int8"]


@pytest.mark.parametrize("way", ["move", "device_map"])
def test_cpu_embedding(way, tmp_path, runs):
    expected = pair(tiny(), "auto")[1](IDS).logits
    if way == "move":
        model = optimize_model(tiny(), cpu_embedding=True).half().to("xpu")
    else:
        model = _loaded(tiny(), tmp_path, cpu_embedding=True, device_map="xpu")
    assert model.get_input_embeddings().weight.packed.is_cpu and model.device.type == "xpu"
    assert error(model(IDS.to("xpu")).logits.cpu(), expected) < ROUNDED
    runs.clear()
    greedy(model, IDS.to("xpu"), 3)
    assert runs.fused == ["sycl"] * 3


def test_saving_from_the_device(tmp_path):
    model = optimize_model(tiny(tie_word_embeddings=True))
    expected = model(IDS).logits
    model.to("xpu").save_low_bit(tmp_path)
    assert torch.equal(AutoModelForCausalLM.load_low_bit(tmp_path)(IDS).logits, expected)


def test_loading_never_holds_the_float_model(tmp_path, xpu):
    model = tiny(num_hidden_layers=24)
    options = {"device_map": "xpu", "load_in_low_bit": "sym_int4"}
    _loaded(tiny(), tmp_path / "so that the self-test is done", **options)
    floats, before = explain(model).weight_bytes, xpu.baseline()
    _loaded(model, tmp_path / "model", optimize_llm=False, **options)
    assert floats / 8 < xpu.peak_bytes - before < floats / 3


def test_prefill_memory_grows_linearly(xpu):
    model, peaks = optimize_model(tiny()).to("xpu"), []
    for length in (100, 2048, 4096, 8192):
        before = xpu.baseline()
        model(ids_of(1, length).to("xpu"), logits_to_keep=1)
        peaks.append(xpu.peak_bytes - before)
    assert peaks[3] < 2.2 * peaks[2] < 2.2**2 * peaks[1]


def _write_hollow_checkpoint(config, folder):
    """Weights of the right shapes, in a sparse file that takes no disk."""
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    header, end = {}, 0
    for name, tensor in state.items():
        start, end = end, end + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    config.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def test_no_allocation_for_an_8b_model_passes_the_a770_limit(tmp_path, xpu, monkeypatch):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    _write_hollow_checkpoint(transformers.LlamaConfig(dtype="bfloat16", **sizes), tmp_path)
    quantize = LowBitQuantizer.quantize

    class Enough(BaseException):
        pass

    def until_the_largest_tensor(self, model, name, tensor):
        quantize(self, model, name, tensor)
        if len(tensor) == sizes["vocab_size"]:
            raise Enough

    monkeypatch.setattr(LowBitQuantizer, "quantize", until_the_largest_tensor)
    with pytest.raises(Enough):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, device_map="xpu")
    assert 1e9 < xpu.largest_allocation < A770_ALLOCATION_LIMIT


@pytest.mark.parametrize("kv_cache", ["normal", "fp8"])
@pytest.mark.parametrize("context", [10, 300], ids=["whole", "split_keys"])
@pytest.mark.parametrize("batch", [1, 8])
def test_a_decode_step_is_one_call_that_never_waits(kv_cache, context, batch, xpu, monkeypatch):
    model = (
        optimize_model(tiny(num_hidden_layers=3), "sym_int4", kv_cache=kv_cache).half().to("xpu")
    )
    kernels = xpu.kernels()
    monkeypatch.setattr(kernels, "sub_groups", 4096)
    ids = ids_of(batch, context + 2).to("xpu")
    cache = cache_of(model(ids[:, :context]))
    for length in (context + 1, context + 2):
        options = {"attention_mask": torch.ones_like(ids[:, :length]), CACHE: cache}
        options["position_ids"] = torch.full_like(ids[:, :1], length - 1)
        xpu.reset()
        before = kernels.launches
        model(ids[:, length - 1 : length], **options)
    assert xpu.host_reads == 0 and xpu.launcher_calls == ["run"]
    # Beside the layers: the embedding, the rope table, the last norm and the head.
    assert kernels.launches - before == 3 * 6 + 4


def test_a_bad_id_is_clamped_and_raised_at_the_next_call():
    model = optimize_model(tiny()).to("xpu")
    good, bad = (torch.tensor([[token]], device="xpu") for token in (5, VOCABULARY))
    assert model(bad).logits.isnan().all()
    with pytest.raises(IndexError, match=f"{VOCABULARY} is outside"):
        model(good)
    assert model(good).logits.isfinite().all()
    for beams in (1, 2):
        with pytest.raises(IndexError, match=f"{VOCABULARY} is outside"):
            greedy(model, bad, 1, num_beams=beams)


@pytest.fixture
def fake_model(monkeypatch):
    """A model of fake tensors on xpu:0. Its launches are recorded, as they have no memory."""
    model, launched = optimize_model(tiny()).half(), []
    get_backend("auto", torch.device("xpu:0"))
    monkeypatch.setattr(boundary.checks, "address_of", lambda tensor: 64)
    monkeypatch.setattr(KernelSet, "_submit", lambda self, name, *_: launched.append(name))
    # These two read values.
    monkeypatch.setattr(building, "check_decoder", lambda *_: (CausalLMOutputWithPast,) * 2)
    monkeypatch.setattr("xpu_llm.runtime.runner.check_ids", lambda *_: None)
    # PyTorch has only the math version of SDPA for a device that it was not built for.
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **kwargs: torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[
            0
        ],
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
        yield model.to("xpu:0"), launched


def test_fake_tensors_run_prefill_and_decode(fake_model):
    model, launched = fake_model
    ids = torch.zeros(1, 100, dtype=torch.int64, device="xpu:0")
    prefill = model(ids)
    assert {"run", "decode"} <= set(launched)
    launched.clear()
    logits = model(ids[:, :1], **{CACHE: cache_of(prefill)}).logits
    assert launched == ["run"]
    assert (logits.device, logits.shape) == (torch.device("xpu:0"), (1, 1, VOCABULARY))


def test_a_host_tensor_never_reaches_a_kernel(fake_model):
    model, launched = fake_model
    cache = DynamicFp8Cache()
    for layer in range(2):
        cache.update(torch.zeros(1, 2, 3, 16), torch.zeros(1, 2, 3, 16), layer)
    with pytest.raises(ValueError, match=r"on cpu, where they need .* on xpu:0"):
        model(torch.zeros(1, 1, dtype=torch.int64, device="xpu:0"), **{CACHE: cache})
    assert not launched


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9}], ids=str)
def test_generate_waits_for_the_device_once_a_token(options, xpu):
    model, reads = optimize_model(tiny()).to("xpu"), []
    ids, mask = (each.to("xpu") for each in left_padded([3, 5]))
    for new_tokens in (4, 4, 14):
        xpu.reset()
        model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **options)
        reads.append(xpu.host_reads)
    assert reads[2] - reads[1] == 10


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("keeps_cache", [False, True])
def test_the_next_step_is_queued_before_a_token_is_read(family, keeps_cache, xpu, runs):
    ours, stock = pair(tiny_model(family))
    ids, events = IDS[:1] % 80, []
    expected = greedy(stock, ids, 9, eos_token_id=None, pad_token_id=0)[0, ids.shape[1] :].tolist()
    count = expected.index(expected[5]) + 1

    class Streamer(transformers.generation.BaseStreamer):
        def put(self, tokens):
            events.append((len(runs.fused), xpu.host_reads))

        def end(self):
            pass

    ours.to("xpu")(ids.to("xpu"))
    options = {"eos_token_id": expected[5], "pad_token_id": 0, "streamer": Streamer()}
    runs.clear()
    output = greedy(ours, ids.to("xpu"), 9, return_dict_in_generate=keeps_cache, **options)
    tokens = output.sequences if keeps_cache else output
    assert tokens[0, ids.shape[1] :].tolist() == expected[:count] and count > 2
    # Recurrent state cannot be taken back, so a cache that is kept gets no step too many.
    ahead = family == "llama" or not keeps_cache
    steps, reads = torch.tensor(events[1:]).T
    assert steps.tolist() == list(range(1 + ahead, count + 1 + ahead)) and reads.diff().eq(1).all()
    if keeps_cache:
        assert cache_of(output).get_seq_length() == tokens.shape[1] - 1


def test_a_queued_step_runs_again_if_the_streamer_changes_the_model(xpu):
    def steered(model, device):
        class Streamer(transformers.generation.BaseStreamer):
            count = 0

            def put(self, tokens):
                self.count += 1
                if self.count == 3:
                    model.model.norm.weight.data = -model.model.norm.weight

            def end(self):
                pass

        return greedy(model.to(device), IDS[:1].to(device), 6, streamer=Streamer()).tolist()

    ours, stock = pair(tiny())
    assert steered(ours, "xpu") == steered(stock, "cpu")
