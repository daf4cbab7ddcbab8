"""`model.dequantize()`."""

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

from census import tiny_model
from support import EXACT, dequantized, error, greedy, ids_of, pair, same_tensors, tiny
from support.mtp import with_head
from xpu_llm import AutoModelForCausalLM, explain, optimize_model
from xpu_llm.quant.modules import PackedModule

IDS = ids_of(2, 9) % 70 + 8


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "qwen3_moe"])
def test_it_gives_an_ordinary_fused_model(family, runs, tmp_path):
    ours, stock = pair(tiny_model(family, tie_word_embeddings=True), "sym_int4")
    ours(IDS)
    assert ours.dequantize() is ours
    assert all(type(each) is nn.Parameter and each.requires_grad for each in ours.parameters())
    assert not any(isinstance(each, PackedModule) for each in ours.modules())
    assert same_tensors(dequantized(ours), dequantized(stock))
    assert ours.lm_head.weight is ours.get_input_embeddings().weight
    assert error(ours(IDS).logits, stock(IDS).logits) < EXACT
    runs.clear()
    ours(IDS)
    told = explain(ours)
    assert runs.fused == ["cpu"] and (told.low_bit, told.formats) == (None, {})

    ours.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error(loaded(IDS).logits, stock(IDS).logits) < EXACT
    assert "q6_k" in explain(optimize_model(ours, "q6_k")).formats


def test_a_dtype_rounds_nothing_on_the_way(tmp_path):
    optimize_model(tiny().bfloat16(), "sym_int4", cpu_embedding=True).save_low_bit(tmp_path)
    model = AutoModelForCausalLM.load_low_bit(tmp_path)
    expected = model.lm_head.weight.matrix.decode(torch.float32)
    with pytest.raises(TypeError, match="float dtype"):
        model.dequantize(torch.int8)
    model.dequantize(torch.float32)
    assert {each.dtype for each in model.parameters()} == {model.config.dtype} == {torch.float32}
    assert torch.equal(model.lm_head.weight, expected) and model(IDS).logits.isfinite().all()


def test_an_adapter_then_merges_exactly():
    models = []
    for model in pair(tiny(), "sym_int4"):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)))
    ours, stock = models
    ours.dequantize()
    assert all(each.requires_grad == ("lora_" in name) for name, each in ours.named_parameters())
    assert same_tensors(*(dequantized(each.merge_and_unload()) for each in (ours, stock)))


def test_an_mtp_head_still_drafts(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(with_head(tmp_path), load_in_low_bit="sym_int8")
    greedy(model, IDS[:1], 4, use_mtp=True)
    model.dequantize()
    assert torch.equal(greedy(model, IDS[:1], 8, use_mtp=True), greedy(model, IDS[:1], 8))


def test_offloaded_weights_are_refused():
    model = accelerate.cpu_offload(optimize_model(tiny(), "sym_int4"), torch.device("cpu"))
    with pytest.raises(ValueError, match="is offloaded"):
        model.dequantize()
