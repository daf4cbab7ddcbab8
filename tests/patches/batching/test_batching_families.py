"""Every request of a continuous batch gets what it would get alone, from stock Transformers."""

import pytest
import torch

from families.test_families import model_of
from kv.test_key_outliers import DIM, with_huge_key_bias
from loading.test_lora import adapted_pair
from support import pair, tiny
from support.batching import (
    assert_as_alone,
    batched,
    configs,
    finished,
    prompts_of,
)
from support.native_models import LONGROPE
from xpu_llm import optimize_model
from xpu_llm.kv import CACHES, storage

PROMPTS = [[token % 70 + 8 for token in prompt] for prompt in prompts_of(37, 14, 1)]
_FACTORS = {name: LONGROPE[name] for name in ("short_factor", "long_factor")}
# Each changes at 16 tokens, which the second prompt passes while it decodes.
CHANGING_ROPES = {
    "dynamic": lambda: tiny(
        max_position_embeddings=16,
        rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    ),
    "phi3": lambda: tiny(
        "phi3",
        original_max_position_embeddings=16,
        rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **_FACTORS},
    ),
    "qwen": lambda: model_of("qwen"),
    "phi3small": lambda: model_of("phi3small", rope_scaling=LONGROPE),
}


def test_on_every_backend(backend, runs):
    ours, stock = pair(tiny("starcoder2", sliding_window=6), backend=backend)
    runs.clear()
    outputs = batched(ours, PROMPTS)
    assert runs.backends == {backend} and all(run.is_fused or run.samples for run in runs)
    assert_as_alone(outputs, stock)


def test_4_bit_weights(runs):
    ours = optimize_model(tiny())
    runs.clear()
    outputs = batched(ours, PROMPTS)
    assert set(runs.fused) == {"cpu"}
    assert_as_alone(outputs, ours)


@pytest.mark.parametrize("family", ["gemma2", "opt", "gpt2", "bloom", "gpt_oss", "granite"])
def test_families(family, runs):
    ours, stock = pair(model_of(family, num_hidden_layers=2))
    runs.clear()
    outputs = batched(ours, PROMPTS)
    assert set(runs.fused) == {"cpu"}
    assert_as_alone(outputs, stock)


@pytest.mark.parametrize("name", CHANGING_ROPES)
def test_ropes_follow_each_request_s_own_length(name, runs):
    ours, stock = pair(CHANGING_ROPES[name]())
    # These share a prefix but not its keys, and so few pages make requests start again.
    prompts = [*PROMPTS, PROMPTS[0][:15], PROMPTS[0][:19]]
    runs.clear()
    outputs = batched(ours, prompts, 8, num_blocks=14, safety_margin=0.0)
    assert set(runs.fused) == {"cpu"}
    assert_as_alone(outputs, stock, 8)


@pytest.mark.parametrize("name", CHANGING_ROPES)
def test_long_prompts_share_a_prefix_only_under_a_long_rope(name):
    ours, stock = pair(CHANGING_ROPES[name]())
    with ours.continuous_batching_context_manager(**configs()) as manager:
        cached, totals = [], manager.scheduler.totals
        for length in 10, 30, 37, 13:
            manager.add_request(PROMPTS[0][:length])
            assert_as_alone(finished(manager).values(), stock)
            cached.append(totals.pop("cached_tokens"))
    assert cached == [0, 0, 28 * name.startswith("phi"), 8]


def test_an_adapter_is_applied_and_its_prefixes_are_not_reused_without_it(runs):
    ours, stock = adapted_pair(tiny(), None)
    with ours.continuous_batching_context_manager(**configs()) as manager:
        runs.clear()
        manager.add_request(PROMPTS[0])
        assert_as_alone(finished(manager).values(), stock)
        with ours.disable_adapter(), stock.disable_adapter():
            manager.add_request(PROMPTS[0])
            assert_as_alone(finished(manager).values(), stock)
    assert set(runs.fused) == {"cpu"}


def first_error(ours, stock, kv_cache):
    """In the likeliest token's log-probability, over many prompts."""
    prompts = prompts_of(*range(20, 32))
    with ours.continuous_batching_context_manager(**configs(1, num_blocks=128)) as manager:
        for pages in manager.scheduler.executor.pool.table.layers:
            assert pages.keys.dtype == CACHES[kv_cache].layer_class.code_dtype
            # Pages start with whatever was in their memory.
            pages.key_scales.fill_(torch.nan), pages.value_scales.fill_(torch.nan)
        manager.add_requests(prompts)
        outputs = finished(manager, len(prompts)).values()
    errors = [
        stock(torch.tensor([each.prompt_ids])).logits[0, -1].log_softmax(0).max() - each.logprobs[0]
        for each in outputs
    ]
    return float(torch.stack(errors).abs().mean())


@pytest.mark.parametrize("kv_cache", ["fp8", "fp8_e5m2", "int8"])
def test_8_bit_pages_survive_huge_keys(kv_cache, backend, runs, monkeypatch):
    ours, stock = pair(with_huge_key_bias("qwen2"), kv_cache=kv_cache, backend=backend)
    runs.clear()
    profiled = first_error(ours, stock, kv_cache)
    assert set(runs.fused) == {backend} and 0 < profiled < 0.1
    if backend == "cpu":
        identity = torch.stack([torch.zeros(2, DIM), torch.ones(2, DIM)])
        monkeypatch.setattr(storage, "profile_of", lambda keys: identity)
        assert first_error(ours, stock, kv_cache) > 3 * profiled
