"""Small real models, from the Hugging Face Hub."""

import copy

import pytest
import torch
import transformers

from support import cache_of, error, greedy, needs_sycl
from xpu_llm import AutoModelForCausalLM, explain, optimize_model
from xpu_llm.kv import DynamicFp8Cache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("backend", ["cpu", pytest.param("sycl", marks=needs_sycl)])
def test_it_knows_the_capital_of_france(backend, runs):
    options = {"load_in_low_bit": "sym_int4", "kv_cache": "fp8", "backend": backend}
    model = AutoModelForCausalLM.from_pretrained(NAME, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    runs.clear()
    output = model.generate(**inputs, max_new_tokens=10, return_dict_in_generate=True)

    answer = output.sequences[0, inputs["input_ids"].shape[1] :]
    assert "Paris" in tokenizer.decode(answer)
    assert len(runs.fused) >= len(answer) and runs.backends == {backend}
    assert type(cache_of(output)) is DynamicFp8Cache
    assert explain(model).fused and explain(model).weight_bytes < 93e6


def test_the_first_token_s_huge_activations_survive_rounding(runs):
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    start = transformers.AutoTokenizer.from_pretrained(name)("<|im_start|>", return_tensors="pt")
    expected = model(**start).logits.log_softmax(-1)
    optimize_model(model, "sym_int8")
    runs.clear()
    actual = model(**start).logits.log_softmax(-1)
    # Without any rounding of activations, it is 0.03.
    assert (expected.exp() * (expected - actual)).sum() < 0.05 and runs.fused == ["cpu"]


def test_stop_strings_stay_on_the_fused_tier(runs):
    model = AutoModelForCausalLM.from_pretrained(NAME, load_in_4bit=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer("Count: one, two, three, four, five,", return_tensors="pt")
    runs.clear()
    tokens = model.generate(**inputs, max_new_tokens=20, stop_strings="eight", tokenizer=tokenizer)
    assert tokenizer.decode(tokens[0]).endswith("eight")
    assert len(runs.fused) == tokens.shape[1] - inputs["input_ids"].shape[1]


def test_flan_t5_translates(runs):
    name = "google/flan-t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("Translate English to German: The house is small.", return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=10)
    tokens = optimize_model(model, "sym_int8").generate(**inputs, max_new_tokens=10)
    assert tokenizer.decode(tokens[0], skip_special_tokens=True).startswith("Das Haus ist klein")
    assert torch.equal(tokens, expected) and runs.backends == {"cpu"}


def test_whisper_hears_what_stock_hears(runs):
    name = "openai/whisper-tiny"
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    ours = optimize_model(copy.deepcopy(stock), "sym_int8")
    # Speech would need a recording or a synthesizer, so this is a scale of eight notes.
    time = torch.arange(48_000) / 16_000
    pitch = 262 * 2 ** (torch.tensor([0, 2, 4, 5, 7, 9, 11, 12]).repeat_interleave(6000) / 12)
    audio = 0.3 * torch.sin(2 * torch.pi * pitch * time) * (1 - time * 8 / 3 % 1)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(audio.numpy(), sampling_rate=16_000, return_tensors="pt").input_features

    options = {"language": "en", "max_new_tokens": 4, "return_dict_in_generate": True}
    actual, expected = (m.generate(features, output_logits=True, **options) for m in (ours, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 0.05
    assert runs.backends == {"cpu"} and len(runs.fused) > len(actual.logits) and explain(ours).fused


def test_minilm_embeds_as_stock_does(runs):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    stock = transformers.AutoModel.from_pretrained(name)
    ours = optimize_model(copy.deepcopy(stock), "sym_int8")
    texts = ["Where is the station?", "The train to Paris leaves at noon, from platform nine."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    assert explain(ours).fused
    runs.clear()
    sums = ((m(**inputs)[0] * inputs.attention_mask[..., None]).sum(1) for m in (ours, stock))
    assert torch.cosine_similarity(*sums).min() > 0.999 and runs.fused == ["cpu"]


@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
def test_gpt2_generates_fused(low_bit, runs):
    name = "openai-community/gpt2"
    model = AutoModelForCausalLM.from_pretrained(name, load_in_low_bit=low_bit)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").input_ids
    runs.clear()
    text = tokenizer.decode(greedy(model, ids, 5, pad_token_id=0)[0])
    assert text.endswith("Thursday, Friday, Saturday") and runs.fused == ["cpu"] * 5
