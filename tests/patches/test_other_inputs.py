"""Encoder-decoders and vision-language models, whose inputs the census does not have."""

import re

import pytest
import torch
import transformers

from census import tiny_model
from support import CACHE, EXACT, error, pair
from xpu_llm import explain, optimize_model
from xpu_llm.kv import DynamicFp8Cache

IMAGE = 150
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_QWEN_TEXT = {"rope_parameters": _MROPE, "head_dim": 16}
_QWEN_IDS = {"vision_start_token_id": 7}


def _text(image_tokens=0):
    ids = torch.randint(8, 80, (2, 7 + image_tokens), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    if image_tokens:
        ids[:, 3], ids[:, 4 : 4 + image_tokens] = 7, IMAGE
    return {"input_ids": ids, "attention_mask": mask}


def _pictures(tokens, *shape):
    return lambda: _text(tokens) | {"pixel_values": torch.randn(2, *shape, 3, 16, 16)}


def _with_token_types(make, name="token_type_ids"):
    def inputs():
        call = make()
        return call | {name: (call["input_ids"] == IMAGE).long()}

    return inputs


def _patches():
    grid = torch.tensor([[1, 4, 4]] * 2)
    return _text(4) | {"pixel_values": torch.randn(32, 96), "image_grid_thw": grid}


_qwen_inputs = _with_token_types(_patches, "mm_token_type_ids")
VISION = {
    "llava": ({"image_token_index": IMAGE}, _pictures(16)),
    "gemma3": (
        {"image_token_index": IMAGE, "mm_tokens_per_image": 4},
        _with_token_types(_pictures(4)),
    ),
    "idefics3": ({"image_token_id": IMAGE}, _pictures(4, 1)),
    "qwen2_vl": (
        {"image_token_id": IMAGE, "text_config": {"rope_parameters": _MROPE}, **_QWEN_IDS},
        _qwen_inputs,
    ),
    "qwen3_vl_moe": (
        {
            "image_token_id": IMAGE,
            "text_config": _QWEN_TEXT,
            "vision_config": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
            **_QWEN_IDS,
        },
        _qwen_inputs,
    ),
}
SEQ2SEQ = ["t5", "bart", "marian", "t5gemma", "switch_transformers"]


def _generated(model, inputs, **options):
    options |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    output = model.generate(**inputs, max_new_tokens=3, do_sample=False, **options)
    return torch.stack(output.logits)


def _check(model, inputs, folder):
    ours, stock = pair(model)
    for beams in (1, 2):
        expected = _generated(stock, inputs, num_beams=beams)
        assert error(_generated(ours, inputs, num_beams=beams), expected) < EXACT
    cache = DynamicFp8Cache(config=stock.config)
    if stock.config.is_encoder_decoder:
        cache = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
    actual = _generated(optimize_model(ours, None, kv_cache="fp8"), inputs)
    assert error(actual, _generated(stock, inputs, **{CACHE: cache})) < 0.02

    ours, stock = pair(model, "sym_int4", backend="torch")
    logits = _generated(ours, inputs)
    assert error(logits, _generated(stock, inputs)) < EXACT
    ours.save_low_bit(folder)
    attention = {"attn_implementation": model.config._attn_implementation}
    loaded = optimize_model(type(model).from_pretrained(folder, **attention), None, backend="torch")
    assert torch.equal(_generated(loaded, inputs), logits)


@pytest.mark.parametrize("model_type", VISION)
def test_vision_language_models_see_their_pixels(model_type, tmp_path):
    overrides, make_inputs = VISION[model_type]
    model = tiny_model(model_type, auto=transformers.AutoModelForImageTextToText, **overrides)
    inputs = make_inputs()
    assert error(_generated(model, make_inputs()), _generated(model, inputs)) > 0.01
    _check(model, inputs, tmp_path)


@pytest.mark.parametrize("model_type", SEQ2SEQ)
def test_encoder_decoders(model_type, tmp_path):
    # SDPA would leave out a soft cap.
    options = {"attn_implementation": "eager"} if model_type == "t5gemma" else {}
    model = tiny_model(model_type, auto=transformers.AutoModelForSeq2SeqLM, **options)
    model.generation_config.decoder_start_token_id = 0
    _check(model, _text(), tmp_path)


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "idefics3", "qwen2_vl"])
@pytest.mark.parametrize("options", [{}, {"use_cache": True}, {"use_cache": False}], ids=str)
def test_a_bare_forward_of_a_vision_language_model_is_fused(model_type, options, runs):
    overrides, make_inputs = VISION[model_type]
    model = tiny_model(model_type, auto=transformers.AutoModelForImageTextToText, **overrides)
    (ours, stock), inputs = pair(model), make_inputs() | options
    runs.clear()
    actual, expected, shown = ours(**inputs), stock(**inputs), inputs["attention_mask"].bool()
    assert error(actual.logits[shown], expected.logits[shown]) < EXACT
    assert set(runs.fused) == {"cpu"} and actual.keys() == expected.keys()
    found = explain(ours)
    assert re.search(r"the 1 layers of model\.vis\S+ run fused", str(found))
    assert found.fused_layers == stock.config.text_config.num_hidden_layers
