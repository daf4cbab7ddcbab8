"""Loading and saving a multi-token prediction head."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import DATA, dequantized, greedy, ids_of, same_tensors
from support.mtp import drafting, share_right, with_head
from xpu_llm import AutoModelForCausalLM, CheckpointError, LowBitConfig, explain, optimize_model
from xpu_llm.optimize import load_low_bit, low_memory_init
from xpu_llm.quant import PackedWeight

IDS = ids_of(1, 8) % 80
load, load_stock = (
    AutoModelForCausalLM.from_pretrained,
    transformers.AutoModelForCausalLM.from_pretrained,
)


def same_heads(*models):
    first, *others = (model.mtp_head.state_dict() for model in models)
    return all(same_tensors(first, each) for each in others)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3"])
def test_every_way_to_load_gives_the_same_head(family, tmp_path):
    floats, saved = with_head(tmp_path / "floats", family), tmp_path / "saved"
    model = load(floats, load_in_4bit=True, dtype=torch.bfloat16)
    assert isinstance(model.mtp_head.layer.mlp.experts.gate_up_proj, PackedWeight)
    model.save_low_bit(saved, max_shard_size="100KB")
    with low_memory_init():
        empty = load_stock(saved)
    assert same_heads(
        model,
        optimize_model(load_stock(floats, dtype=torch.bfloat16)),
        optimize_model(load(floats, dtype=torch.bfloat16)),
        load_stock(floats, dtype=torch.bfloat16, quantization_config=LowBitConfig()),
        AutoModelForCausalLM.load_low_bit(saved),
        load_stock(saved),
        load_low_bit(empty, saved),
    )
    assert not hasattr(transformers.AutoModel.from_pretrained(saved), "mtp_head")
    assert any("has an MTP head" in note for note in explain(model).notes)
    assert not any("mtp" in name for name in model.state_dict())


def test_experts_may_be_stacked_in_the_file(tmp_path):
    separate = load(with_head(tmp_path, "qwen3_5_moe_text"))
    stacks = dequantized(separate.mtp_head.layer.mlp.experts)

    def stack(tensors):
        for name in [each for each in tensors if each.startswith("mtp.layers.0.mlp.experts.")]:
            del tensors[name]
        tensors |= {f"mtp.layers.0.mlp.experts.{name}": each for name, each in stacks.items()}

    edit_tensors(tmp_path, stack)
    assert same_heads(optimize_model(separate), load(tmp_path, load_in_4bit=True))


@pytest.mark.filterwarnings("ignore:.*has no place for")
def test_a_float_head_beside_another_tools_weights(tmp_path, monkeypatch):
    shutil.copytree(DATA / "imported/autoround_gptq", tmp_path, dirs_exist_ok=True)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    layer = transformers.AutoModel.from_config(config).layers[0]
    width, head = config.hidden_size, layer.state_dict(prefix="mtp.layers.0.")
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{name}.weight"] = torch.ones(width)
    head["mtp.fc.weight"] = torch.eye(width, 2 * width)
    edit_tensors(tmp_path, lambda tensors: tensors.update(head))
    rounds, model, ids = drafting(monkeypatch), load(tmp_path), IDS % 30
    assert isinstance(model.mtp_head.layer.mlp.up_proj.weight, PackedWeight)
    assert torch.equal(greedy(model, ids, use_mtp=True), greedy(model, ids)) and rounds[0][0]


def test_a_float_head_is_saved_and_quantized_later(tmp_path):
    floats = with_head(tmp_path / "floats")
    load(floats).save_low_bit(tmp_path / "saved")
    assert same_heads(*(load(each, load_in_4bit=True) for each in (floats, tmp_path / "saved")))


def test_only_a_checkpoint_with_a_head_needs_version_3(tmp_path):
    model = load(with_head(tmp_path / "floats"), load_in_low_bit="sym_int4")
    for version in (3, 2):
        model.save_low_bit(tmp_path / "saved")
        config = json.loads((tmp_path / "saved/config.json").read_text())
        assert config["quantization_config"]["format_version"] == version
        assert hasattr(load(tmp_path / "saved"), "mtp_head") == (version == 3)
        model.mtp_head = None


def test_the_released_checkpoint_drafts(monkeypatch):
    rounds, model = drafting(monkeypatch), load(DATA / "checkpoints/v3")
    assert torch.equal(greedy(model, IDS, 30, use_mtp=True), greedy(model, IDS, 30))
    assert share_right(rounds) > 0.2


def test_a_damaged_head_is_named(tmp_path):
    load(with_head(tmp_path / "floats"), load_in_4bit=True).save_low_bit(tmp_path / "saved")
    edit_tensors(tmp_path / "saved", lambda tensors: tensors["mtp_head.norm.weight"].add_(1))
    with pytest.raises(CheckpointError, match=r"mtp_head\.norm\.weight differs"):
        load(tmp_path / "saved")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda tensors: tensors.pop("mtp.norm.weight"), "lacks its norm.weight"),
        (lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2, 2)}), "is [2, 1]"),
        (lambda tensors: tensors["mtp.fc.weight"].fill_(torch.nan), "holds NaN"),
        (lambda tensors: tensors.update({"mtp.norm.weight": torch.ones(1).char()}), "torch.int8"),
    ],
)
def test_a_head_that_does_not_fit_is_left_out(change, why, tmp_path):
    edit_tensors(with_head(tmp_path), change)
    model = load(tmp_path, load_in_4bit=True)
    assert any("MTP head is left out" in note and why in note for note in explain(model).notes)
    with pytest.raises(ValueError, match="this model has none"):
        greedy(model, IDS, use_mtp=True)
