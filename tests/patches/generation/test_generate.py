"""`generate` on an optimized model gives what it gives on a stock one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import CACHE, FAMILIES, cache_of, greedy, ids_of, left_padded, pair, tiny
from xpu_llm.kv import DynamicFp8Cache, DynamicNormalCache

REPEATING = ids_of(1, 5).repeat(1, 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_on_a_padded_batch(family, backend, runs):
    ours, stock = pair(tiny(family), backend=backend)
    ids, mask = left_padded([1, 5, 12])
    runs.clear()
    actual = greedy(ours, ids, attention_mask=mask)
    assert runs.fused == [backend] * 12
    assert torch.equal(actual, greedy(stock, ids, attention_mask=mask))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_beam_search(kv_heads, backend, runs):
    ours, stock = pair(tiny(num_key_value_heads=kv_heads), backend=backend)
    ids, mask = left_padded([3, 6])
    options = {"attention_mask": mask, "num_beams": 3, "num_return_sequences": 2}
    runs.clear()
    assert torch.equal(greedy(ours, ids, **options), greedy(stock, ids, **options))
    assert runs.fused == [backend] * 12


def test_beam_search_on_the_fp8_cache():
    ours, stock = pair(tiny(num_key_value_heads=1), kv_cache="fp8")
    expected = greedy(stock, ids_of(1, 6), num_beams=3, **{CACHE: DynamicFp8Cache()})
    assert torch.equal(greedy(ours, ids_of(1, 6), num_beams=3), expected)


@pytest.mark.parametrize(
    ("choice", "kind"),
    [("auto", DynamicNormalCache), ("normal", DynamicNormalCache), ("FP8", DynamicFp8Cache)],
)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_our_cache_is_swapped_in(family, choice, kind):
    ours, _ = pair(tiny(family), kv_cache=choice)
    assert type(cache_of(greedy(ours, ids_of(1, 3), 2, return_dict_in_generate=True))) is kind
    assert type(cache_of(ours(ids_of(1, 3)))) is kind


@pytest.mark.parametrize("kind", [DynamicNormalCache, DynamicFp8Cache])
def test_a_cache_is_reused_across_turns(kind, runs):
    ours, stock = pair(tiny())
    cache = kind(config=ours.config)
    history = torch.cat([greedy(ours, ids_of(1, 4), **{CACHE: cache}), ids_of(1, 3, seed=1)], 1)
    runs.clear()
    actual = greedy(ours, history, **{CACHE: cache})
    assert torch.equal(actual, greedy(stock, history, **{CACHE: kind()}))
    assert runs.fused == ["cpu"] * 12 and cache.get_seq_length() == actual.shape[1] - 1


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("drafts", ["lookup", "assistant"])
def test_assisted_decoding_gives_the_greedy_tokens(window, drafts, runs):
    model = tiny("starcoder2", sliding_window=window)
    ours, stock = pair(model)
    options = {"prompt_lookup_num_tokens": 4}
    if drafts == "assistant":
        options = {"assistant_model": pair(model, "sym_int4")[0]}
    runs.clear()
    assert torch.equal(greedy(ours, REPEATING, 30, **options), greedy(stock, REPEATING, 30))
    assert runs.fused


@pytest.mark.parametrize("window", [None, 6])
def test_prompt_lookup_on_a_reused_cache(window):
    ours, stock = pair(tiny("starcoder2", sliding_window=window))
    cache = DynamicNormalCache(config=ours.config)
    history = torch.cat([greedy(ours, ids_of(1, 9, seed=1), **{CACHE: cache}), REPEATING], 1)
    actual = greedy(ours, history, prompt_lookup_num_tokens=4, **{CACHE: cache})
    assert torch.equal(actual, greedy(stock, history))
    assert cache.get_seq_length() == actual.shape[1] - 1


def test_prompt_lookup_stops_at_any_end_token():
    ours, stock = pair(tiny())
    prompt = greedy(stock, REPEATING, 10)
    ends = [1, int(greedy(stock, prompt, 4)[0, -1])]
    actual = greedy(ours, prompt, prompt_lookup_num_tokens=5, eos_token_id=ends)
    assert torch.equal(actual, greedy(stock, prompt, eos_token_id=ends))


def test_generation_past_the_cache_growth_step():
    ours, stock = pair(tiny())
    assert torch.equal(greedy(ours, ids_of(1, 150), 130), greedy(stock, ids_of(1, 150), 130))


def test_four_threads_share_a_model(backend):
    ours, _ = pair(tiny(), "sym_int4", backend=backend)
    prompts = [ids_of(1, 3 + i, seed=i) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        # A race shows in about one round of five.
        together = list(pool.map(lambda ids: greedy(ours, ids), prompts * 25))
    assert all(map(torch.equal, together, [greedy(ours, ids) for ids in prompts] * 25))
