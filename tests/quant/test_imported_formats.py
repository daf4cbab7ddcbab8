"""The formats that only importers give: their layouts, and all that a model does with them."""

import json

import pytest
import torch

import write_grid_entries
from census_models import tiny_model
from support import ROUNDED, error, ids_of, op_cases, pair, randomized, reference
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, optimize_model
from xpu_llm.quant import FORMATS
from xpu_llm.quant.convert import packed_weights
from xpu_llm.quant.encoding import encode
from xpu_llm.quant.recipe import Recipe

NAMES = list(reference.IMPORTED_LAYOUTS)
each_format = pytest.mark.parametrize("name", NAMES)


@each_format
def test_the_layout_is_as_documented(name):
    format, data = FORMATS[name], op_cases.random_bytes(name, 37, 600).data
    expected = reference.weights_of(data, name, 37, 600).float()
    assert torch.equal(format.decode(data, 600)[:37], expected)
    assert torch.equal(format.decode_rows(data, torch.tensor([36, 2]), 600), expected[[36, 2]])
    codes, fields = format.unpack(data, 600)
    assert torch.equal(format.pack(codes[:, :600], fields), data)


def test_the_kernels_have_the_grids_of_the_gguf_package():
    assert write_grid_entries.HEADER.read_text() == write_grid_entries.text()


@each_format
def test_low_bit_cannot_name_it(name):
    with pytest.raises(ValueError, match=f"{name} is only for weights that another tool"):
        optimize_model(torch.nn.Linear(32, 32), {"*": name})


@each_format
@pytest.mark.parametrize("size", [0, 1e-3, 100])
def test_weights_of_any_size(name, size):
    weight = size * torch.randn(16, 300)
    matrix = encode("w", weight, FORMATS[name], "auto", scales_columns=True)
    most = {2: 0.4, 3: 0.23, 4: 0.125}[matrix.format.bits]
    assert (matrix.decode(torch.float32) - weight).norm() <= most * weight.norm()


def imported(monkeypatch, model_type="llama", backend="cpu"):
    """A model whose weights take turns through the formats, and a stock one with their values."""
    turns = {}

    def format_for(self, names, *_):
        return FORMATS[NAMES[turns.setdefault(names[0], len(turns)) % len(NAMES)]]

    # Rounding could tip a close choice of experts, so every token takes them all.
    options = {
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4},
        "deepseek_v3": {"num_hidden_layers": 2, "first_k_dense_replace": 2},
    }
    with monkeypatch.context() as patch:
        patch.setattr(Recipe, "format_for", format_for)
        model = randomized(tiny_model(model_type, **options.get(model_type, {})))
        return pair(model, "sym_int4", backend=backend)


@each_format
def test_an_edit_of_one_row_leaves_the_others(name):
    layer = optimize_model(torch.nn.Sequential(torch.nn.Linear(300, 40)))[0]
    weight = layer.weight.over(encode("w", torch.randn(40, 300), FORMATS[name], "auto"))
    before = weight.dequantize()
    weight[3] = -3 * before[3]
    after = weight.dequantize()
    assert weight.matrix.format.name == name
    assert (after != before).any(1).nonzero().tolist() == [[3]]
    assert (after[3] + 3 * before[3]).norm() < 0.4 * 3 * before[3].norm()


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "deepseek_v3"])
def test_a_model_runs_fused_and_reloads_bit_for_bit(model_type, monkeypatch, runs, tmp_path):
    (model, stock), ids = imported(monkeypatch, model_type), ids_of(1, 12) % 100
    assert {weight.matrix.format.name for _, weight in packed_weights(model)} == {*NAMES}
    runs.clear()
    logits = model(ids).logits
    assert runs.fused == ["cpu"]
    assert error(logits, stock(ids).logits) < ROUNDED
    model.save_low_bit(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == 3
    again = AutoModelForCausalLM.load_low_bit(tmp_path)
    for (_, ours), (_, theirs) in zip(packed_weights(model), packed_weights(again), strict=True):
        assert ours.matrix.format == theirs.matrix.format and torch.equal(
            ours.packed, theirs.packed
        )
    assert torch.equal(again(ids).logits, logits)


def test_an_adapter_merges_and_is_saved(monkeypatch, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    # Rounded activations would add more error, on both sides, than the merge does.
    model, ids = imported(monkeypatch, backend="torch")[0], ids_of(1, 12) % 100
    model = peft.get_peft_model(model, config).eval()
    expected = model(ids).logits
    with pytest.warns(SlowPathWarning, match="widens its layers to sym_int8"):
        model = model.merge_and_unload()
    assert error(model(ids).logits, expected) < ROUNDED
    model.save_low_bit(tmp_path)
    again = AutoModelForCausalLM.load_low_bit(tmp_path, backend="torch")
    assert torch.equal(again(ids).logits, model(ids).logits)
