"""`xpu-llm fit`, against the models and caches that it foretells."""

import json
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from census import tiny_model
from support import DATA, cache_of, ids_of, needs_sycl, tiny
from support.cli import command, saved
from support.gguf_writer import converted, encoded
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import AutoModelForCausalLM, explain, optimize_model
from xpu_llm.cli.model import ModelOptions
from xpu_llm.quant.host_experts import routed_experts

TOKENS = 700
_MODELS = {
    "tied": {"tie_word_embeddings": True},
    "experts": {"model_type": "mixtral", "num_local_experts": 4},
    "sliding": {"model_type": "gemma2", "head_dim": 32, "sliding_window": 16},
}


def told(model, *options):
    done = command("fit", model, "--json", *options)
    assert done.status == 0, done.err
    return json.loads(done.out)


def config_alone(source, folder):
    folder.mkdir()
    for path in source.glob("*config.json"):
        shutil.copy(path, folder)
    return folder


@pytest.mark.parametrize(
    ("name", "low_bit", "kv_cache"),
    [("tied", "sym_int4", "normal"), ("experts", "q6_k", "int8"), ("sliding", "none", "fp8")],
)
def test_a_float_model_to_the_byte(name, low_bit, kv_cache, tmp_path):
    model = tiny(**_MODELS[name]).bfloat16()
    model.save_pretrained(tmp_path / "float")
    options = "--context", TOKENS, "--kv-cache", kv_cache
    report = told(config_alone(tmp_path / "float", tmp_path / "a"), *options)
    optimize_model(model, None if low_bit == "none" else low_bit, kv_cache=kv_cache)
    size, cache = explain(model).weight_bytes, cache_of(model(ids_of(1, TOKENS), use_cache=True))
    assert report["weight_bytes"][low_bit] == size and not report["notes"]
    assert report["cache_bytes"] == {str(TOKENS): cache.nbytes}

    model.save_low_bit(tmp_path / "ours")
    report = told(config_alone(tmp_path / "ours", tmp_path / "b"))
    assert report["weight_bytes"] == {"as stored": size} and report["kv_cache"] == kv_cache


@pytest.mark.parametrize(
    "kind",
    [
        "deepseek_v3",
        "kimi_linear",
        "nemotron_h",
        "falcon_h1",
        "lfm2",
        "gemma4_text",
        "gemma3n_text",
    ],
)
@pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
def test_every_kind_of_state_to_the_byte(kind, tmp_path):
    model = tiny_model(kind, max_position_embeddings=2048, num_hidden_layers=4).bfloat16()
    model.config.save_pretrained(tmp_path)
    options = "--context", TOKENS, "--kv-cache", "int8", "--dtype", "bfloat16"
    report = told(tmp_path, *options)
    output = optimize_model(model, None, kv_cache="int8")(ids_of(1, TOKENS) % 80, use_cache=True)
    assert report["cache_bytes"] == {str(TOKENS): cache_of(output).nbytes} and not report["notes"]


@needs_sycl
@needs_simulation
def test_experts_go_to_the_host_as_it_shows(tmp_path, monkeypatch):
    model = tiny("mixtral", num_hidden_layers=4, num_local_experts=4)
    saved(tmp_path, optimize_model(model, "fp8"))
    layer = sum(each.nbytes for each in model.model.layers[0].mlp.experts.parameters())
    whole = told(tmp_path, "--context", 64, "--gpu-memory", 1)["splits"]["as stored"]["64"]
    assert whole["host_layers"] == 0 and not told(tmp_path)["splits"]
    memory = "--gpu-memory", f"{(whole['gpu_bytes'] - 2.5 * layer) / 0.9e9:.9f}"
    assert told(tmp_path, "--context", 64, *memory)["splits"]["as stored"]["64"] == {
        "host_layers": 3,
        "host_bytes": 3 * layer,
        "gpu_bytes": whole["gpu_bytes"] - 3 * layer,
    }
    text = command("fit", tmp_path, "--context", 64, 2048, *memory).out
    assert text.splitlines()[-3].split() == ["as", "stored", "3:", "0.5", "MB", "4:", "0.7", "MB*"]

    SimulatedXpu(monkeypatch)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    models, load = [], ModelOptions.load
    monkeypatch.setattr(ModelOptions, "load", lambda self: models.append(load(self)) or models[0])
    options = "--max-model-len", 64, "--max-new-tokens", 3, "--backend", "torch"
    done = command("generate", tmp_path, "w5", *options, *memory)
    assert done.status == 0 and "3 of 4 layers' experts" in done.err and " fused," in done.err
    places = [each.down_proj.device.type for each in routed_experts(models[0][0]).values()]
    assert places == ["xpu", "cpu", "cpu", "cpu"]


@needs_sycl
@needs_simulation
def test_a_gguf_files_experts_go_to_the_host(tmp_path, monkeypatch):
    contents = converted(tiny(intermediate_size=64), Type.Q8_0)
    for name in [each for each in contents.tensors if each.endswith("ffn_up.weight")]:
        contents.add_floats(name.replace("up", "gate_inp"), torch.randn(4, 96))
        for part, shape in {"up": (64, 96), "gate": (64, 96), "down": (96, 64)}.items():
            del contents.tensors[name.replace("up", part)]
            stack = encoded(torch.randn(4, *shape) / 8, Type.Q8_0)
            contents.tensors[name.replace("up", f"{part}_exps")] = stack, Type.Q8_0
    path = contents.update({"*.expert_count": 4, "*.expert_used_count": 2}).write(tmp_path / "a")
    whole = told(path, "--context", 64, "--gpu-memory", 1)["splits"]["as stored"]["64"]
    SimulatedXpu(monkeypatch)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    options = {"gpu_memory": (whole["gpu_bytes"] - 100) / 0.9e9, "max_model_len": 64}
    tokenizer = str(saved(tmp_path / "words", tiny()))
    model, _ = ModelOptions(str(path), backend="torch", tokenizer=tokenizer, **options).load()
    assert [each.down_proj.device.type for each in routed_experts(model).values()] == ["xpu", "cpu"]
    assert "--tokenizer" in command("generate", path, "w5", "--device=cpu").failure


def test_the_memory_of_a_gpu_is_checked(tmp_path):
    for text in ("0", "0.0", "-1", "12GB", "nan"):
        assert "GB above 0" in command("fit", tmp_path, f"--gpu-memory={text}").failure
    assert "for a GPU" in command("fit", tmp_path, "--gpu-memory", 12, "--device", "cpu").failure


def test_a_gguf_file_to_the_byte(tmp_path):
    model = tiny(intermediate_size=64, tie_word_embeddings=True)
    path = converted(model, Type.Q4_0, attn_v=Type.Q8_0, ffn_up=Type.F16).write(tmp_path / "a")
    model, _ = AutoModelForCausalLM.from_gguf(path)
    assert told(path)["weight_bytes"] == {"as stored": explain(model).weight_bytes}


@pytest.mark.parametrize(
    "source",
    [
        *(f"imported/{each}" for each in ("autoawq", "gptqmodel_v2", "transformers_fp8")),
        "imported/modelopt_fp8",
        *(f"imported/models/{each}" for each in ("gpt_oss", "autoround_nvfp4", "bitsandbytes_nf4")),
        *("imported/compressed_int4", "imported/compressed_int8", "ipex_llm_checkpoints/llama"),
    ],
)
def test_the_checkpoint_of_another_tool_within_a_tenth(source, tmp_path):
    path = config_alone(DATA / source, tmp_path / "a") / "config.json"
    if source.endswith("transformers_fp8"):
        # Only its down_proj is quantized, and its config does not say so.
        config = json.loads(path.read_text())
        config["quantization_config"]["modules_to_not_convert"] = ["self_attn", "[gu]*_proj"]
        path.write_text(json.dumps(config))
    report = told(path.parent)
    size = explain(AutoModelForCausalLM.from_pretrained(DATA / source)).weight_bytes
    assert report["weight_bytes"]["as stored"] == pytest.approx(size, rel=0.1)
    assert "estimate" in report["notes"][0]


def test_a_method_that_would_not_load_is_refused(tmp_path):
    config = tiny().config
    config.quantization_config = {"quant_method": "gptq", "bits": 5, "group_size": 32}
    config.save_pretrained(tmp_path)
    assert "5-bit GPTQ" in command("fit", tmp_path).failure


def test_the_table_marks_what_does_not_fit(tmp_path, monkeypatch):
    tiny().config.save_pretrained(tmp_path)
    # Between the totals for the two contexts, 25 and 29 MB.
    monkeypatch.setattr(ModelOptions, "memory", lambda self: 27_000_000)
    text = command("fit", tmp_path, "--context", 2048, 16).out
    (row,) = (line for line in text.splitlines() if line.startswith("sym_int4"))
    assert row.count("MB") == 3 and row.count("*") == 1 and row.endswith("*")
    # A mark does not move its figure out of line.
    assert len({line.rindex("MB") for line in text.splitlines()[3:-2] if line}) == 1
    assert "Lower --context" in command("fit", tmp_path, "--context", 4096).failure
