"""Formats in whole models: each on the fused tier, by module, and with mixed precision."""

import pytest
import torch
import transformers
from torch import nn

from support import ROUNDED, dequantized, error, ids_of, pair, same_tensors, tiny
from xpu_llm import AutoModelForCausalLM, explain, optimize_model
from xpu_llm.quant import CHOICES
from xpu_llm.quant.convert import packed_weights

IDS = ids_of(1, 4)


def formats_of(model):
    return {
        name.removesuffix(".weight").removeprefix("model."): weight.matrix.format.name
        for name, weight in packed_weights(model)
    }


@pytest.mark.parametrize("low_bit", CHOICES)
def test_every_format_runs_fused(low_bit, backend, runs):
    ours, stock = pair(tiny(), low_bit, backend=backend)
    runs.clear()
    assert error(ours(IDS).logits, stock(IDS).logits) < ROUNDED
    assert runs.fused == [backend] and formats_of(ours)["layers.0.mlp.up_proj"] == low_bit


@pytest.mark.parametrize("low_bit", CHOICES)
def test_every_format_is_saved_exactly(low_bit, tmp_path):
    model = optimize_model(tiny(), {"*": low_bit, "embed_tokens": low_bit})
    model.save_low_bit(tmp_path)
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path)
    assert same_tensors(loaded.state_dict(), model.state_dict())
    assert torch.equal(loaded(IDS).logits, model(IDS).logits) and explain(loaded).fused


def test_fp8_means_e5m2():
    assert explain(optimize_model(tiny(), "FP8")).low_bit == "fp8_e5m2"


def test_a_mapping_gives_each_module_its_first_match(runs):
    low_bit = {"*": "NF4", "layers.1.*_proj": "q5_k", "up_proj": "q6_k", "o_proj": None}
    ours, stock = pair(tiny(), low_bit)
    found = formats_of(ours)
    assert found["layers.1.mlp.up_proj"] == found["layers.1.self_attn.o_proj"] == "q5_k"
    assert (found["layers.0.mlp.up_proj"], found["layers.0.mlp.gate_proj"]) == ("q6_k", "nf4")
    assert found["lm_head"] == "sym_int8" and "layers.0.self_attn.o_proj" not in found
    runs.clear()
    assert error(ours(IDS).logits, stock(IDS).logits) < ROUNDED and runs.fused == ["cpu"]
    assert explain(ours).formats.keys() == {"nf4", "q5_k", "q6_k", "sym_int8"}


def test_modules_that_a_mapping_leaves_out_keep_their_weights():
    model = optimize_model(tiny(tie_word_embeddings=True), {"lm_head": "q6_k"})
    assert formats_of(model) == {"embed_tokens": "q6_k", "lm_head": "q6_k"}
    assert any("low_bit gives them no format" in note for note in explain(model).notes)


@pytest.mark.parametrize(
    ("low_bit", "message"),
    [
        ({"dwon_proj": "q6_k", "*": "sym_int4"}, "'dwon_proj'.*no linear"),
        ({"*": "int3"}, "'int3'.*sym_int4"),
        ({}, "module names to formats"),
        ({3: "nf4"}, "module names to formats"),
    ],
)
def test_a_bad_mapping_changes_nothing(low_bit, message):
    model = tiny()
    before = dequantized(model)
    with pytest.raises(ValueError, match=message):
        optimize_model(model, low_bit)
    assert same_tensors(dequantized(model), before) and explain(model).backend is None


@pytest.mark.parametrize(("low_bit", "wider"), [("sym_int4", "q6_k"), ("auto", "rot_int6")])
def test_mixed_precision_widens_the_sensitive_weights(low_bit, wider):
    plain, mixed = (
        formats_of(optimize_model(tiny(num_hidden_layers=8), low_bit, mixed_precision=on))
        for on in (False, True)
    )
    widened = {name for name in plain if mixed[name] != plain[name]}
    values = {f"layers.{index}.self_attn.v_proj" for index in range(8)}
    assert widened == values | {"layers.0.mlp.down_proj", "layers.7.mlp.down_proj"}
    assert {mixed[name] for name in widened} == {wider}


def test_loading_follows_a_recipe_and_a_checkpoint_keeps_it(tmp_path):
    tiny().save_pretrained(tmp_path / "floats")
    low_bit = {"*": "q4_k", "o_proj": None}
    load = AutoModelForCausalLM.from_pretrained
    model = load(tmp_path / "floats", load_in_low_bit=low_bit, mixed_precision=True)
    expected = optimize_model(tiny(), low_bit, mixed_precision=True)
    assert same_tensors(model.state_dict(), expected.state_dict())
    model.save_low_bit(tmp_path / "saved")
    assert explain(load(tmp_path / "saved")) == explain(model)
    with pytest.raises(ValueError, match=r"with mixed precision.*Start from the float model"):
        load(tmp_path / "saved", mixed_precision=False)


def test_mixed_precision_cannot_be_added_afterwards():
    with pytest.raises(ValueError, match="needs the float model"):
        optimize_model(optimize_model(tiny()), mixed_precision=True)


def test_the_default_goes_by_each_weights_role():
    model = optimize_model(tiny(num_hidden_layers=3))
    formats = formats_of(model)
    assert formats["embed_tokens"] == "sym_int8" and explain(model).low_bit == "auto"
    five = {name for name in formats if formats[name] == "rot_int5"}
    values = {f"layers.{index}.self_attn.v_proj" for index in range(3)}
    others = "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    assert five == values | {f"layers.{index}.{each}" for index in (0, 2) for each in others}
    assert set(formats.values()) == {"sym_int8", "rot_int5", "rot_int4"}


def test_each_stack_has_a_last_layer_of_its_own():
    def stack(layers):
        return nn.ModuleList(nn.Sequential(nn.Linear(32, 32)) for _ in range(layers))

    model = optimize_model(nn.ModuleDict({"short": stack(3), "long": stack(5)}))
    five = {name for name, each in packed_weights(model) if each.format == "rot_int5"}
    assert five == {f"{each}.0.weight" for each in ("short.0", "short.2", "long.0", "long.4")}


def test_the_default_keeps_what_a_low_bit_model_has():
    model = optimize_model(optimize_model(tiny(), "sym_int4"), kv_cache="int8")
    assert explain(model).low_bit == "sym_int4" and explain(model).kv_cache == "int8"


def _with_encoder(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    if kind == "bert":
        return transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes)), [""]
    if kind == "whisper":
        counts = {
            f"{side}_{what}": 2
            for side in ("encoder", "decoder")
            for what in ("layers", "attention_heads")
        }
        config = transformers.WhisperConfig(
            d_model=32, encoder_ffn_dim=64, decoder_ffn_dim=64, **counts
        )
        return transformers.WhisperForConditionalGeneration(config), ["model.encoder"]
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=99, **sizes),
        vision_config=transformers.CLIPVisionConfig(image_size=28, patch_size=14, **sizes),
    )
    return transformers.LlavaForConditionalGeneration(config), [
        "model.vision_tower",
        "model.multi_modal",
    ]


@pytest.mark.parametrize("kind", ["bert", "whisper", "llava"])
@pytest.mark.parametrize("low_bit", ["auto", "sym_int4"])
def test_encoders_get_8_bits_unless_a_format_is_named(kind, low_bit):
    model, prefixes = _with_encoder(kind)
    optimize_model(model, low_bit, optimize_llm=False)
    in_layers = {
        name: weight.format == "sym_int8"
        for name, weight in packed_weights(model)
        if not any(each in name for each in ("embed", "lm_head", "proj_out"))
    }
    expected = {name: low_bit == "auto" and name.startswith(tuple(prefixes)) for name in in_layers}
    assert in_layers and in_layers == expected and explain(model).low_bit == low_bit
