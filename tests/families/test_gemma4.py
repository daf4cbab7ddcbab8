"""Gemma 4, as it is published: inside a multimodal model."""

import pytest
import torch
import transformers

from census import tiny_model
from support import EXACT, cache_of, error, greedy, pair
from xpu_llm import AutoModelForCausalLM
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.quant import PackedWeight, convert
from xpu_llm.quant.calibration import text

IDS = torch.randint(8, 80, (2, 30), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(30) >= torch.tensor([[7], [0]])).long()
KEPT = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}


def model_of(family="gemma4", **text):
    model = tiny_model(family, auto=transformers.AutoModelForImageTextToText, text_config=text)
    for layer in model.get_decoder().layers:
        layer.layer_scalar.uniform_(0.5, 1.5)
    return model


@pytest.mark.parametrize("family", ["gemma4", "gemma4_unified"])
@pytest.mark.parametrize("sight", [None, "vision"])
def test_text_takes_one_call_a_token(family, sight, backend, runs):
    ours, stock = pair(model_of(family, use_bidirectional_attention=sight), backend=backend)
    runs.clear()
    inputs = {"attention_mask": MASK, "mm_token_type_ids": torch.zeros_like(IDS)}
    actual, expected = (greedy(each, IDS, 6, **inputs, **KEPT).logits for each in (ours, stock))
    assert error(torch.stack(actual), torch.stack(expected)) < EXACT
    # On sycl, a prompt's attention may go to oneDNN, between several calls.
    decoding = runs[[run.samples for run in runs].index(True) :]
    assert runs.backends == {backend} and sum(run.is_fused for run in decoding) == 5
    assert sum(run.samples for run in runs) == 6


def test_a_placeholder_that_is_generated_is_embedded_as_padding():
    ours, stock = pair(model_of())
    forced = {"sequence_bias": {(stock.config.image_token_id,): 100.0}}
    actual, expected = (greedy(each, IDS, 4, **forced, **KEPT).logits for each in (ours, stock))
    assert error(torch.stack(actual), torch.stack(expected)) < EXACT


def test_a_large_table_of_per_layer_inputs_is_packed(monkeypatch, tmp_path):
    monkeypatch.setattr(convert, "_LARGE_TABLE", 10_000)
    ours, stock = pair(model_of(), "sym_int4", backend="torch")
    assert isinstance(ours.get_decoder().embed_tokens_per_layer.weight, PackedWeight)
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT
    ours.save_low_bit(tmp_path)
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path, backend="torch")
    assert torch.equal(loaded(IDS).logits, ours(IDS).logits)


def test_a_prompt_skips_the_layers_that_share_keys(monkeypatch):
    ours, stock = pair(model_of())
    launch, work = CpuPlan._launch, []

    def spy(plan, address, count, step):
        work.append((step.tokens, count))
        launch(plan, address, count, step)

    monkeypatch.setattr(CpuPlan, "_launch", spy)
    output = ours(IDS, logits_to_keep=2)
    assert error(output.logits, stock(IDS).logits[:, -2:]) < EXACT
    (early, few), (late, every) = (each for each in work if each[1] > 1)
    assert (early, late) == (56, 4) and few < 0.6 * every
    assert cache_of(output).get_seq_length() == 30 and len(cache_of(output).parts) == 2


def test_pictures_that_see_themselves_whole_fuse_layer_by_layer(runs):
    text = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    ours, stock = pair(model_of(use_bidirectional_attention="vision", **text))
    types = torch.zeros_like(IDS)
    types[:, 10:14] = 1
    runs.clear()
    actual, expected = (each(IDS, mm_token_type_ids=types).logits for each in (ours, stock))
    assert error(actual, expected) < EXACT < error(expected, stock(IDS).logits)
    assert len(runs.fused) >= 4


def test_calibration_sees_every_token_in_the_layers_that_share_keys():
    model, seen = model_of(), []
    last = model.get_decoder().layers[-1].mlp.up_proj
    last.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    text.run(model, IDS[:1])
    assert seen == [IDS.shape[1]]
