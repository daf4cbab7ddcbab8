"""Recurrent state, a latent, and another layer's keys do all that a layer's own keys do."""

import copy
import pickle
import re

import peft
import pytest
import torch
from torch import nn

from support import CACHE, EXACT, cache_of, error, greedy, in_steps, pair
from support.batching import assert_as_alone, batched
from support.stateful import model_of
from xpu_llm import SlowPathWarning, explain, optimize_model
from xpu_llm.kv import CACHES, DynamicNormalCache

IDS = torch.randint(8, 80, (2, 30), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(30) >= torch.tensor([[7], [0]])).long()
ENDLESS = {"eos_token_id": None, "pad_token_id": 0}
KINDS = ["qwen3_5_text", "qwen3_next", "nemotron_h", "falcon_h1", "lfm2", "mamba2", "deepseek_v3"]
KINDS += ["kimi_linear", "gemma4_text", "llama4_text"]
each_kind = pytest.mark.parametrize("family", KINDS)


@pytest.fixture(scope="module", params=KINDS)
def models(request):
    with torch.no_grad():
        return pair(model_of(request.param))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"prefill_chunk_size": 7}, {"repetition_penalty": 1.3}],
    ids=str,
)
def test_a_padded_batch_generates_as_stock(options, models, runs):
    actual, expected = (
        greedy(m, IDS, 40, attention_mask=MASK, **ENDLESS | options) for m in models
    )
    assert torch.equal(actual, expected) and len(runs.fused) >= 40 and runs.backends == {"cpu"}
    assert "num_beams" in options or sum(run.samples for run in runs) == 40


def test_padding_between_two_turns(models):
    mask = MASK.clone()
    mask[1, 20:23] = 0
    actual, expected = (in_steps(each, IDS, [20, 8, 1, 1], mask)[mask.bool()] for each in models)
    assert error(actual, expected) < EXACT


@each_kind
def test_prompt_lookup_takes_wrong_drafts_back(family, backend, runs):
    ours, stock = pair(model_of(family), backend=backend)
    ids = greedy(stock, IDS[:1, :6].repeat(1, 2), 10, **ENDLESS).repeat(1, 2)
    cache, expected = DynamicNormalCache(config=ours.config), greedy(stock, ids, 45, **ENDLESS)
    runs.clear()
    drafted = greedy(ours, ids, 40, prompt_lookup_num_tokens=4, **ENDLESS, **{CACHE: cache})
    assert torch.equal(drafted, expected[:, :-5]) and set(runs.fused) == {backend}
    size = cache.nbytes
    assert torch.equal(greedy(ours, drafted, 5, **ENDLESS, **{CACHE: cache}), expected)
    assert cache.nbytes == size and not any(layer.record_past for layer in cache.layers[:1])


def test_a_draft_model(models):
    ours, stock = models
    draft = optimize_model(copy.deepcopy(stock))
    actual = greedy(ours, IDS[:1], 30, assistant_model=draft, **ENDLESS)
    assert torch.equal(actual, greedy(stock, IDS[:1], 30, **ENDLESS))


@pytest.mark.parametrize("steps", [[5], [1, 1, 3]], ids=str)
def test_recorded_state_can_be_cropped(steps, models):
    ours, stock = models
    cache, first = cache_of(ours(IDS[:, :20])), 20
    if ours.config.model_type not in ("deepseek_v3", "gemma4_text", "llama4_text"):
        with pytest.raises(RuntimeError, match="activate_past_recording"):
            cache.crop(-18)
    cache.activate_past_recording(recurrent_states_to_keep=5)
    for size in steps:
        ours(IDS[:, first : (first := first + size)], **{CACHE: cache})
    cache.crop(-4)
    assert error(ours(IDS[:, 21:], **{CACHE: cache}).logits, stock(IDS).logits[:, 21:]) < EXACT


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_cache_is_a_snapshot(clone, models):
    ours, stock = models
    cache, expected = cache_of(ours(IDS[:, :20])), stock(IDS).logits[:, 20:]
    for each in (clone(cache), cache):
        assert error(ours(IDS[:, 20:], **{CACHE: each}).logits, expected) < EXACT


@pytest.mark.parametrize("source", [0, 1], ids=["ours", "stock"])
def test_a_converted_cache_has_state_of_its_own(source, models):
    ours, stock = models
    prefix, expected = cache_of(models[source](IDS[:, :20])), stock(IDS).logits[:, 20:]
    for _ in range(2):
        cache = DynamicNormalCache.from_legacy_cache(prefix)
        assert error(ours(IDS[:, 20:], **{CACHE: cache}).logits, expected) < EXACT
    assert error(models[source](IDS[:, 20:], **{CACHE: prefix}).logits, expected) < EXACT


def test_rows_of_the_cache_can_be_repeated_and_selected(models):
    ours, stock = models
    cache = cache_of(ours(IDS[:, :20]))
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    ids = IDS[[1, 0, 0]]
    assert error(ours(ids[:, 20:], **{CACHE: cache}).logits, stock(ids).logits[:, 20:]) < EXACT


@each_kind
def test_both_paths_share_the_state(family):
    ours, stock = pair(model_of(family))
    cache, parts = DynamicNormalCache(config=ours.config), []
    with pytest.warns(SlowPathWarning, match="output_hidden_states"):
        for index, part in enumerate(IDS.split([8, 6, 1, 1, 5, 1, 8], 1)):
            # Only the eager path picks out layers.
            picked = None if index % 2 else [0]
            parts.append(ours(part, output_hidden_states=picked, **{CACHE: cache}).logits)
    assert error(torch.cat(parts, 1), stock(IDS).logits) < EXACT


def test_a_prompt_of_several_chunks(models):
    ids = IDS[:1].repeat(1, 20)
    assert error(*(each(ids).logits for each in models)) < EXACT


@pytest.mark.parametrize("kv_cache", ["int8", "fp8"])
@each_kind
def test_8_bit_caches(family, kv_cache, runs):
    ours, stock = pair(model_of(family), kv_cache=kv_cache)
    runs.clear()
    same_codes = in_steps(stock, IDS, [28, 1, 1], cache=CACHES[kv_cache](config=stock.config))
    errors = (in_steps(ours, IDS, [28, 1, 1]) - same_codes).abs().amax(2) / same_codes.abs().max()
    assert errors.median() < 0.005
    output = greedy(ours, IDS, 9, return_dict_in_generate=True, **ENDLESS)
    assert type(cache_of(output)) is CACHES[kv_cache] and set(runs.fused) == {"cpu"}


@each_kind
def test_lora_on_every_linear_of_the_mixers(family, runs):
    linears = (name for name, each in model_of(family).named_modules() if type(each) is nn.Linear)
    # PEFT refuses the last of Mamba's.
    names = [name for name in linears if re.search(r"(_attn|mixer|mamba|conv)\.(?!out_proj)", name)]
    adapted = []
    for model in pair(model_of(family)):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=names, init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, config).eval())
    expected = adapted[1](IDS).logits
    assert error(in_steps(adapted[0], IDS, [28, 1, 1]), expected) < EXACT
    assert explain(adapted[0]).fused and set(runs.fused) == {"cpu"}


@pytest.mark.parametrize("pages", [64, 14], ids=["roomy", "preempting"])
@each_kind
def test_continuous_batching(family, pages, backend, runs):
    ours, stock = pair(model_of(family), backend=backend)
    prompts = [IDS[row % 2, :length].tolist() for row, length in enumerate([30, 3, 17, 1, 30])]
    runs.clear()
    outputs = batched(ours, prompts, 8, num_blocks=pages, max_requests_per_batch=3)
    assert set(runs.fused) == {backend}
    assert_as_alone(outputs, stock, 8)


def test_forks_of_a_request_share_its_prompt(models):
    sampled = {"do_sample": True, "top_k": 1, "num_return_sequences": 3}
    outputs = batched(models[0], [IDS[0, :11].tolist()], 6, sampled)
    expected = greedy(models[1], IDS[:1, :11], 6, **ENDLESS)[0, 11:].tolist()
    assert [each.generated_tokens for each in outputs] == [expected] * 3
