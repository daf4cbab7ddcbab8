"""Quantizing while loading, saving, and loading what was saved."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import DATA, EXACT, FAMILIES, error, ids_of, run_python, same_tensors, tiny
from xpu_llm import AutoModelForCausalLM, CheckpointError, explain, optimize_model
from xpu_llm.quant import PackedWeight

IDS = ids_of(2, 6)
RELEASED = DATA / "checkpoints"
load = AutoModelForCausalLM.load_low_bit


@pytest.fixture
def floats(tmp_path):
    tiny().save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


@pytest.fixture
def saved(tmp_path):
    optimize_model(tiny()).save_low_bit(tmp_path / "saved")
    return tmp_path / "saved"


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
@pytest.mark.parametrize("low_bit", [None, "sym_int4", "fp16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loading_gives_what_optimize_model_gives(family, low_bit, dtype, tmp_path):
    tiny(family).save_pretrained(tmp_path, max_shard_size="200KB")
    actual = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit=low_bit, dtype=dtype)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    expected = optimize_model(stock, low_bit)
    assert same_tensors(actual.state_dict(), expected.state_dict())
    assert torch.equal(actual(IDS).logits, expected(IDS).logits)
    assert explain(actual) == explain(expected)


def test_loading_takes_the_options_of_optimize_model(floats):
    options = {"kv_cache": "fp8", "backend": "torch", "modules_to_not_convert": ["lm_head"]}
    model = AutoModelForCausalLM.from_pretrained(str(floats), load_in_4bit=True, **options)
    told = explain(model)
    assert (told.low_bit, told.kv_cache, told.backend) == ("auto", "fp8", "torch")
    assert not isinstance(model.lm_head.weight, PackedWeight)


def test_a_new_process_gives_the_same_bits(tmp_path):
    expected = {}
    for family, low_bit, dtype, options in [
        ("llama", "sym_int4", torch.float32, {"kv_cache": "fp8"}),
        ("llama", "fp16", torch.bfloat16, {}),
        ("llama", None, torch.float16, {}),
        ("starcoder2", "sym_int8", torch.bfloat16, {"modules_to_not_convert": ["c_fc"]}),
        ("gpt2", "sym_int4", torch.float16, {}),
    ]:
        model = optimize_model(tiny(family).to(dtype), low_bit, **options)
        model.save_low_bit(tmp_path / f"{family}-{low_bit}", max_shard_size="40KB")
        expected[f"{family}-{low_bit}"] = model(IDS).logits
    script = """
import pathlib, sys, torch, support, xpu_llm
root, load = pathlib.Path(sys.argv[1]), xpu_llm.AutoModelForCausalLM.load_low_bit
with torch.no_grad():
    logits = {each.name: load(each)(support.ids_of(2, 6)).logits for each in root.iterdir()}
torch.save(logits, root / "logits.pt")
"""
    run_python("-c", script, tmp_path)
    assert same_tensors(torch.load(tmp_path / "logits.pt"), expected)


_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("saved_as", _DTYPES)
@pytest.mark.parametrize("loaded_as", _DTYPES)
@pytest.mark.parametrize("low_bit", ["sym_int4", "fp16"])
def test_every_dtype_pair(saved_as, loaded_as, low_bit, tmp_path):
    model = optimize_model(tiny(), low_bit).to(saved_as)
    model.save_low_bit(tmp_path)
    loaded = load(tmp_path, dtype=loaded_as)
    assert same_tensors(loaded.state_dict(), model.to(loaded_as).state_dict())
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("source", ["floats", "saved"])
def test_half_and_float_on_a_loaded_model(source, request):
    model = AutoModelForCausalLM.from_pretrained(request.getfixturevalue(source), load_in_4bit=True)
    before = model(IDS).logits
    assert model.half()(IDS).logits.dtype == torch.float16 and explain(model).fused
    assert error(model.float()(IDS).logits, before) < 0.05 and explain(model).fused


def test_a_tied_head_is_stored_once_and_stays_tied(tmp_path):
    model = optimize_model(tiny(tie_word_embeddings=True))
    model.save_pretrained(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    loaded = load(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_a_loaded_model_saves_over_its_own_checkpoint(saved):
    model, before = load(saved), contents(saved)
    logits = model(IDS).logits
    model.save_low_bit(saved, max_shard_size="40KB")
    assert not (saved / "model.safetensors").exists()
    load(saved).save_low_bit(saved)
    assert contents(saved) == before and torch.equal(model(IDS).logits, logits)


def test_float_weights_make_an_ordinary_checkpoint(tmp_path):
    stock = tiny()
    optimize_model(tiny(), None).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert explain(loaded).backend is None and same_tensors(loaded.state_dict(), stock.state_dict())


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("v*")), ids=lambda path: path.name)
def test_released_checkpoints_open(folder):
    """Never write these again: each stands for the files that users have."""
    expected = json.loads((folder / "expected.json").read_text())
    model = load(folder, backend="torch")
    assert explain(model).fused and explain(model).low_bit == expected.get("low_bit", "sym_int4")
    logits = model(torch.tensor([expected["ids"]])).logits[0, -1]
    assert error(logits, torch.tensor(expected["last_logits"])) < EXACT


@pytest.mark.parametrize("source", ["floats", "saved"])
@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_file_is_named(source, kept, request):
    file = request.getfixturevalue(source) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        AutoModelForCausalLM.from_pretrained(file.parent, load_in_4bit=True)


def test_a_flipped_bit_is_caught(saved):
    data = bytearray((saved / "model.safetensors").read_bytes())
    data[-100] ^= 1
    (saved / "model.safetensors").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"model\.safetensors is damaged: .*\.weight"):
        load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["quantization_config"].update(format_version=99), "version 99.*Upgrade"),
        (lambda c: c["quantization_config"].pop("hashes"), "damaged"),
        (lambda c: c.pop("quantization_config"), "not written by save_low_bit"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(saved, change, message):
    edit_config(saved, change)
    with pytest.raises(CheckpointError, match=rf"config\.json .*{message}"):
        load(saved)


def test_bad_float_weights_are_named(tmp_path):
    model = tiny()
    model.model.layers[0].mlp.up_proj.weight[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj\.weight holds NaN"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)


def test_another_format_needs_the_float_model(saved):
    with pytest.raises(ValueError, match="holds auto weights"):
        load(saved, load_in_low_bit="sym_int8")


def test_saving_never_replaces_float_weights(floats):
    before = contents(floats)
    with pytest.raises(FileExistsError, match="another model's weights"):
        AutoModelForCausalLM.from_pretrained(floats, load_in_4bit=True).save_low_bit(floats)
    assert contents(floats) == before


_REMOTE_CODE = """
import torch, transformers

class ToyConfig(transformers.PreTrainedConfig):
    model_type = "toy"

class Toy(transformers.PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.linear = torch.nn.Linear(40, 8)
        self.post_init()

    def forward(self, x):
        return self.linear(x)
"""


def test_a_remote_code_model_outlives_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    source, x = tmp_path / "source", torch.randn(40)
    source.mkdir()
    (source / "toy.py").write_text(_REMOTE_CODE)
    classes = {"AutoConfig": "toy.ToyConfig", "AutoModelForCausalLM": "toy.Toy"}
    (source / "config.json").write_text(json.dumps({"model_type": "toy", "auto_map": classes}))
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    optimize_model(model).save_low_bit(tmp_path / "saved")
    shutil.rmtree(source)
    assert torch.equal(load(tmp_path / "saved", trust_remote_code=True)(x), model(x))
