"""Recurrent state does all that keys and values do, on Qwen3.5 and Qwen3-Next."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

from census import tiny_model
from support import CACHE, EXACT, cache_of, error, greedy, in_steps, needs_sycl, pair
from support.batching import assert_as_alone, batched
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, explain, optimize_model
from xpu_llm.kv import CACHES, DynamicNormalCache

IDS = torch.randint(8, 80, (2, 30), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(30) >= torch.tensor([[7], [0]])).long()
ENDLESS = {"eos_token_id": None, "pad_token_id": 0}
IMAGE = 150
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_TEXT = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}, "head_dim": 16}


def model_of(family="qwen3_5_text", **config):
    model = tiny_model(family, **config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # A state that is forgotten at once would hide every fault.
            parameter.copy_(torch.linspace(-5, -1, len(parameter)))
    return model


@pytest.fixture(scope="module", params=["qwen3_5_text", "qwen3_next"])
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
        greedy(m, IDS, 70, attention_mask=MASK, **ENDLESS | options) for m in models
    )
    assert torch.equal(actual, expected) and len(runs.fused) >= 70 and runs.backends == {"cpu"}


def test_padding_between_two_turns(models):
    mask = MASK.clone()
    mask[1, 20:23] = 0
    actual, expected = (in_steps(each, IDS, [20, 8, 1, 1], mask)[mask.bool()] for each in models)
    assert error(actual, expected) < EXACT


def test_prompt_lookup_takes_wrong_drafts_back(backend, runs):
    ours, stock = pair(model_of(), backend=backend)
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
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)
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


def test_both_paths_share_the_state():
    ours, stock = pair(model_of())
    cache, parts = DynamicNormalCache(config=ours.config), []
    with pytest.warns(SlowPathWarning, match="output_hidden_states"):
        for index, part in enumerate(IDS.split([8, 6, 1, 1, 5, 1, 8], 1)):
            parts.append(ours(part, output_hidden_states=index % 2 == 0, **{CACHE: cache}).logits)
    assert error(torch.cat(parts, 1), stock(IDS).logits) < EXACT


def test_a_prompt_of_several_chunks(models):
    ids = IDS[:1].repeat(1, 20)
    assert error(*(each(ids).logits for each in models)) < EXACT


@pytest.mark.parametrize("kv_cache", ["int8", "fp8"])
def test_8_bit_caches(kv_cache, runs):
    ours, stock = pair(model_of(), kv_cache=kv_cache)
    runs.clear()
    assert 0 < error(in_steps(ours, IDS, [28, 1, 1]), stock(IDS).logits) < 0.05
    output = greedy(ours, IDS, 9, return_dict_in_generate=True, **ENDLESS)
    assert type(cache_of(output)) is CACHES[kv_cache] and set(runs.fused) == {"cpu"}


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_lora_on_every_linear_of_the_mixers(family, runs):
    names = r".*_attn\.\w*proj\w*"
    adapted = []
    for model in pair(model_of(family)):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=names, init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, config).eval())
    expected = adapted[1](IDS).logits
    assert error(in_steps(adapted[0], IDS, [28, 1, 1]), expected) < EXACT
    assert explain(adapted[0]).fused and set(runs.fused) == {"cpu"}


@needs_sycl
def test_an_op_that_sycl_lacks_runs_on_torch(runs):
    with pytest.warns(SlowPathWarning, match="DeltaRule op on torch"):
        ours, stock = pair(model_of(linear_key_head_dim=136), backend="sycl")
    runs.clear()
    assert torch.equal(greedy(ours, IDS, 4, **ENDLESS), greedy(stock, IDS, 4, **ENDLESS))
    assert runs.backends == {"sycl", "torch"} and set(runs.fused) == {"sycl"}


def vision_language(family):
    vision = {"num_position_embeddings": 16}
    ids = {"image_token_id": IMAGE, "vision_start_token_id": 7}
    auto = transformers.AutoModelForImageTextToText
    return model_of(family, auto=auto, text_config=_TEXT, vision_config=vision, **ids)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_pictures_take_their_positions(family, backend, runs):
    ours, stock = pair(vision_language(family), backend=backend)
    ids = IDS.clone()
    ids[:, 19], ids[:, 20:26] = 7, IMAGE
    inputs = {"input_ids": ids, "attention_mask": MASK, "mm_token_type_ids": (ids == IMAGE).long()}
    inputs |= {"pixel_values": torch.randn(48, 96), "image_grid_thw": torch.tensor([[1, 4, 6]] * 2)}
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    runs.clear()
    actual, expected = (
        each.generate(**inputs, **options | ENDLESS).logits for each in (ours, stock)
    )
    assert error(torch.stack(actual), torch.stack(expected)) < EXACT
    assert explain(ours).fused and set(runs.fused) == {backend} and len(runs.fused) >= 5
    assert error(*(each(**inputs).logits[MASK.bool()] for each in (ours, stock))) < EXACT


def test_the_text_model_of_a_vision_language_checkpoint(tmp_path):
    model = vision_language("qwen3_5")
    model.save_pretrained(tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert explain(ours).fused and error(ours(IDS).logits, model(IDS).logits) < EXACT
    assert explain(AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)).fused


@pytest.mark.parametrize("pages", [64, 14], ids=["roomy", "preempting"])
def test_continuous_batching(pages, backend, runs):
    ours, stock = pair(model_of(), backend=backend)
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


def test_a_vision_language_model_batches_text(runs):
    ours, stock = pair(vision_language("qwen3_5"))
    assert_as_alone(batched(ours, [IDS[0].tolist(), IDS[1, :4].tolist()]), stock)
    assert set(runs.fused) == {"cpu"}
