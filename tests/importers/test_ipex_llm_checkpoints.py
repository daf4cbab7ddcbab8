"""Checkpoints that ipex-llm wrote, and `load_low_bit` into a model that is built already."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import xpu_llm.transformers as ours
from support import DATA, ROUNDED, dequantized, error, ids_of, randomized, same_tensors, tiny
from xpu_llm import CheckpointError, explain, optimize_model
from xpu_llm.optimize import load_low_bit, low_memory_init
from xpu_llm.quant import PackedWeight

FOLDER = DATA / "ipex_llm_checkpoints"
IDS = torch.arange(3, 40, 5)[None]
AUTOS = {"bert": "AutoModel", "t5": "AutoModelForSeq2SeqLM"}
load = ours.AutoModelForCausalLM.load_low_bit


def expected(name, key="output"):
    return load_file(FOLDER / name / "expected.safetensors")[key]


def sequential():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 3)).eval()


@pytest.fixture
def llama(tmp_path):
    return Path(shutil.copytree(FOLDER / "llama", tmp_path / "llama"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("way", ["auto", "low_memory_init"])
@pytest.mark.parametrize(
    "name", ["llama", "llama_by_optimize_model", "qwen2", "phi3", "gpt2", "t5", "bert"]
)
def test_it_computes_what_ipex_llm_did(name, way, tmp_path, runs):
    auto = AUTOS.get(name, "AutoModelForCausalLM")
    if way == "auto":
        model = getattr(ours, auto).load_low_bit(FOLDER / name)
    else:
        with low_memory_init():
            model = getattr(transformers, auto).from_pretrained(FOLDER / name)
        assert load_low_bit(model, FOLDER / name) is model

    def output(model):
        return model(IDS, **{"decoder_input_ids": IDS} if name == "t5" else {})[0]

    assert error(output(model), expected(name)) < ROUNDED
    assert explain(model).low_bit == "sym_int4" and runs.backends == {"cpu"}
    assert explain(model).fused == (name != "t5")
    model.save_low_bit(tmp_path)
    assert torch.equal(output(getattr(ours, auto).load_low_bit(tmp_path)), output(model))


def test_every_weight_keeps_its_value():
    attention = load(FOLDER / "llama").model.layers[0].self_attn
    weights = [part.weight.dequantize() for part in attention.qkv_proj.parts]
    assert torch.equal(torch.cat(weights), expected("llama", "qkv"))


def test_shards(llama):
    state = torch.load(llama / "pytorch_model.bin")
    (llama / "pytorch_model.bin").unlink()
    files = {name: f"part-{index % 2}.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, llama / file)
    (llama / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert same_tensors(load(llama).state_dict(), load(FOLDER / "llama").state_dict())


def test_a_plain_module_from_ipex_llm():
    model = load_low_bit(sequential(), FOLDER / "sequential")
    assert isinstance(model[0].weight, PackedWeight)
    assert error(model(torch.eye(64)), expected("sequential")) < ROUNDED


def test_another_layout_is_refused_and_the_model_unchanged():
    model = sequential()
    before = dequantized(model)
    with pytest.raises(CheckpointError, match=r"0\.weight .* not in the sym_int4 layout"):
        load_low_bit(model, FOLDER / "sequential_on_gpu")
    assert same_tensors(dequantized(model), before) and type(model) is nn.Sequential


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bigdl_transformers_low_bit": "nf4"}, "nf4 weights, and only sym_int4"),
        ({"intermediate_size": 64}, "holds 8192 weights"),
        ({"num_key_value_heads": 4}, "does not split"),
        ({"num_hidden_layers": 2}, "lacks model.layers.1"),
    ],
)
def test_a_config_that_does_not_fit(changes, cause, llama):
    edit_config(llama, **changes)
    with pytest.raises(CheckpointError, match=cause):
        load(llama)


def test_weights_that_ipex_llm_rescaled_are_refused(llama):
    edit_config(llama, model_type="minicpm")
    with pytest.raises(CheckpointError, match="changed the minicpm weights"):
        load_low_bit(tiny(), llama)


def test_a_pickle_never_runs_code(llama):
    class Touching:
        def __reduce__(self):
            return Path.touch, (llama / "touched",)

    torch.save({"weight": Touching()}, llama / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="could run code"):
        load(llama)
    assert not (llama / "touched").exists()


def test_a_truncated_pickle(llama):
    file = llama / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:9000])
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is"):
        load(llama)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(203, 40), nn.BatchNorm1d(5)
        self.first, self.second = nn.Linear(40, 40), nn.Linear(40, 40)
        self.second.weight = self.first.weight
        self.attention = nn.MultiheadAttention(40, 4)

    def forward(self, ids):
        x = self.second(self.first(self.norm(self.table(ids))))
        return self.attention(x, x, x)[0]


@pytest.mark.parametrize("is_empty", [False, True])
def test_any_module_saves_and_loads(is_empty, tmp_path):
    model, ids = randomized(Plain()), ids_of(2, 5)
    model.norm.running_mean += 1
    optimize_model(model, "NF4").save_low_bit(tmp_path)
    if is_empty:
        with low_memory_init():
            other = Plain()
        assert other.first.weight.is_meta
    loaded = load_low_bit(other if is_empty else Plain(), tmp_path).eval()
    assert torch.equal(loaded(ids), model(ids)) and explain(loaded) == explain(model)
    assert loaded.second.weight is loaded.first.weight


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma", "mixtral"])
def test_our_checkpoint_into_an_empty_model(family, tmp_path):
    model = optimize_model(tiny(family, tie_word_embeddings=True), kv_cache="fp8")
    model.generation_config.eos_token_id = [7, 8]
    model.save_low_bit(tmp_path, max_shard_size="100KB")
    with low_memory_init():
        empty = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert all(each.is_meta for each in empty.parameters())
    loaded = load_low_bit(empty, tmp_path)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits) and explain(loaded) == explain(model)
    assert loaded.generation_config.eos_token_id == [7, 8]


def test_a_model_of_another_shape_is_left_as_it_was(tmp_path):
    optimize_model(tiny()).save_low_bit(tmp_path)
    model = tiny(vocab_size=100)
    before = model(IDS).logits
    with pytest.raises(CheckpointError, match="shape"):
        load_low_bit(model, tmp_path)
    assert torch.equal(model(IDS).logits, before) and explain(model).backend is None


def test_a_plain_module_never_replaces_a_config(tmp_path):
    tiny().config.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match=r"config\.json"):
        optimize_model(sequential()).save_low_bit(tmp_path)
