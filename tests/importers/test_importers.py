"""GPTQ, AWQ, compressed-tensors and FP8 checkpoints, as tests/data/imported/README.md lists."""

import json
import shutil
import sys
from functools import reduce
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import xpu_llm
from data.imported.remake import RECIPES, ROW_STEP, digest
from support import EXACT, ROUNDED, dequantized, error, greedy, ids_of, same_tensors, tiny
from support.foreign import SAMPLES, Folder, has_note, packed
from xpu_llm import CheckpointError, explain
from xpu_llm.importers import repacking
from xpu_llm.quant import PackedWeight, matrix
from xpu_llm.transformers import AutoModel

IDS = ids_of(2, 7) % 32
LAYER = "model.layers.0"
DOWN = f"{LAYER}.mlp.down_proj"
load = xpu_llm.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def sample(tmp_path):
    return lambda name: Folder.copy_of(SAMPLES / name, tmp_path / name)


def matrices(model):
    found = model.named_parameters()
    return {n.removesuffix(".weight"): p.matrix for n, p in found if isinstance(p, PackedWeight)}


def values(model, name=DOWN):
    return matrices(model)[name].decode(torch.float32)


def float_twin(model):
    twin = transformers.AutoModelForCausalLM.from_config(
        type(model.config).from_dict(model.config.to_dict())
    )
    twin.load_state_dict(dequantized(model))
    return twin.eval()


@pytest.mark.parametrize("name", RECIPES)
def test_weights_are_those_that_the_packer_unpacks(name, monkeypatch):
    # Several slabs to a matrix.
    monkeypatch.setattr(matrix, "_SLAB_ELEMENTS", 1)
    model = load(SAMPLES / name)
    with safe_open(SAMPLES / name / "unpacked.safetensors", "pt") as expected:
        assert matrices(model).keys() == expected.metadata().keys()
        for module, whole in expected.metadata().items():
            ours, theirs = values(model, module), expected.get_tensor(module)
            if name == "gptqmodel_fp8":
                # It divides, and a product with the reciprocal is rounded twice.
                torch.testing.assert_close(ours[::ROW_STEP], theirs, rtol=2**-22, atol=0)
            else:
                assert torch.equal(ours[::ROW_STEP], theirs)
                assert digest(ours) == whole
    stored = load_file(next((SAMPLES / name).glob("*model*.safetensors")))
    for key, parameter in model.named_parameters():
        assert isinstance(parameter, PackedWeight) or torch.equal(parameter, stored[key])
    assert not has_note(model, "rounded")
    drops_scales = name in ("compressed_int8", "compressed_fp8", "transformers_fp8", "modelopt_fp8")
    assert has_note(model, "activations and the KV cache") == drops_scales


@pytest.mark.parametrize("name", RECIPES)
def test_runs_fused_and_loads_back_the_same(name, runs, tmp_path):
    model = load(SAMPLES / name, dtype=torch.float32)
    assert explain(model).fused
    runs.clear()
    logits = model(IDS).logits
    assert runs.fused == ["cpu"]
    assert error(logits, float_twin(model)(IDS).logits) < ROUNDED
    model.save_low_bit(tmp_path)
    again = xpu_llm.AutoModelForCausalLM.load_low_bit(tmp_path)
    assert same_tensors(again.state_dict(), model.state_dict())
    assert torch.equal(again(IDS).logits, logits)


@pytest.mark.parametrize(
    ("name", "module", "format", "extras"),
    [
        ("autogptq_old", "mlp.up_proj", "sym_int4", ()),
        ("autogptq_act_order", "mlp.down_proj", "zp_int4", ("column_scale", "permutation")),
        ("gptqmodel_v2", "self_attn.v_proj", "sym_int8", ("column_scale", "permutation")),
        ("gptqmodel_v2", "mlp.up_proj", "zp_int4_g128", ()),
        ("autoawq", "mlp.up_proj", "zp_int4", ()),
        ("compressed_int4", "mlp.up_proj", "sym_int4", ()),
        ("compressed_fp8", "mlp.up_proj", "fp8_e4m3", ()),
    ],
)
def test_gets_the_smallest_format_that_is_exact(name, module, format, extras):
    found = matrices(load(SAMPLES / name))[f"{LAYER}.{module}"]
    assert (found.format.name, found.extras) == (format, extras)


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gpt_neox"])
def test_other_architectures_match_their_float_model(family, method, tmp_path):
    stock = tiny(family)
    suffixes = ("_proj", "c_fc", "c_attn", "query_key_value", "dense", "_to_h", "_to_4h")
    folder = packed(stock, tmp_path, method, suffixes)
    if family == "gpt_neox":
        head = next(key for key in folder.tensors if key.startswith(("lm_head", "embed_out")))
        folder.tensors["embed_out.weight"] = folder.tensors.pop(head)
    if family == "gpt2":
        del folder.tensors["lm_head.weight"]
        folder.tensors = {k.removeprefix("transformer."): v for k, v in folder.tensors.items()}
        folder.tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)
    model = folder.load(backend="torch")
    assert len(matrices(model)) >= 8
    assert same_tensors(dequantized(model), dequantized(stock))
    assert error(model(IDS).logits, stock(IDS).logits) < EXACT


def test_awq_activation_scales_divide_the_next_input(tmp_path, runs):
    stock = tiny("starcoder2")
    folder = packed(stock, tmp_path, "awq")
    for index, layer in enumerate(stock.model.layers):
        scales = folder.tensors[f"model.layers.{index}.mlp.act.scales"] = torch.rand(136) + 0.5
        layer.mlp.act.register_forward_hook(lambda _, __, out, by=scales: out / by)
    assert error(folder.load(backend="torch")(IDS).logits, stock(IDS).logits) < EXACT
    assert runs.fused[-1] == "torch"


def test_a_quantized_head_is_untied(sample):
    folder = sample("gptqmodel_v1")
    folder.config["tie_word_embeddings"] = True
    model, untied = folder.load(), load(SAMPLES / "gptqmodel_v1")
    assert not model.config.tie_word_embeddings
    assert same_tensors(model.state_dict(), untied.state_dict())


@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
def test_a_float_head_stays_tied_only_if_it_is_a_copy(low_bit, sample):
    folder = sample("autoawq")
    folder.config["tie_word_embeddings"] = True
    model, untied = (
        load(at, load_in_low_bit=low_bit) for at in (folder.write(), SAMPLES / "autoawq")
    )
    assert same_tensors(model.state_dict(), untied.state_dict())
    folder.tensors["lm_head.weight"] = folder.tensors["model.embed_tokens.weight"]
    model = folder.load(load_in_low_bit=low_bit)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_quantized_embedding_serves_a_tied_head(sample):
    folder = sample("compressed_int8")
    folder.config["tie_word_embeddings"] = True
    folder.quantization["config_groups"]["group_0"]["targets"].append("Embedding")
    codes, scales = torch.randint(-128, 128, (32, 64)), torch.rand(32, 1).half() / 500
    del folder.tensors["lm_head.weight"]
    folder.tensors["model.embed_tokens.weight"] = codes.to(torch.int8)
    folder.tensors["model.embed_tokens.weight_scale"] = scales
    model = folder.load(dtype=torch.float32)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.model.embed_tokens(IDS), (codes * scales.float())[IDS])


def test_autogptq_zero_points_of_zero_wrap_and_get_a_note(sample):
    folder = sample("autogptq_act_order")
    folder.tensors[f"{DOWN}.qzeros"].fill_(-1)
    model = folder.load()
    assert values(model).min() == 0
    assert has_note(model, "zero points are 0")


@pytest.mark.parametrize(
    ("version", "zeros"),
    [("0.12.3", [0, 5]), ("0.13.0.dev4+g1", [0, 6]), ("0.15.1", [0, 6]), (None, [0, 6])],
)
def test_autoround_borrows_from_the_next_zero_point_since_0_13(version, zeros, sample):
    folder = sample("autoround_gptq")
    folder.quantization["autoround_version"] = version
    folder.tensors[f"{DOWN}.qzeros"].fill_(0x4F)
    folder.tensors[f"{DOWN}.qweight"].zero_()
    folder.tensors[f"{DOWN}.scales"].fill_(-1)
    assert values(folder.load())[:2, 0].tolist() == zeros


@pytest.mark.parametrize("exponent", [-30, -14, 30])
def test_bfloat16_scales_beyond_float16_stay_exact(exponent, sample, backend):
    folder = sample("compressed_act_order")
    expected = values(folder.load()) * 2.0**exponent
    folder.tensors[f"{DOWN}.weight_scale"] *= 2.0**exponent
    model = folder.load(backend=backend, dtype=torch.float32, optimize_llm=False)
    assert torch.equal(values(model), expected)
    assert not has_note(model, "rounded")
    x = torch.randn(3, 96)
    assert error(model.get_submodule(DOWN)(x), x @ expected.T) < ROUNDED


def test_scales_that_float16_cannot_hold_get_a_note(sample):
    folder, key = sample("compressed_int4"), f"{DOWN}.weight_scale"
    expected = values(folder.load()) * 1.0003
    folder.tensors[key] = folder.tensors[key].float() * 1.0003
    model = folder.load()
    assert error(values(model), expected) < 2**-11
    assert has_note(model, f"rounded to float16, by at most 0.03% (in {DOWN})")
    folder.tensors[key][0, 0] = 1e-30
    assert has_note(folder.load(), "by at most 100.00%")


def test_e5m2_codes_and_one_scale_for_the_matrix(sample):
    folder, weight = sample("transformers_fp8"), torch.randn(32, 256).to(torch.float8_e5m2)
    del folder.quantization["weight_block_size"], folder.tensors[f"{DOWN}.weight_scale_inv"]
    folder.tensors[f"{DOWN}.weight"] = weight
    folder.tensors[f"{DOWN}.weight_scale"] = torch.tensor(0.3)
    folder.tensors[f"{DOWN}.input_scale"] = torch.tensor(2.0)
    assert torch.equal(values(folder.load()), weight.float() * 0.3)


def test_a_name_goes_before_a_pattern_and_a_pattern_before_a_class(sample):
    folder = sample("compressed_int4")
    for group in folder.quantization["config_groups"].values():
        if DOWN in group["targets"]:
            group["targets"] = [r"re:.*\.(gate|down|o|v)_proj$"]
    assert same_tensors(folder.load().state_dict(), load(SAMPLES / "compressed_int4").state_dict())


def test_older_places_of_the_description(sample):
    folder = sample("compressed_int4")
    folder.config["compression_config"] = folder.config.pop("quantization_config")
    assert torch.equal(values(folder.load()), values(load(SAMPLES / "compressed_int4")))
    folder = sample("autoawq")
    del folder.config["quantization_config"]
    described = {"w_bit": 4, "q_group_size": 32, "version": "GEMM", "zero_point": True}
    (folder.write() / "quant_config.json").write_text(json.dumps(described))
    assert torch.equal(values(load(folder.path)), values(load(SAMPLES / "autoawq")))


@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
def test_modelopt_with_only_its_side_file(low_bit, sample):
    folder = sample("modelopt_fp8")
    del folder.config["quantization_config"]
    side = Path(shutil.copy(SAMPLES / "modelopt_fp8" / "hf_quant_config.json", folder.write()))
    model = load(folder.path, load_in_low_bit=low_bit)
    assert torch.equal(values(model), values(load(SAMPLES / "modelopt_fp8")))
    side.write_text(side.read_text().replace('"FP8"', '"NVFP4_AWQ"'))
    with pytest.raises(ValueError, match=r"hf_quant_config\.json asks for ModelOpt's NVFP4"):
        load(folder.path, load_in_low_bit=low_bit)


@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.uint32])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_refuses_codes_that_no_config_describes(file, dtype, low_bit, tmp_path):
    stock = tiny(num_hidden_layers=1)
    stock.config.save_pretrained(tmp_path)
    tensors = stock.state_dict() | {f"{DOWN}.weight": torch.ones(96, 136).to(dtype)}
    (torch.save if file.endswith(".bin") else save_file)(tensors, tmp_path / file)
    with pytest.raises(ValueError, match=rf"{DOWN}\.weight in .*{file} is .* codes"):
        load(tmp_path, load_in_low_bit=low_bit)


@pytest.mark.parametrize(
    ("part", "message"),
    [("q_weight", "lacks"), ("pre_quant_scale", "no place for"), ("scales", "no place for")],
)
def test_refuses_other_tools_tensors_that_no_config_describes(part, message, tmp_path):
    stock = tiny(num_hidden_layers=1)
    stock.config.save_pretrained(tmp_path)
    tensors = stock.state_dict() | {f"{DOWN}.{part}": torch.ones(136)}
    if part == "q_weight":
        del tensors[f"{DOWN}.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"{message} .*down_proj"):
        load(tmp_path)


@pytest.mark.parametrize("keys", [["quantization"], ["quantization", "quantization_config"]])
def test_refuses_mlx_by_its_config(keys, tmp_path):
    described = dict.fromkeys(keys, {"group_size": 64, "bits": 4, "mode": "affine"})  # noqa: RUF024
    (tmp_path / "config.json").write_text(json.dumps(tiny().config.to_dict() | described))
    with pytest.raises(ValueError, match="asks for the mlx method"):
        load(tmp_path)


def test_a_side_file_completes_the_config(sample):
    folder = sample("gptqmodel_v2")
    side, whole = folder.write() / "quantize_config.json", dict(folder.quantization)
    side.write_text(json.dumps(whole))
    del folder.quantization["format"], folder.quantization["checkpoint_format"]
    assert torch.equal(values(folder.load()), values(load(SAMPLES / "gptqmodel_v2")))
    folder.quantization["checkpoint_format"] = "gptq"
    with pytest.raises(CheckpointError, match=r"quantize_config\.json .*gptq_v2.* config\.json"):
        folder.load()
    side.write_text(json.dumps({"rotation": "hadamard"}))
    with pytest.raises(ValueError, match=r"quantize_config\.json sets rotation"):
        folder.load()


def test_refuses_an_adapter_beside_the_weights(sample):
    folder = sample("autoawq")
    (folder.write() / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(ValueError, match=r"adapter_config\.json .*PeftModel"):
        load(folder.path)


def test_reads_the_file_that_the_config_names(sample):
    folder = sample("autoawq")
    (folder.write() / "model.safetensors").rename(folder.path / "named.safetensors")
    folder.config["transformers_weights"] = "named.safetensors"
    folder.tensors[f"{DOWN}.scales"] *= 2
    assert torch.equal(values(folder.load()), values(load(SAMPLES / "autoawq")))


def test_load_in_low_bit_takes_the_float_weights_alone(tmp_path):
    plain = load(SAMPLES / "gptqmodel_v2")
    model = load(SAMPLES / "gptqmodel_v2", load_in_low_bit="nf4")
    assert all(torch.equal(values(model, name), values(plain, name)) for name in matrices(plain))
    assert matrices(model)[f"{LAYER}.self_attn.k_proj"].format.name == "nf4"
    assert matrices(model)["lm_head"].format.name == "sym_int8"
    assert has_note(model, "load_in_low_bit applies only")
    model.save_low_bit(tmp_path)
    assert same_tensors(load(tmp_path).state_dict(), model.state_dict())


def shard(path):
    """Alternate, so that no module has all its parts in one file."""
    tensors = load_file(path / "model.safetensors")
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (path / "model.safetensors").unlink()


def test_hub_arguments_shards_and_generation_config(tmp_path):
    repository, commit = tmp_path / "models--some--model", "a" * 40
    path = shutil.copytree(SAMPLES / "autoawq", repository / "snapshots" / commit / "awq")
    shard(path)
    (repository / "refs").mkdir()
    (repository / "refs" / "four-bit").write_text(commit)
    transformers.GenerationConfig(max_new_tokens=3, eos_token_id=31).save_pretrained(path)
    hub = {"cache_dir": tmp_path, "revision": "four-bit", "subfolder": "awq", "token": False}
    model = load("some/model", local_files_only=True, **hub)
    assert same_tensors(model.state_dict(), load(SAMPLES / "autoawq").state_dict())
    assert (model.generation_config.max_new_tokens, model.generation_config.eos_token_id) == (3, 31)
    assert model.name_or_path == model.config.name_or_path == "some/model"


def test_other_arguments_of_from_pretrained(runs):
    path = SAMPLES / "autoawq"
    assert load(path).dtype == load(path, dtype="auto").dtype == torch.float16
    model, info = load(
        path,
        dtype=torch.bfloat16,
        device_map="auto",
        rms_norm_eps=0.5,
        generation_config=transformers.GenerationConfig(repetition_penalty=1.5),
        output_loading_info=True,
    )
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert model.model.norm.variance_epsilon == 0.5
    assert model.generation_config.repetition_penalty == 1.5
    assert not info["missing_keys"]
    assert greedy(model, IDS, 3).shape == (2, 10) and set(runs.fused) == {"cpu"}
    assert torch.equal(values(model), values(load(path)))
    config = transformers.AutoConfig.from_pretrained(path, rms_norm_eps=0.25)
    assert load(path, config=config).model.norm.variance_epsilon == 0.25
    assert config.quantization_config["quant_method"] == "awq"
    eager = load(path, attn_implementation="eager", optimize_llm=False)
    assert eager(IDS, output_attentions=True).attentions[0].shape == (2, 2, 7, 7)


def test_remote_code_runs_only_when_trusted(sample, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = sample("autoawq")
    folder.config["auto_map"] = {"AutoModelForCausalLM": "own.Own"}
    code = "import transformers\nclass Own(transformers.LlamaForCausalLM):\n    is_own = True\n"
    (folder.write() / "own.py").write_text(code)
    assert not hasattr(load(folder.path), "is_own")
    model = load(folder.path, trust_remote_code=True)
    assert model.is_own and torch.equal(values(model), values(load(SAMPLES / "autoawq")))


def test_a_separate_part_goes_unused_with_a_warning(sample):
    folder = sample("autoawq")
    folder.tensors["mtp.head.weight"] = torch.ones(2, 2)
    with pytest.warns(UserWarning, match="no place for 1 tensors, such as mtp.head.weight"):
        assert has_note(folder.load(), "mtp.head.weight")


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ("model.rotation.weight", (64, 64)),
        ("logit_scale", (1,)),
        (f"{DOWN}.input_scale", (96,)),
    ],
)
def test_refuses_an_unused_tensor_that_may_change_the_result(key, shape, sample):
    folder = sample("autoawq")
    folder.tensors[key] = torch.ones(shape)
    with pytest.raises(CheckpointError, match=f"{key} in .* has no place"):
        folder.load()


def test_layers_go_unused_on_request_or_if_they_only_draft(tmp_path):
    folder = packed(tiny(), tmp_path, "awq")
    with pytest.warns(UserWarning, match="no place for"):
        assert len(folder.load(num_hidden_layers=1).model.layers) == 1
    folder.config["num_hidden_layers"] = 1
    with pytest.raises(CheckpointError, match="1 entries, and the weights have 2"):
        folder.load()
    folder.config["num_nextn_predict_layers"] = 1
    with pytest.warns(UserWarning, match="no place for"):
        assert len(folder.load().model.layers) == 1


def test_the_head_goes_unused_in_a_base_model():
    with pytest.warns(UserWarning, match="no place for 4 tensors, such as lm_head"):
        model = AutoModel.from_pretrained(SAMPLES / "gptqmodel_v1")
    assert torch.equal(
        values(model, DOWN.removeprefix("model.")), values(load(SAMPLES / "gptqmodel_v1"))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("low_bit", "vocabulary"), [(None, 32), ("sym_int4", 2048)])
def test_the_files_pages_are_given_back(low_bit, vocabulary, tmp_path):
    stock = tiny(
        hidden_size=384, intermediate_size=4096, num_hidden_layers=1, vocab_size=vocabulary
    )
    path = packed(stock, tmp_path, "gptq").write() / "model.safetensors"
    model = load(tmp_path, load_in_low_bit=low_bit)
    areas = Path("/proc/self/smaps").read_text().split(str(path.resolve()))[1:]
    resident = sum(int(area.partition("Rss:")[2].split()[0]) * 1024 for area in areas)
    assert areas and resident < path.stat().st_size / 2
    assert explain(model).weight_bytes < path.stat().st_size * 1.05


def weights_of(folder):
    return folder.quantization["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("autoawq", {"quant_method": "exl2"}, "the exl2 method"),
        ("autoawq", {"version": "GEMV"}, "gemv layout"),
        ("autoawq", {"backend": "llm-awq"}, "llm-awq layout"),
        ("autoawq", {"bits": 8}, "8-bit AWQ"),
        ("gptqmodel_v1", {"bits": 5}, "5-bit GPTQ"),
        ("gptqmodel_v1", {"dynamic": {".*down_proj": {"bits": 6}}}, "6-bit GPTQ"),
        ("gptqmodel_v1", {"checkpoint_format": "bitblas"}, "bitblas layout"),
        ("gptqmodel_v1", {"is_marlin_format": True}, "marlin layout"),
        ("gptqmodel_v1", {"pack_dtype": "int16"}, "packed into int16"),
        ("gptqmodel_fp8", {"weight_scale_semantics": "log"}, "log scales"),
        ("gptqmodel_fp8", {"weight_scale_method": "column"}, "column scales"),
        ("modelopt_fp8", {"quant_algo": "W4A16_AWQ"}, "ModelOpt's W4A16_AWQ"),
        ("compressed_int4", {"format": "marlin-24"}, "marlin-24"),
        ("compressed_int4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("compressed_int4", {"num_bits": 1}, "1-bit int"),
        ("compressed_int8", {"type": "float", "num_bits": 4}, "4-bit float"),
        ("compressed_int4", {"strategy": "tensor_group"}, "tensor_group scales"),
        ("compressed_fp8", {"symmetric": False}, "asymmetric 8-bit float"),
        ("transformers_fp8", {"expert_dtype": "fp4"}, "fp4 experts"),
        ("models/autoround_mixed", {"packing_format": "auto_round:mlx"}, "auto_round:mlx packing"),
        ("models/autoround_mixed", {"data_type": "mx_int"}, "4-bit mx_int"),
        ("models/autoround_awq", {"bits": 5}, "5-bit AWQ"),
        ("models/modelopt_stacked", {"group_size": 32}, "NVFP4 in blocks of 32"),
        ("models/modelopt_mixed", {"quantized_layers": {"a": {"quant_algo": "W8A16"}}}, "W8A16"),
    ],
)
def test_refuses_an_unsupported_configuration(name, change, message, sample):
    folder = sample(name)
    is_of_weights = change.keys() & {"num_bits", "type", "strategy", "symmetric"}
    (weights_of(folder) if is_of_weights else folder.quantization).update(change)
    with pytest.raises(ValueError, match=rf"config\.json asks for .*{message}.* Use "):
        folder.load()


@pytest.mark.parametrize(
    ("name", "within", "key"),
    [
        ("gptqmodel_v1", [], "rotation"),
        ("gptqmodel_v2", ["dynamic", r".*\.up_proj"], "adapter"),
        ("autoround_gptq", [], "spinquant_config"),
        ("autoawq", [], "rotation"),
        (
            "models/autoround_mixed",
            ["extra_config", "model.layers.0.self_attn.q_proj"],
            "rotation_config",
        ),
        ("models/bitsandbytes_nf4", [], "bnb_4bit_rotation"),
        ("models/gpt_oss", [], "swizzled"),
        ("transformers_fp8", [], "scale_layout"),
        ("modelopt_fp8", [], "pre_quant_scale"),
        ("compressed_int4", [], "transform_config"),
        ("compressed_int4", ["config_groups", "group_0"], "codebook"),
        ("compressed_int4", ["config_groups", "group_0", "weights"], "sub_block_structure"),
    ],
)
def test_refuses_an_unknown_key_unless_it_is_off(name, within, key, sample):
    folder = sample(name)
    entries = reduce(dict.get, within, folder.quantization)
    entries[key] = {"size": 32}
    with pytest.raises(ValueError, match=rf"config\.json sets {key} to .* may change"):
        folder.load()
    entries[key] = None
    assert same_tensors(folder.load().state_dict(), load(SAMPLES / name).state_dict())


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "autogptq_act_order",
            "batch_size block_name_to_quantize cache_block_outputs damp_auto_increment "
            "damp_percent dataset disable_exllama exllama_config max_input_length "
            "model_name_or_path model_seqlen module_name_preceding_first_block "
            "modules_in_block_to_quantize pad_token_id static_groups tokenizer true_sequential "
            "use_cuda_fp16 use_exllama pack_impl",
        ),
        (
            "autoround_gptq",
            "amp enable_minmax_tuning enable_quanted_input gradient_accumulate_steps lr "
            "low_gpu_mem_usage minmax_lr nsamples scale_dtype seqlen train_bs use_quant_input",
        ),
        ("autoawq", "do_fuse exllama_config fuse_max_seq_len modules_to_fuse provider"),
        ("transformers_fp8", "act_per_tensor fmt ignored_layers kv_cache_scheme weight_per_tensor"),
        ("compressed_int4", "global_compression_ratio provider run_compressed"),
    ],
    ids=lambda each: each.split()[0],
)
def test_the_writers_bookkeeping_changes_nothing(name, keys, sample):
    folder = sample(name)
    folder.quantization.update(dict.fromkeys(keys.split(), 1))
    assert torch.equal(values(folder.load()), values(load(SAMPLES / name)))


def test_early_autoround_names_itself_in_its_side_file(sample):
    folder = sample("autoround_gptq")
    side = folder.quantization | {"quant_method": "intel/auto-round"}
    (folder.write() / "quantize_config.json").write_text(json.dumps(side))
    assert torch.equal(values(folder.load()), values(load(SAMPLES / "autoround_gptq")))


def test_weights_that_no_format_holds_grow_to_float16(sample):
    folder, scales = sample("transformers_fp8"), torch.tensor([[1.0, 2, 4, 8]]) / 1024
    folder.quantization["dynamic"] = {".*down_proj": {"weight_block_size": [32, 64]}}
    folder.tensors[f"{DOWN}.weight_scale_inv"] = scales
    model, codes = folder.load(), folder.tensors[f"{DOWN}.weight"].float()
    assert torch.equal(values(model), codes * scales.repeat_interleave(64, 1))
    assert has_note(model, "1 weights grew to fp16, since no format has their groups")
    folder.tensors[f"{DOWN}.weight_scale_inv"] = scales * 1e9
    with pytest.raises(ValueError, match="beyond the range of fp16"):
        folder.load()

    folder, name = sample("gptqmodel_v2"), f"{LAYER}.self_attn.v_proj"
    expected, columns = values(folder.load(), name), folder.tensors[f"{name}.g_idx"] == 0
    folder.tensors[f"{name}.qzeros"][0, 0] += 1
    expected[0, columns] -= folder.tensors[f"{name}.scales"][0, 0]
    assert torch.equal(values(folder.load(), name), expected.half().float())


def test_refuses_a_weight_that_was_not_compressed(sample):
    folder = sample("compressed_int8")
    folder.tensors[f"{DOWN}.weight"] = folder.tensors[f"{DOWN}.weight"].half()
    with pytest.raises(ValueError, match="saved without compression"):
        folder.load()


def first_set_to(value):
    def change(tensor):
        tensor.view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("autoawq", "qzeros", None, "lacks .*qzeros"),
        ("autoawq", "qweight", None, "down_proj.* has no place in a Linear"),
        ("autoawq", "qweight", lambda x: x.T, r"is torch.int32 \[8, 96\]"),
        ("autoawq", "qweight", lambda x: x.long(), "is torch.int64"),
        ("autoawq", "scales", lambda x: x[:2], r"makes it .* \[3, 64\]"),
        ("autoawq", "scales", first_set_to(torch.nan), "not finite"),
        ("autoawq", "bias", lambda _: torch.ones(64), "has no place"),
        ("autoawq", "weight", lambda _: torch.ones(64, 96), "both quantized and as floats"),
        ("autogptq_act_order", "g_idx", None, "lacks .*g_idx"),
        ("autogptq_act_order", "g_idx", first_set_to(2), "outside 0 to 1"),
        ("autogptq_act_order", "g_idx", first_set_to(-1), "outside 0 to 1"),
        ("autogptq_act_order", "g_idx", torch.zeros_like, "does not give each group 64"),
        ("compressed_act_order", "weight_g_idx", None, "lacks .*weight_g_idx"),
        ("compressed_int4", "weight_zero_point", None, "lacks .*weight_zero_point"),
        ("compressed_int4", "weight_shape", first_set_to(2**40), "says"),
        ("compressed_int4", "weight_scale", first_set_to(torch.inf), "not finite"),
        ("compressed_int4", "weight_global_scale", lambda _: torch.ones(1), "has no place"),
        ("compressed_fp8", "weight", first_set_to(torch.nan), "not finite"),
        ("compressed_fp8", "weight_scale", first_set_to(1e37), "overflows"),
        ("compressed_fp8", "weight_scale", None, "float8_e4m3fn, and has no scales"),
    ],
)
def test_refuses_a_damaged_tensor(name, part, change, message, sample):
    folder, key = sample(name), f"{DOWN}.{part}"
    stored = folder.tensors.pop(key, None)
    if change:
        folder.tensors[key] = change(stored)
    with pytest.raises(CheckpointError, match=message) as caught:
        folder.load()
    assert str(folder.path) in str(caught.value) and "again" in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ({"num_hidden_layers": 2}, "lacks model.layers.1"),
        ({"intermediate_size": 10**12}, "the configuration makes it"),
        ({"vocab_size": 10**12}, r"makes it torch.int32 \[8, 1000000000000\]"),
        ({"vocab_size": 10**18}, "no possible model"),
        ({"hidden_size": -1}, "no possible model"),
        ({"num_attention_heads": 0}, "no possible model"),
        ({"group_size": 0}, "group size of 0"),
        ({"group_size": 64}, "the configuration makes it"),
        ({"bits": "4"}, "bits='4'"),
        ({"dynamic": {"(": {}}}, "invalid pattern"),
        ({"dynamic": {"-:.*": {}}}, "excludes"),
    ],
)
def test_refuses_a_wrong_config_before_any_matrix(change, message, sample, monkeypatch):
    monkeypatch.delattr(repacking.Repacker, "repack")
    folder = sample("gptqmodel_v1")
    (folder.config if change.keys() <= folder.config.keys() else folder.quantization).update(change)
    with pytest.raises(CheckpointError, match=message):
        folder.load()


def test_refuses_the_wrong_gptq_version(tmp_path):
    path = shutil.copytree(SAMPLES / "autogptq_old", tmp_path / "model") / "quantize_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"checkpoint_format": "gptq_v2"}))
    with pytest.raises(CheckpointError, match=r"zero point 7.* wrong GPTQ version"):
        load(path.parent)


def test_refuses_missing_and_truncated_files(sample):
    path = sample("autoawq").write()
    shard(path)
    part, index = path / "part-1.safetensors", path / "model.safetensors.index.json"
    for damage, message in [
        (lambda: part.write_bytes(part.read_bytes()[:-9]), r"part-1\.safetensors is truncated"),
        (part.unlink, r"lists part-1\.safetensors, which is missing"),
        (lambda: index.write_text('{"weight_map": {"a": "../b"}}'), "not a file beside it"),
        (lambda: index.write_text('{"weight'), r"index\.json is not valid JSON"),
        (index.unlink, r"neither .*model\.safetensors"),
    ]:
        damage()
        with pytest.raises(CheckpointError, match=message):
            load(path)
