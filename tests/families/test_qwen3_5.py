"""Qwen3.5, also under its vision tower."""

import pytest
import torch
import transformers

from support import EXACT, error, greedy, needs_sycl, pair
from support.batching import assert_as_alone, batched
from support.stateful import model_of
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, explain

IDS = torch.randint(8, 80, (2, 30), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(30) >= torch.tensor([[7], [0]])).long()
ENDLESS = {"eos_token_id": None, "pad_token_id": 0}
IMAGE = 150
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_TEXT = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}, "head_dim": 16}


@needs_sycl
def test_an_op_that_sycl_lacks_runs_on_torch(runs):
    with pytest.warns(SlowPathWarning, match="DeltaRule op on torch"):
        ours, stock = pair(model_of("qwen3_5_text", linear_key_head_dim=136), backend="sycl")
    runs.clear()
    assert torch.equal(greedy(ours, IDS, 4, **ENDLESS), greedy(stock, IDS, 4, **ENDLESS))
    assert runs.backends == {"sycl", "torch"} and set(runs.fused) == {"sycl"}


def vision_language(family):
    vision = {"num_position_embeddings": 16}
    ids = {"image_token_id": IMAGE, "vision_start_token_id": 7}
    auto = transformers.AutoModelForImageTextToText
    return model_of(family, auto=auto, text_config=_TEXT, vision_config=vision, **ids)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_pictures_take_their_positions(family, backend, runs):
    ours, stock = pair(vision_language(family), backend=backend)
    ids = IDS.clone()
    ids[:, 19], ids[:, 20:26] = 7, IMAGE
    inputs = {"input_ids": ids, "attention_mask": MASK, "mm_token_type_ids": (ids == IMAGE).long()}
    inputs |= {"pixel_values": torch.randn(48, 96), "image_grid_thw": torch.tensor([[1, 4, 6]] * 2)}
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    runs.clear()
    actual, expected = (
        each.generate(**inputs, **options | ENDLESS).logits for each in (ours, stock)
    )
    assert error(torch.stack(actual), torch.stack(expected)) < EXACT
    assert explain(ours).fused and set(runs.fused) == {backend} and len(runs.fused) >= 5
    assert error(*(each(**inputs).logits[MASK.bool()] for each in (ours, stock))) < EXACT


def test_the_text_model_of_a_vision_language_checkpoint(tmp_path):
    model = vision_language("qwen3_5")
    model.save_pretrained(tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert explain(ours).fused and error(ours(IDS).logits, model(IDS).logits) < EXACT
    assert explain(AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)).fused


def test_a_vision_language_model_batches_text(runs):
    ours, stock = pair(vision_language("qwen3_5"))
    assert_as_alone(batched(ours, [IDS[0].tolist(), IDS[1, :4].tolist()]), stock)
    assert set(runs.fused) == {"cpu"}
