"""Mixtures, hybrids and wrappers from other tools, as tests/data/imported/README.md lists."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from census import tiny_model
from data.imported.remake_models import RECIPES
from support import EXACT, ROUNDED, dequantized, error, ids_of, needs_sycl, same_tensors, tiny
from support.foreign import SAMPLES, Folder, fp8_differences, has_note, load, packed
from support.mtp import with_head
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import AutoModelForCausalLM, CheckpointError, explain
from xpu_llm.quant import PackedWeight, matrix
from xpu_llm.quant.convert import packed_weights, stack_names
from xpu_llm.quant.host_experts import routed_experts
from xpu_llm.quant.mixtures import is_linear_in_up
from xpu_llm.quant.unstacked import Unstacked

MODELS = SAMPLES / "models"
EXPERTS = "model.layers.0.mlp.experts"
PLAIN = {"backend": "torch", "dtype": torch.float32}
# Each has a note that says why it is not exact. Float16 has 11 bits, and sym_int8 has 8.
INEXACT = {
    "bitsandbytes_nf4": ("rounded to float16", 2**-9),
    "bitsandbytes_int8": ("rounded to float16", 2**-9),
    "bitsandbytes_fp4": ("is read as 0", 2**-5),
    "gptqmodel_act_order": ("grew to sym_int8, since no format has their act-order", 2**-6),
}
FORMATS = {
    "sym_int4": "autoround_model_free autoround_gpt_oss",
    "sym_int4 sym_int8": "autoround_mixed autoround_asymmetric gptqmodel_act_order",
    "sym_int4 zp_int4_g128": "compressed_hybrid",
    "sym_int8": "bitsandbytes_int8",
    "zp_int4": "autoround_awq autoawq_mla autoawq_split",
    "zp_int4_g128": "gptqmodel_mixtral",
    "mxfp4": "autoround_mxfp4 gpt_oss",
    "mxfp4 fp16": "compressed_mx",
    "nvfp4": "autoround_nvfp4 compressed_nvfp4 modelopt_stacked",
    "nvfp4 fp8_e4m3": "modelopt_mixed",
    "fp8_e4m3": "autoround_fp8 transformers_fp8_hybrid transformers_fp8_stacked modelopt_fp8_rows",
    "nf4_g64": "bitsandbytes_nf4",
    "fp4": "bitsandbytes_fp4",
}


@pytest.fixture
def sample(tmp_path):
    return lambda name: Folder.copy_of(MODELS / name, tmp_path / name)


def logits_error(model, name):
    expected = load_file(MODELS / name / "expected.safetensors")
    return error(model(expected["ids"].to(model.device)).logits.cpu(), expected["logits"])


def formats_of(model):
    return {each.matrix.format.name for _, each in packed_weights(model)}


@pytest.mark.parametrize("name", RECIPES)
def test_logits_are_those_of_the_tools_own_weights(name, monkeypatch, runs):
    # Several slabs to a matrix.
    monkeypatch.setattr(matrix, "_SLAB_ELEMENTS", 1)
    model = load(MODELS / name, **PLAIN)
    monkeypatch.setattr(matrix, "_SLAB_ELEMENTS", 1 << 18)
    note, tolerance = INEXACT.get(name, (None, EXACT))
    runs.clear()
    assert logits_error(model, name) < tolerance
    assert set(runs.fused) == {"torch"}
    assert note is None or has_note(model, note)
    assert formats_of(model) == next(
        set(k.split()) for k, v in FORMATS.items() if name in v.split()
    )


@pytest.mark.parametrize("name", RECIPES)
def test_runs_fused_and_loads_back_the_same(name, sample, runs, tmp_path):
    folder, ids = sample(name), ids_of(2, 9) % 32
    text = folder.config.get("text_config", folder.config)
    # Rounded inputs can tip a close choice of experts, so a token takes them all.
    for key in text.keys() & {"num_experts", "num_local_experts", "n_routed_experts"}:
        text.update(num_experts_per_tok=text[key], topk_group=text.get("n_group"))
    expected, model = folder.load(**PLAIN)(ids).logits, load(folder.path, dtype=torch.float32)
    runs.clear()
    logits = model(ids).logits
    assert error(logits, expected) < ROUNDED and set(runs.fused) == {"cpu"}
    model.save_low_bit(tmp_path)
    again = load(tmp_path)
    assert same_tensors(again.state_dict(), model.state_dict())
    assert torch.equal(again(ids).logits, logits)


@needs_sycl
@needs_simulation
@pytest.mark.parametrize("name", ["gpt_oss", "compressed_nvfp4", "transformers_fp8_hybrid"])
def test_experts_stay_on_the_host(name, monkeypatch):
    hosted = list(routed_experts(load(MODELS / name, **PLAIN)))[-1]
    SimulatedXpu(monkeypatch)
    model = load(MODELS / name, device_map={"": "xpu", hosted: "cpu"}, **PLAIN)
    on_host = {key.rpartition(".")[0] for key, each in model.named_parameters() if each.is_cpu}
    assert on_host == {hosted} and explain(model).fused
    assert logits_error(model, name) < EXACT


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("group", [64, 128])
def test_groups_keep_their_size(group, method, tmp_path):
    stock = tiny(hidden_size=256, intermediate_size=520, num_attention_heads=4, num_hidden_layers=1)
    model = packed(stock, tmp_path, method, group=group).load(**PLAIN)
    assert formats_of(model) == {f"zp_int4_g{group}"}
    assert same_tensors(dequantized(model), dequantized(stock))
    assert explain(model).weight_bytes < 1.05 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "kind", ["hrm_text", "minimax_m3_vl_text", "granitemoe", "inkling_text", "olmo_hybrid"]
)
def test_weights_are_split_merged_and_renamed_as_transformers_does(kind, tmp_path):
    assert not fp8_differences(tiny_model(kind), tmp_path)


@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss"])
def test_linears_go_back_into_a_transposed_stack(kind, tmp_path):
    stock = tiny_model(kind, num_hidden_layers=1)
    tensors, (path,) = stock.state_dict(), routed_experts(stock)
    both, downs = tensors.pop(f"{path}.gate_up_proj"), tensors.pop(f"{path}.down_proj")
    downs.copy_(downs.to(torch.float8_e4m3fn))
    halves = (both[..., 0::2], both[..., 1::2]) if kind == "gpt_oss" else both.chunk(2, -1)
    for index, (gate, up, down) in enumerate(zip(*halves, downs, strict=True)):
        tensors |= {
            f"{path}.{index}.gate_proj.weight": gate.T,
            f"{path}.{index}.up_proj.weight": up.T,
            f"{path}.{index}.down_proj.weight": down.T.to(torch.float8_e4m3fn),
            f"{path}.{index}.down_proj.weight_scale": torch.tensor(1.0),
        }
    config = stock.config.to_dict() | {"quantization_config": {"quant_method": "fp8"}}
    assert same_tensors(dequantized(Folder(tmp_path, config, tensors).load()), dequantized(stock))


def test_narrow_weights_say_what_they_grew_to():
    model = load(MODELS / "gptqmodel_mixtral", **PLAIN)
    assert has_note(model, "2-bit weights kept their values in zp_int4_g128, at 4.2 bits")
    assert has_note(model, "3-bit weights kept their values in zp_int4_g128")


def test_one_expert_in_floats_leaves_the_others_exact(sample):
    folder, name = sample("autoround_model_free"), f"{EXPERTS}.gate_up_proj"
    expected = folder.load(**PLAIN).get_parameter(name).dequantize()
    for part in ("qweight", "qzeros", "scales"):
        del folder.tensors[f"{EXPERTS}.2.up_proj.{part}"]
    floats = folder.tensors[f"{EXPERTS}.2.up_proj.weight"] = torch.randn(32, 64) / 8
    model = folder.load(**PLAIN)
    found = model.get_parameter(name).dequantize()
    assert error(found[2, 32:], floats) <= 2**-7
    found[2, 32:] = expected[2, 32:]
    assert torch.equal(found, expected) and explain(model).fused
    assert has_note(model, "grew to sym_int8, since no format has their mix of formats")


def test_the_down_projection_makes_up_for_a_second_global_scale(sample):
    folder = sample("compressed_nvfp4")
    gate, up = (folder.tensors[f"{EXPERTS}.0.{p}_proj.weight_global_scale"] for p in ("gate", "up"))
    assert gate != up and has_note(folder.load(**PLAIN), "down projections make up for that")


@pytest.mark.parametrize(
    ("kind", "is_linear"),
    [("qwen3_moe", True), ("llama4_text", True), ("gpt_oss", False), ("deepseek_v4", False)],
)
def test_a_factor_does_not_pass_a_clamp(kind, is_linear):
    assert set(map(is_linear_in_up, routed_experts(tiny_model(kind)).values())) == {is_linear}


def test_two_global_scales_are_rounded_where_nothing_makes_up_for_them(monkeypatch):
    monkeypatch.setattr("xpu_llm.importers.repacking.is_linear_in_up", lambda _: False)
    model = load(MODELS / "compressed_nvfp4", **PLAIN)
    assert has_note(model, "grew to sym_int8, since no format has their global scales")
    assert logits_error(model, "compressed_nvfp4") < 2**-6


def test_float_experts_are_packed_without_a_float_stack(monkeypatch):
    plain = load(MODELS / "transformers_fp8_hybrid", **PLAIN)
    monkeypatch.delattr(Unstacked, "stacked")
    model = load(MODELS / "transformers_fp8_hybrid", load_in_low_bit="fp16", **PLAIN)
    assert not isinstance(plain.get_parameter(f"{EXPERTS}.down_proj"), PackedWeight)
    for name in stack_names(model):
        assert error(model.get_parameter(name).dequantize(), dequantized(plain)[name]) < 2**-20


def test_the_text_model_of_a_wrapper_opens_alone():
    with pytest.warns(UserWarning, match="no place for .* such as model.visual"):
        model = AutoModelForCausalLM.from_pretrained(MODELS / "compressed_mx", **PLAIN)
    assert not hasattr(model.model, "visual")
    assert logits_error(model, "compressed_mx") < EXACT


def test_a_quantized_mtp_head_is_read(tmp_path):
    path = with_head(tmp_path, "qwen3_5_moe_text")
    floats, config = load_file(path / "model.safetensors"), path / "config.json"
    described = {"quantization_config": {"quant_method": "fp8"}}
    folder = Folder(tmp_path / "fp8", json.loads(config.read_text()) | described, dict(floats))
    for key in [key for key in floats if key.endswith(("_proj.weight", "fc.weight"))]:
        codes = folder.tensors[key] = (floats[key] * 64).to(torch.float8_e4m3fn)
        folder.tensors[f"{key}_scale_inv"], floats[key] = torch.tensor(1 / 64), codes.float() / 64
    save_file(floats, path / "new.safetensors", {"format": "pt"})
    (path / "new.safetensors").replace(path / "model.safetensors")
    with pytest.warns(UserWarning, match="no place for"):
        model = folder.load()
    expected = load(path, load_in_low_bit="sym_int4").mtp_head.state_dict()
    assert same_tensors(model.mtp_head.state_dict(), expected)


def test_autoround_reads_patterns_after_names(sample):
    folder = sample("autoround_mixed")
    extra = folder.quantization["extra_config"]
    del extra["model.layers.0.self_attn.o_proj"]
    folder.quantization["extra_config"] = {"q_proj": {"bits": 8}} | extra
    assert logits_error(folder.load(**PLAIN), "autoround_mixed") < EXACT


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("autoround_mixed", "auto_round:gptq:exllamav2"),
        ("autoround_asymmetric", "auto_round:exllamav2"),
    ],
)
def test_early_autoround_names_its_packing_as_a_backend(name, backend, sample):
    folder = sample(name)
    del folder.quantization["packing_format"]
    folder.quantization.update(quant_method="intel/auto-round", backend=backend)
    assert logits_error(folder.load(**PLAIN), name) < EXACT


def test_refuses_3_bit_zero_points_of_an_earlier_gptqmodel(sample):
    folder = sample("gptqmodel_mixtral")
    folder.quantization["meta"]["quantizer"] = ["gptqmodel:4.2.5"]
    with pytest.raises(ValueError, match="3-bit zero points from a GPTQModel before"):
        folder.load()


def without(part):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if part in key]


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors.get(key))})


def copied(old, new):
    return lambda ts: ts.update({k.replace(old, new): t for k, t in ts.items() if old in k})


def described(**entries):
    def change(state):
        values = json.loads(state.numpy().tobytes()) | entries
        return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)

    return changed(f"{QUERIES}.quant_state.bitsandbytes__nf4", change)


QUERIES = "model.layers.0.self_attn.q_proj.weight"
UP = f"{EXPERTS}.1.up_proj"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("compressed_nvfp4", without(UP), "lacks a part of expert 1 of .*gate_up_proj"),
        ("compressed_nvfp4", without("experts.3."), "lacks a part of expert 3"),
        ("compressed_nvfp4", copied("experts.3.", "experts.4."), r"experts\.4\..* has no place"),
        ("autoround_mixed", changed(f"{UP}.weight", lambda _: torch.ones(32, 64)), "both"),
        ("compressed_nvfp4", changed(f"{UP}.bias", lambda _: torch.ones(32)), "has no place"),
        ("compressed_nvfp4", changed(f"{UP}.weight_global_scale", torch.zeros_like), "not finite"),
        (
            "compressed_nvfp4",
            changed(f"{UP}.weight_scale", lambda x: (-x.float()).to(x.dtype)),
            "negative scale",
        ),
        (
            "compressed_nvfp4",
            changed(f"{EXPERTS}.down_proj", lambda _: torch.ones(4, 64, 32)),
            "is a second",
        ),
        ("gpt_oss", changed(f"{EXPERTS}.down_proj_scales", lambda x: x | 255), "not finite"),
        ("gpt_oss", changed(f"{EXPERTS}.down_proj_blocks", lambda x: x[1:]), "a stack of 4"),
        ("gpt_oss", without("down_proj_scales"), "lacks .*down_proj_scales"),
        ("autoround_gpt_oss", without("0.up_proj.bias"), "lacks a part of expert 0 .*_bias"),
        (
            "transformers_fp8_hybrid",
            changed(f"{EXPERTS}.1.down_proj.weight", lambda x: x[:1]),
            r"makes it \[128, 32\]",
        ),
        ("bitsandbytes_nf4", changed(f"{QUERIES}.quant_map", lambda x: -x), "not the table"),
        ("bitsandbytes_nf4", described(blocksize=32), "does not fit blocks of 32"),
        ("bitsandbytes_nf4", described(shape=[32, 128]), r"says \[32, 128\]"),
    ],
)
def test_refuses_damaged_tensors(name, change, message, sample):
    folder = sample(name)
    change(folder.tensors)
    with pytest.raises(CheckpointError, match=message):
        folder.load(**PLAIN)
