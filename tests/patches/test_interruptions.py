"""After Ctrl-C at any point, a cache gives the right result or raises."""

import pytest
import torch
import transformers

from census import tiny_model
from support import CACHE, greedy, ids_of, tiny
from xpu_llm import optimize_model
from xpu_llm.kv import DynamicNormalCache
from xpu_llm.kv.layer import NormalLayer
from xpu_llm.runtime.static_step import StaticStep

IDS = ids_of(1, 100)
pytestmark = pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")


def interrupt(work, owner, name, count):
    original, calls = getattr(owner, name), []

    def interrupted(*args, **kwargs):
        calls.append(1)
        if len(calls) == count:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        work()


def started(model, kind=DynamicNormalCache):
    cache = kind(config=model.config)
    model(IDS[:, :99], **{CACHE: cache})
    return cache


def last_logits(model, cache, **options):
    return model(IDS[:, 99:], **{CACHE: cache}, **options).logits


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {}), ("llama", {"output_hidden_states": True}), ("gptj", {})],
    ids=["fused", "fallen_back", "not_fused"],
)
def test_between_two_layers(model_type, options):
    sizes = {"rotary_dim": 8} if model_type == "gptj" else {}
    model = optimize_model(tiny(model_type, num_hidden_layers=4, **sizes))
    expected, cache = last_logits(model, started(model), **options), started(model)
    interrupt(lambda: last_logits(model, cache, **options), NormalLayer, "advance", 3)
    assert [layer.length for layer in cache.layers] == [99] * 4
    assert torch.equal(last_logits(model, cache, **options), expected)


def test_a_stock_cache():
    model = optimize_model(tiny(num_hidden_layers=4))
    cache = started(model, type("OwnCache", (transformers.DynamicCache,), {}))
    interrupt(lambda: last_logits(model, cache), transformers.DynamicLayer, "update", 3)
    assert [layer.get_seq_length() for layer in cache.layers] == [99] * 4


def test_recurrent_state_cannot_be_taken_back():
    model = optimize_model(tiny_model("jamba", vocab_size=203))
    cache = started(model)
    with pytest.raises(IndexError):
        model(torch.tensor([[10**6]]), **{CACHE: cache})
    interrupt(lambda: last_logits(model, cache), NormalLayer, "advance", 1)
    with pytest.raises(RuntimeError, match="interrupted"):
        last_logits(model, cache)
    cache.reset()
    assert torch.equal(model(IDS, **{CACHE: cache}).logits, model(IDS).logits)


@pytest.mark.parametrize("method", ["crop", "reorder_cache"])
def test_inside_a_method_of_the_cache(method):
    model = optimize_model(tiny(num_hidden_layers=4))
    cache, argument = started(model), -1 if method == "crop" else torch.tensor([0, 0])
    interrupt(lambda: getattr(cache, method)(argument), NormalLayer, method, 3)
    with pytest.raises(RuntimeError, match="interrupted"):
        last_logits(model, cache)


def test_the_same_prompt_after_an_interrupted_generate():
    model = optimize_model(tiny())
    cache = started(model)
    interrupt(lambda: greedy(model, IDS, **{CACHE: cache}), StaticStep, "__call__", 3)
    with pytest.raises(ValueError, match="holds 102 tokens"):
        greedy(model, IDS, **{CACHE: cache})
    cache.crop(99)
    assert torch.equal(greedy(model, IDS, **{CACHE: cache}), greedy(model, IDS))
