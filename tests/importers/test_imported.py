"""What every importer hands to the loader."""

import io
import sys

import pytest
import torch
import transformers

from support import ROUNDED, error, ids_of, tiny
from xpu_llm import CheckpointError, explain
from xpu_llm.importers import progress
from xpu_llm.importers.imported import Imported, packed_sizes, skeleton
from xpu_llm.loading.importing import _assemble
from xpu_llm.quant.convert import stack_names
from xpu_llm.quant.experts import PackedExperts
from xpu_llm.quant.formats import FORMATS
from xpu_llm.quant.stack import ExpertStack
from xpu_llm.settings import Settings


def with_packed_experts(model):
    """The model gets the same values, as floats."""
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    for name in stack_names(model):
        sizes, weight = packed_sizes(model, name), model.get_parameter(name)
        stack = ExpertStack.empty(FORMATS["sym_int4"], *sizes, "auto", weight.device)
        is_transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
        for index, expert in enumerate(weight.mT if is_transposed else weight):
            stack.data[index] = stack.format.encode(expert.contiguous())
            expert.copy_(stack.expert(index).decode(torch.float32))
        tensors[name] = stack
    return Imported("a file", skeleton(transformers.AutoModelForCausalLM, model.config), tensors)


@pytest.mark.parametrize(("kind", "low_bit"), [("mixtral", None), ("gpt_oss", "sym_int8")])
def test_a_stack_becomes_packed_experts(kind, low_bit, runs):
    stock = tiny(kind)
    imported = with_packed_experts(stock)
    imported.check()
    model = _assemble(imported, Settings(low_bit), {})
    for name in stack_names(stock):
        experts = model.get_parameter(name)
        assert isinstance(experts, PackedExperts)
        assert torch.equal(experts.dequantize(), stock.get_parameter(name))
    assert explain(model).fused
    runs.clear()
    ids = ids_of(1, 3)
    logits = model(ids).logits
    assert runs.fused == ["cpu"]
    assert low_bit or error(logits, stock(ids).logits) < ROUNDED


def test_a_stack_of_another_size_is_refused():
    imported = with_packed_experts(tiny("mixtral"))
    name = stack_names(imported.model)[0]
    stack = imported.tensors[name]
    imported.tensors[name] = ExpertStack(stack.data[1:], *stack.facts)
    with pytest.raises(CheckpointError, match=name):
        imported.check()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_bar_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(transformers.logging, "_tqdm_active", True)
    assert list(progress.importing(["a", "bcd"], len)) == ["a", "bcd"]
    assert ("4.00/4.00" in stream.getvalue()) if is_terminal else not stream.getvalue()
