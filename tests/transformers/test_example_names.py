"""The smaller names that ipex-llm's own examples use."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import transformers

from support import ROUNDED, error, greedy, ids_of, randomized, tiny
from xpu_llm import explain, optimize_model
from xpu_llm.mixins import extend
from xpu_llm.transformers import Qwen2VLForConditionalGeneration, timing
from xpu_llm.transformers.convert import get_enable_ipex
from xpu_llm.utils.common import invalidInputError

IDS = ids_of(1, 6)


def test_ipex_never_generates(monkeypatch):
    monkeypatch.setenv("BIGDL_OPT_IPEX", "true")
    assert get_enable_ipex() is False


def test_invalid_input_error():
    invalidInputError(True, "unseen")
    with pytest.raises(RuntimeError, match=r"^wrong\nmend it$"):
        invalidInputError(0, errMsg="wrong", fixMsg="mend it")


def test_qwen2_vl_as_its_example_loads_it(tmp_path):
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 203}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    stock = randomized(transformers.Qwen2VLForConditionalGeneration(config))
    stock.save_pretrained(tmp_path)
    model = Qwen2VLForConditionalGeneration.from_pretrained(
        tmp_path,
        load_in_low_bit="sym_int8",
        optimize_model=True,
        trust_remote_code=True,
        modules_to_not_convert=["vision"],
        use_cache=True,
        model_hub="huggingface",
    )
    assert isinstance(model, type(stock)) and explain(model).low_bit == "sym_int8"
    assert error(model(IDS).logits, stock(IDS).logits) < ROUNDED


@pytest.mark.parametrize(
    ("given", "dtype"),
    [(torch.float16, torch.float16), ("bfloat16", torch.bfloat16), ("auto", torch.float32)],
)
def test_optimize_model_takes_a_dtype(given, dtype, runs):
    stock = tiny()
    expected, frequencies = stock(IDS).logits, stock.model.rotary_emb.inv_freq.clone()
    model = optimize_model(stock, "sym_int8", torch_dtype=given)
    runs.clear()
    logits = model(IDS).logits
    assert logits.dtype == model.model.norm.weight.dtype == dtype and set(runs.fused) == {"cpu"}
    assert error(logits, expected) < ROUNDED
    assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)


def test_optimize_models_older_name_and_a_wrong_dtype():
    model = tiny()
    with pytest.raises(ValueError, match="torch_dtype is float32"):
        optimize_model(model, torch_dtype=torch.int8)
    assert explain(model).backend is None
    assert optimize_model(model, replace_embedding=True).model.embed_tokens.stays_on_host


def test_a_pipelines_times(monkeypatch):
    """The clock reads 0 at the start, 10 after the first token, and 2 more after each other."""
    model = optimize_model(tiny())
    expected = greedy(model, IDS, 5)
    extend(model, timing.TimedModel)

    def timed(count, **options):
        readings = itertools.chain([0], itertools.count(10, 2))
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=readings.__next__))
        return greedy(model, IDS, count, **options)

    assert torch.equal(timed(5), expected)
    assert (model.first_token_time, model.rest_cost_mean) == (10, 2)
    timed(5, num_beams=2)
    assert (model.first_token_time, model.rest_cost_mean) == (10, 2)
    assert timed(5, stopping_criteria=[lambda ids, *_, **__: ids[:, 0] >= 0]).shape[1] == 7
    assert model.first_token_time == 10 and math.isnan(model.rest_cost_mean)
