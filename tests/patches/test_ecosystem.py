"""Transformers' own entry points, accelerate and torch.compile, on optimized models."""

import threading
from pathlib import Path

import accelerate
import pytest
import torch
import transformers

from support import EXACT, ROUNDED, error, greedy, ids_of, pair, same_tensors, tiny
from xpu_llm import AutoModelForCausalLM, LowBitConfig, SlowPathWarning, explain, optimize_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
IDS = ids_of(2, 7)
stock_load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def pipeline():
    options = {"quantization_config": LowBitConfig("SYM_INT4", kv_cache="int8")}
    return transformers.pipeline("text-generation", NAME, model_kwargs=options, do_sample=False)


def test_a_pipeline_that_loads_by_name(pipeline, runs):
    assert "Paris" in pipeline(CHAT, max_new_tokens=9)[0]["generated_text"][-1]["content"]
    told = explain(pipeline.model)
    assert (told.low_bit, told.kv_cache) == ("sym_int4", "int8") and len(runs.fused) >= 8


def test_the_memory_footprint_of_a_real_model(pipeline):
    assert pipeline.model.get_memory_footprint() == pytest.approx(90e6, rel=0.02)
    assert pipeline.model.num_parameters() == 134_515_008


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_sizes_count_packed_bytes(family):
    model = optimize_model(tiny(family, tie_word_embeddings=True))
    size, buffers = explain(model).weight_bytes, sum(each.nbytes for each in model.buffers())
    assert model.get_memory_footprint() == size + buffers
    assert model.get_memory_footprint(return_buffers=False) == size
    assert model.model.get_memory_footprint(return_buffers=False) == size
    assert sum(each.nbytes for each in model.parameters()) == size
    assert model.num_parameters() == tiny(family, tie_word_embeddings=True).num_parameters()


def test_a_pipeline_around_a_model_and_in_batches(pipeline, runs):
    own = transformers.pipeline("text-generation", pipeline.model, tokenizer=pipeline.tokenizer)
    prompts = ["The capital of France is", "One, two, three, four, five, six,"]
    first, second = own(prompts, batch_size=2, max_new_tokens=3, do_sample=False)
    assert "Paris" in first[0]["generated_text"] and "seven" in second[0]["generated_text"]
    assert len(runs.fused) >= 3


def test_a_streamer_on_another_thread(pipeline, runs):
    tokenizer = pipeline.tokenizer
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    options = {**inputs, "max_new_tokens": 9, "do_sample": False}
    thread = threading.Thread(
        target=pipeline.model.generate, kwargs=options | {"streamer": streamer}
    )
    thread.start()
    streamed = "".join(streamer)
    thread.join()
    tokens = pipeline.model.generate(**options)[0, inputs["input_ids"].shape[1] :]
    assert streamed == tokenizer.decode(tokens) and len(runs.fused) >= 2 * len(tokens)


def test_stock_loading_and_saving(tmp_path):
    tiny().save_pretrained(tmp_path / "floats")
    config = LowBitConfig("nf4", modules_to_not_convert=["lm_head"])
    expected = optimize_model(tiny(), "nf4", modules_to_not_convert=["lm_head"])
    for load in (stock_load, AutoModelForCausalLM.from_pretrained):
        model = load(tmp_path / "floats", quantization_config=config)
        model.save_pretrained(tmp_path / "saved")
        for each in (model, stock_load(tmp_path / "saved")):
            assert torch.equal(each(IDS).logits, expected(IDS).logits) and explain(each).fused


def test_a_mistyped_quantization_config(tmp_path):
    with pytest.raises(TypeError, match="no lowbit"):
        LowBitConfig(lowbit="nf4")
    with pytest.raises(ValueError, match="Unknown low-bit format"):
        LowBitConfig("int3")
    tiny().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="LowBitConfig"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config={"bits": 4})


ON_DISK = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
ON_DISK |= {"model.norm": "disk", "model.rotary_emb": "cpu", "lm_head": "cpu"}


def is_in_a_file(tensor, folder):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if str(folder) in line)
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


@pytest.mark.parametrize("source", ["floats", "saved"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"device_map": ON_DISK}),
        ("mixtral", {"device_map": ON_DISK}),
        ("llama", {"device_map": "auto", "max_memory": {"cpu": "70KB"}}),
    ],
)
def test_disk_offload_stays_fused(family, options, source, tmp_path, runs):
    stock, disk = tiny(family, tie_word_embeddings=True), tmp_path / "disk"
    stock.save_pretrained(tmp_path / "floats")
    expected = optimize_model(stock)
    expected.save_low_bit(tmp_path / "saved")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / source, load_in_4bit=True, offload_folder=disk, **options
    )
    runs.clear()
    assert torch.equal(model(IDS).logits, expected(IDS).logits) and len(runs.fused) == 2
    assert all(is_in_a_file(each, disk) for each in model.model.layers[1].parameters())
    assert not is_in_a_file(model.model.embed_tokens.weight, disk) or "max_memory" in options
    assert any(str(disk) in note for note in explain(model).notes) and not any(disk.iterdir())
    model.save_low_bit(tmp_path / "saved")
    assert same_tensors(stock_load(tmp_path / "saved").state_dict(), expected.state_dict())


OFFLOADS = {
    "cpu_offload": lambda model, folder: accelerate.cpu_offload(model, "cpu"),
    "disk_offload": lambda model, folder: accelerate.disk_offload(model, folder, "cpu"),
    "dispatch_model": lambda model, to: accelerate.dispatch_model(model, ON_DISK, offload_dir=to),
}


@pytest.mark.parametrize("offload", OFFLOADS.values(), ids=OFFLOADS)
@pytest.mark.parametrize(
    ("family", "low_bit"), [("llama", "sym_int4"), ("llama", "fp16"), ("mixtral", "fp8")]
)
@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
def test_accelerates_own_offload(offload, family, low_bit, tmp_path, runs):
    model = optimize_model(tiny(family, tie_word_embeddings=True), low_bit)
    before, state = model(IDS).logits, model.state_dict()
    offload(model, tmp_path / "disk")
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    with pytest.warns(SlowPathWarning, match="offloaded"):
        assert error(model(IDS).logits, before) < ROUNDED
    assert runs.backends == {"cpu"} and not explain(model).fused
    model.save_low_bit(tmp_path / "saved")
    assert same_tensors(stock_load(tmp_path / "saved").state_dict(), state)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(model(IDS).logits, before)


@pytest.fixture
def compile():
    torch.compiler.reset()
    with pytest.warns(SlowPathWarning, match=r"torch\.compile"):
        yield lambda target, backend="aot_eager": torch.compile(
            target, fullgraph=True, backend=backend
        )


@pytest.mark.parametrize(
    ("family", "low_bit", "compiler"),
    [
        ("llama", "sym_int4", "inductor"),
        ("gpt2", "nf4", "aot_eager"),
        ("mixtral", "fp16", "aot_eager"),
    ],
)
def test_compile(family, low_bit, compiler, compile, runs):
    model = optimize_model(tiny(family), low_bit)
    expected = model(IDS).logits
    runs.clear()
    assert error(compile(model, compiler)(IDS).logits, expected) < EXACT
    assert runs.backends == {"cpu"} and not runs.fused
    assert torch.equal(model(IDS).logits, expected) and runs.fused


@pytest.mark.parametrize(
    ("kv_cache", "options"), [("fp8", {}), ("auto", {"cache_implementation": "static"})]
)
def test_generate_with_a_compiled_forward(kv_cache, options, compile):
    model = optimize_model(tiny(), "fp16", kv_cache=kv_cache)
    expected = greedy(model, IDS, 4)
    model.forward = compile(model.forward)
    assert torch.equal(greedy(model, IDS, 4, **options), expected)


@pytest.mark.grad
def test_compiled_gradients(compile):
    ours, stock = pair(tiny(), "fp16")
    compile(ours)(IDS, labels=IDS).loss.backward()
    stock(IDS, labels=IDS).loss.backward()
    actual, expected = (each.model.layers[0].input_layernorm.weight.grad for each in (ours, stock))
    assert error(actual, expected) < EXACT


def test_the_fakes_match_the_ops():
    m = optimize_model(torch.nn.Linear(40, 7)).weight.matrix
    for name, first in {
        "multiply": torch.randn(2, 3, 40),
        "lookup": IDS % 7,
        "decode": torch.half,
    }.items():
        arguments = first, m.data, m.format.name, m.rows, m.columns, m.backend
        report = torch.library.opcheck(getattr(torch.ops.xpu_llm, name), arguments)
        assert set(report.values()) == {"SUCCESS"}
