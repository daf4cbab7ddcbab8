"""Files that llama.cpp has converted and quantized. tests/check_gguf_families.py remakes them."""

import re

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from support import DATA, ROUNDED, dequantized, error, greedy, same_tensors, tiny
from support.gguf_writer import Contents, converted, encoded
from support.mtp import drafting
from xpu_llm import AutoModelForCausalLM, CheckpointError, explain
from xpu_llm.families.projectors import PROJECTORS
from xpu_llm.families.registry import ARCHITECTURES
from xpu_llm.importers.gguf import check, tensors, views
from xpu_llm.importers.gguf.header import read_header
from xpu_llm.transformers import AutoModelForImageTextToText

FILES = DATA / "gguf"
NAMES = sorted(each.stem for each in FILES.glob("*.safetensors"))
TOWERS = [name for name in NAMES if name.endswith("-vision")]
# The expected logits are in float16, and so is ggml's GELU.
CLOSE = 4e-3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def load(path, **options):
    return AutoModelForCausalLM.from_gguf(path, with_tokenizer=False, **options)[0]


def expected_of(name):
    return load_file(FILES / f"{name}.safetensors")


def text_errors(model, name):
    """The fixture has llama.cpp's logits for every third token."""
    expected = expected_of(name)
    differences = model(expected["ids"]).logits[:, ::3] - expected["logits"]
    return differences.abs().amax(-1) / expected["logits"].abs().max()


def picture_logits(model, name):
    found = expected_of(name).items()
    inputs = {key.removeprefix("picture."): each for key, each in found if "picture." in key}
    return model(**inputs).logits[:, -8:]


def contents_of(name):
    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    values = {key: each.contents() for key, each in reader.fields.items() if key[:5] != "GGUF."}
    held = {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors}
    return Contents(values.pop("general.architecture"), values, held)


def renamed(entries, patterns):
    def rename(name):
        for pattern, replacement in patterns.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): each for name, each in entries.items()}


def floats_of(contents, name):
    return torch.from_numpy(gguf.dequantize(*contents.tensors[name]).copy())


def notes_of(model):
    return "\n".join(explain(model).notes)


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_llama_cpps(name, tmp_path, runs):
    assert text_errors(load(FILES / f"{name}.gguf", backend="torch"), name).max() < CLOSE
    model = load(FILES / f"{name}.gguf")
    runs.clear()
    errors = text_errors(model, name)
    assert set(runs.fused) == {"cpu"} and errors.median() < ROUNDED
    model.save_low_bit(tmp_path)
    again = AutoModelForCausalLM.load_low_bit(tmp_path)
    assert same_tensors(dequantized(again), dequantized(model))
    assert torch.equal(text_errors(again, name), errors)


def test_heads_that_share_a_block_keep_their_codes(monkeypatch):
    monkeypatch.setattr(tensors, "_SLAB_ELEMENTS", 48 * 256)
    model = load(FILES / "qwen35-k.gguf")
    weight = model.model.layers[0].linear_attn.out_proj.weight
    heads = floats_of(contents_of("qwen35-k"), "blk.0.ssm_out.weight").unflatten(1, (4, -1))
    assert weight.matrix.format.name == "q4_k" and "requantized" not in notes_of(model)
    assert torch.equal(weight.dequantize(), heads[:, [0, 2, 1, 3]].flatten(1))


@pytest.mark.parametrize("name", ["qwen35moe", "glm4moelite"])
def test_the_mtp_head_drafts_and_is_saved(name, tmp_path, monkeypatch):
    model, ids = load(FILES / f"{name}.gguf"), expected_of(name)["ids"]
    rounds, options = drafting(monkeypatch), {"min_new_tokens": 12}
    assert torch.equal(greedy(model, ids, use_mtp=True, **options), greedy(model, ids, **options))
    assert sum(right for _, right in rounds) > 0
    model.save_low_bit(tmp_path)
    again = AutoModelForCausalLM.load_low_bit(tmp_path)
    assert same_tensors(dequantized(again.mtp_head), dequantized(model.mtp_head))


def test_an_incomplete_mtp_head_is_left_out(path):
    contents = contents_of("qwen35moe")
    del contents.tensors["blk.2.nextn.hnorm.weight"]
    model = load(contents.write(path), backend="torch")
    assert re.search("MTP head is left out.*lacks blk.2.nextn.hnorm", notes_of(model))
    assert text_errors(model, "qwen35moe").max() < CLOSE


def test_a_file_with_only_an_mtp_head_is_refused():
    header = read_header(FILES / "qwen35moe.gguf")
    header.tensors = {k: each for k, each in header.tensors.items() if not re.match("blk.[01]", k)}
    with pytest.raises(ValueError, match="only an MTP head"):
        check(header)


def test_the_manual_lists_all_that_opens():
    page = (DATA.parents[1] / "docs" / "development" / "gguf.md").read_text(encoding="utf-8")
    assert [name for name in [*ARCHITECTURES, *PROJECTORS] if f"`{name}`" not in page] == []


def wide_mixtral(gate, up):
    """With one layer, whose experts have rows of whole K-quant blocks."""
    contents = converted(tiny(hidden_size=256, num_attention_heads=4, num_hidden_layers=1))
    contents.update({"*.expert_count": 2, "*.expert_used_count": 1})
    for part, kind in {"gate": gate, "up": up, "down": Type.F16}.items():
        del contents.tensors[f"blk.0.ffn_{part}.weight"]
        shape = (256, 40) if part == "down" else (40, 256)
        data = encoded(torch.randn(2 * shape[0], shape[1]) / 16, kind)
        contents.tensors[f"blk.0.ffn_{part}_exps.weight"] = data.reshape(2, shape[0], -1), kind
    return contents.add_floats("blk.0.ffn_gate_inp.weight", torch.randn(2, 256))


def gate_and_up(contents):
    return [floats_of(contents, f"blk.0.ffn_{part}_exps.weight") for part in ("gate", "up")]


@pytest.mark.parametrize(
    ("gate", "up", "format", "loss"),
    [
        ("Q4_K", "Q4_K", "q4_k", 0),
        ("Q5_K", "Q4_K", "q5_k", 0),
        ("Q4_0", "Q5_0", "sym_int5", 0),
        ("IQ4_NL", "Q4_0", "sym_int8", 0),
        ("Q4_K", "Q6_K", "q6_k", 0.03),
        ("Q5_K", "Q6_K", "sym_int8", 0.01),
        ("F32", "Q8_0", "fp16", 1e-3),
    ],
)
def test_gate_and_up_experts_of_two_types(gate, up, format, loss, path, monkeypatch):
    monkeypatch.setattr(views.Rows, "floats", floats_but_no_stack)
    contents = wide_mixtral(Type[gate], Type[up])
    model = load(contents.write(path))
    weight = model.model.layers[0].mlp.experts.gate_up_proj
    expected = torch.cat(gate_and_up(contents), 1)
    assert weight.matrix.format.name == format
    assert (weight.dequantize() - expected).norm() <= loss * expected.norm()
    assert (f"requantized to {format}" in notes_of(model)) == (loss > 0)


def floats_but_no_stack(rows, floats=views.Rows.floats):
    assert not rows.is_stack
    return floats(rows)


@pytest.mark.parametrize(("of_up", "format", "loss"), [(1, "sym_int4", 1e-7), (3, "q6_k", 0.03)])
def test_a_scale_multiplies_its_weight(of_up, format, loss, path):
    contents, scales = wide_mixtral(Type.Q4_0, Type.Q4_0), torch.tensor([0.5, 0.125])
    contents.add_floats("blk.0.ffn_gate_exps.scale", scales)
    contents.add_floats("blk.0.ffn_up_exps.scale", scales * of_up)
    contents.add_floats("blk.0.attn_v.scale", [2]).add_floats("blk.0.attn_v.input_scale", [7])
    layer = load(contents.write(path)).model.layers[0]
    (gate, up), weight = gate_and_up(contents), layer.mlp.experts.gate_up_proj
    expected = torch.cat([gate, up * of_up], 1) * scales[:, None, None]
    assert weight.matrix.format.name == format
    assert (weight.dequantize() - expected).norm() <= loss * expected.norm()
    assert torch.equal(
        layer.self_attn.v_proj.weight, 2 * floats_of(contents, "blk.0.attn_v.weight")
    )


def test_experts_that_are_stored_one_by_one(path):
    contents = contents_of("mixtral")
    for name in [name for name in contents.tensors if "_exps" in name]:
        data, kind = contents.tensors.pop(name)
        contents.tensors |= {name.replace("_exps", f".{i}"): (e, kind) for i, e in enumerate(data)}
    assert same_tensors(
        *(dequantized(load(x)) for x in (contents.write(path), FILES / "mixtral.gguf"))
    )


@pytest.mark.parametrize("rows", [0, 1])
def test_joined_tensors_are_parted(rows, path):
    stock = tiny(hidden_size=64, num_attention_heads=4, intermediate_size=96, num_hidden_layers=1)
    contents = converted(stock, Type.Q8_0)
    q, k, v = (contents.tensors.pop(f"blk.0.attn_{part}.weight")[0] for part in "qkv")
    contents.tensors["blk.0.attn_qkv.weight"] = np.concatenate([q, q[:rows], k, v]), Type.Q8_0
    if rows:
        with pytest.raises(CheckpointError, match=r"attn_qkv\.weight is .* unlike its metadata"):
            load(contents.write(path))
    else:
        assert same_tensors(dequantized(load(contents.write(path))), dequantized(stock))


def test_ollamas_gpt_oss(path):
    contents = contents_of("gpt-oss")
    contents.update({"*.rope.scaling.type": None, "*.expert_feed_forward_length": None})
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}
    values = renamed(contents.values, {"^gpt-oss": "gptoss"})
    Contents("gptoss", values, renamed(contents.tensors, names)).write(path)
    assert text_errors(load(path, backend="torch"), "gpt-oss").max() < CLOSE


@pytest.mark.parametrize("name", TOWERS)
def test_a_projector_gives_the_vision_language_model(name, tmp_path):
    model = load(FILES / f"{name}.gguf", mmproj=FILES / f"{name}.mmproj.gguf", backend="torch")
    logits = picture_logits(model, name)
    assert text_errors(model, name).max() < CLOSE
    # The expected logits are those of the tower before llama.cpp made it Q8_0.
    assert error(logits, expected_of(name)["picture_logits"]) < ROUNDED
    model.save_low_bit(tmp_path)
    again = AutoModelForImageTextToText.load_low_bit(tmp_path, backend="torch")
    assert torch.equal(picture_logits(again, name), logits)


_OLLAMAS_NAMES = {
    "gemma3-vision": {
        "(patch|position)_embd": r"\1_embedding",
        "post_ln": "post_layernorm",
        r"ln(\d)": r"layer_norm\1",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        r"^mm\.": "mm.mm_",
    },
    "mistral3-vision": {
        "patch_embd": "patch_conv",
        "pre_ln": "encoder_norm",
        "attn_out": "attn_output",
        "ln1": "attn_norm",
        "ln2": "ffn_norm",
        r"mm\.(\d)": r"mm.linear_\1",
        "input_norm": "norm",
        "patch_merger": "patch_merger.merging_layer",
    },
    "qwen35-vision": {
        "position_embd": "pos_embed",
        "patch_embd": "patch_embed",
        "post_ln": "merger.norm",
        r"mm\.0": "v.merger.linear_fc1",
        r"mm\.2": "v.merger.linear_fc2",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
        r"ln(\d)": r"norm\1",
    },
}


def as_ollama_has_it(name):
    """After Ollama's converter, which puts the tower into the model's file."""
    text, tower = contents_of(name), contents_of(f"{name}.mmproj")
    held = tower.tensors
    if name == "mistral3-vision":
        for key in [key for key in held if re.search("attn_[qk]", key)]:
            data, kind = held[key]
            held[key] = data.reshape(2, 8, 2, -1).swapaxes(1, 2).reshape(data.shape), kind
        keys = {
            "yarn_log_multiplier": "mscale_all_dim",
            "attention.temperature_scale": "rope.scaling_beta",
        }
        text.values = renamed(text.values, keys)
    elif name == "qwen35-vision":
        frames = [held.pop(f"v.patch_embd.weight{end}")[0] for end in ("", ".1")]
        tower.add_floats("v.patch_embd.weight", np.stack(frames, 2).reshape(-1, 2, 4, 4))
        for key in [key for key in held if "attn_qkv" in key]:
            data, kind = held.pop(key)
            parts = zip("qkv", np.split(data, 3), strict=True)
            held |= {key.replace("qkv", part): (each, kind) for part, each in parts}
        text.tensors = renamed(text.tensors, {r"ssm_dt\.bias": "ssm_dt"})
        text.update({"*.attention.head_count_kv": [0, 2], "*.attention.recurrent_layers": None})
        text.update({"*.full_attention_interval": 2, "*.rope.dimension_sections": [2, 1, 1]})
    else:
        text.values = renamed(
            text.values, {"freq_base$": "global.freq_base", "freq_base_swa": "local.freq_base"}
        )
        text.update({"*.attention.layer_norm_rms_epsilon": None, "*.mm.tokens_per_image": 4})
    text.update({f"*{key[4:]}": each for key, each in tower.values.items() if "clip.vision" in key})
    text.tensors |= renamed(held, _OLLAMAS_NAMES[name])
    return text


@pytest.mark.parametrize("name", TOWERS)
def test_ollamas_file_is_its_own_projector(name, path):
    model = load(as_ollama_has_it(name).write(path), backend="torch")
    assert text_errors(model, name).max() < CLOSE
    assert "give the file as mmproj too" in notes_of(model)
    both = (
        load(path, mmproj=path),
        load(FILES / f"{name}.gguf", mmproj=FILES / f"{name}.mmproj.gguf"),
    )
    assert torch.equal(*(picture_logits(each, name) for each in both))


def test_ollamas_gemma3_implies_its_rope_scaling(path):
    contents = as_ollama_has_it("gemma3-vision").update({"*.context_length": 131072})
    rope = check(read_header(contents.write(path))).model.config.rope_parameters["full_attention"]
    assert (rope["rope_type"], rope["factor"]) == ("linear", 8)


def test_an_early_projector_has_its_mlp_names_swapped(path):
    tower, text = contents_of("gemma3-vision.mmproj"), FILES / "gemma3-vision.gguf"
    tower.tensors = renamed(tower.tensors, {"_up": "_old", "_down": "_up", "_old": "_down"})
    towers = tower.write(path), FILES / "gemma3-vision.mmproj.gguf"
    assert same_tensors(*(dequantized(load(text, mmproj=each)) for each in towers))


@pytest.mark.parametrize(
    ("model", "mmproj", "cause"),
    [
        ("gemma3-vision.mmproj", None, "it is a projector"),
        ("mixtral", "mixtral", "no vision tower"),
        ("qwen35-vision", "gemma3-vision.mmproj", "not for a qwen35"),
        ("qwen35-k", "qwen35-vision.mmproj", "of width 256"),
    ],
)
def test_files_that_do_not_go_together(model, mmproj, cause):
    with pytest.raises(ValueError, match=cause):
        load(FILES / f"{model}.gguf", mmproj=mmproj and FILES / f"{mmproj}.gguf")


@pytest.mark.parametrize("name", ["gemma4-moe", "qwen35moe"])
def test_the_check_reads_no_tensor(name, path):
    header = read_header(contents_of(name).write(path))
    path.unlink()
    found, model = check(header), load(FILES / f"{name}.gguf")
    sizes = {key: each.size(torch.float32) for key, each in found.parameters.items()}
    held = model.state_dict()
    assert isinstance(model, type(found.model))
    assert sizes == {key: held[key].nbytes for key in sizes}


@pytest.mark.parametrize(
    ("name", "values", "kind", "cause"),
    [
        ("mixtral", {"*.expert_used_count": 9}, CheckpointError, "uses 9 of 4 experts"),
        ("mixtral", {"*.expert_group_count": 2}, ValueError, "expert_group_count is 2"),
        ("glm4moelite", {"*.expert_group_count": 3}, CheckpointError, "of 3 groups"),
        ("glm4moelite", {"*.attention.temperature_scale": 0.5}, ValueError, "temperature_scale"),
        ("gpt-oss", {"*.rope.freq_base_swa": 99.0}, ValueError, "freq_base_swa is 99"),
        ("qwen35moe", {"*.rope.section_order": "xytz"}, ValueError, "section_order"),
        ("qwen35moe", {"*.ssm.group_count": 4}, CheckpointError, "its metadata"),
        ("qwen3next", {"*.ssm.state_size": 1 << 20}, CheckpointError, "its metadata"),
    ],
)
def test_keys_that_llama_cpp_applies_are_not_ignored(name, values, kind, cause):
    header = read_header(FILES / f"{name}.gguf")
    prefix = header.values["general.architecture"]
    header.values |= {key.replace("*", prefix): value for key, value in values.items()}
    with pytest.raises(kind, match=cause):
        check(header)
