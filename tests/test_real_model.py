"""SmolLM2-135M-Instruct, from the Hugging Face Hub."""

import pytest
import transformers

from support import cache_of, needs_sycl
from xpu_llm import AutoModelForCausalLM, explain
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


def test_stop_strings_stay_on_the_fused_tier(runs):
    model = AutoModelForCausalLM.from_pretrained(NAME, load_in_4bit=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer("Count: one, two, three, four, five,", return_tensors="pt")
    runs.clear()
    tokens = model.generate(**inputs, max_new_tokens=20, stop_strings="eight", tokenizer=tokenizer)
    assert tokenizer.decode(tokens[0]).endswith("eight")
    assert len(runs.fused) == tokens.shape[1] - inputs["input_ids"].shape[1]
