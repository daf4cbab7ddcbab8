"""Families whose residual has several streams: Qwen4, past its indexer's budget, and Gemma 3n."""

import copy
import pickle
from functools import cache
from unittest import mock

import peft
import pytest
import torch
import transformers

from census import tiny_model
from support import (
    BACKENDS,
    CACHE,
    EXACT,
    ROUNDED,
    cache_of,
    error,
    greedy,
    in_steps,
    needs_sycl,
    pair,
)
from support.batching import assert_as_alone, batched
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, explain, optimize_model
from xpu_llm.backends.ops import Call
from xpu_llm.compiler import sparse_attention
from xpu_llm.kv import CACHES, DynamicNormalCache, beams
from xpu_llm.parallel.outline import Outline
from xpu_llm.runtime.packed import runner_of

IDS = torch.randint(8, 80, (2, 30), generator=torch.Generator().manual_seed(0))
# An end token starts the n-grams afresh.
END = int(IDS[1, 12])
MASK = (torch.arange(30) >= torch.tensor([[7], [0]])).long()
ENDLESS = {"eos_token_id": None, "pad_token_id": 0}
IMAGE = 150
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
# With fewer heads, scores would tie at zero, and Transformers breaks ties by a tensor's length.
_QWEN4 = {"indexer_n_heads": 24, "indexer_budget": 9, "indexer_compress_ratio": 3, "head_dim": 16}
_QWEN4["rope_parameters"] = _ROPE | {"mrope_section": [2, 1, 1]}
CONFIGS = {
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4 | {"ple_layer_ids": [3], "eos_token_id": END},
    "gemma3n_text": {"activation_sparsity_pattern": [0.95, 0.0, 0.6, 0.0]},
}


@torch.no_grad()
def model_of(family, **config):
    if "ple_layer_ids" in config.get("text_config", CONFIGS.get(family, ())):
        small = {"ngram_vocab_size_base": 97, "heads_per_ngram": 2}
        config.get("text_config", config).update(small)
    model = tiny_model(family, **CONFIGS.get(family, {}) | config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # A state that is forgotten at once would hide every fault.
            parameter.copy_(torch.linspace(-5, -1, len(parameter)))
        elif name.endswith("correct_output_scale"):
            parameter.add_(1)
    return model


@cache
def pair_of(family):
    return pair(model_of(family))


@pytest.fixture(params=CONFIGS)
def family(request):
    return request.param


@pytest.fixture
def models(family):
    return pair_of(family)


@pytest.fixture
def qwen4():
    return pair_of("qwen4_moe_text")


def test_padding_before_and_between_turns(family, backend, runs):
    ours, stock = pair(model_of(family), backend=backend)
    mask = MASK.clone()
    mask[1, 20:22] = 0
    runs.clear()
    sizes = [9, 1, 1, 1, 1, 7, 8, 1, 1]
    actual, expected = (in_steps(each, IDS, sizes, mask)[mask.bool()] for each in (ours, stock))
    assert error(actual, expected) < EXACT
    assert explain(ours).fused and runs.backends == {backend}


@pytest.mark.parametrize(("count", "length"), [(1, 9), (3, 58)], ids=["greedy", "beams"])
def test_a_padded_batch_generates_as_stock(count, length, models, runs):
    """Greedy steps pass the indexer's budget, and beams the end of their first page."""
    ids, mask = IDS.repeat(1, 2)[:, :length], torch.cat([MASK, MASK.clamp(min=1)], 1)[:, :length]
    inputs = {"attention_mask": mask, "num_beams": count, **ENDLESS}
    actual, expected = (greedy(each, ids, 14, **inputs) for each in models)
    assert torch.equal(actual, expected) and len(runs.fused) >= 14 and runs.backends == {"cpu"}


def test_beams_share_the_pages_of_an_index():
    ours, stock = pair(model_of("qwen4_text", num_key_value_heads=1))
    ids, options = IDS[:1].repeat(1, 2), {"num_beams": 3, "return_dict_in_generate": True}
    with mock.patch.object(beams, "as_pages", wraps=beams.as_pages) as paged:
        actual, expected = (greedy(each, ids, 20, **options | ENDLESS) for each in (ours, stock))
    assert torch.equal(actual.sequences, expected.sequences) and paged.called


def test_a_prompt_of_several_chunks(models):
    ids = torch.randint(8, 80, (8, 80), generator=torch.Generator().manual_seed(1))
    assert error(*(each(ids).logits for each in models)) < EXACT


def test_prompt_lookup_takes_wrong_drafts_back(models, runs):
    ours, stock = models
    ids = IDS[:1, :4].repeat(1, 2)
    cache, expected = DynamicNormalCache(config=ours.config), greedy(stock, ids, 35, **ENDLESS)
    runs.clear()
    drafted = greedy(ours, ids, 30, prompt_lookup_num_tokens=4, **ENDLESS, **{CACHE: cache})
    assert torch.equal(drafted, expected[:, :-5]) and set(runs.fused) == {"cpu"}
    assert torch.equal(greedy(ours, drafted, 5, **ENDLESS, **{CACHE: cache}), expected)


def test_a_draft_model(models):
    ours, stock = models
    draft = optimize_model(copy.deepcopy(stock))
    actual = greedy(ours, IDS[:1, :5], 20, assistant_model=draft, **ENDLESS)
    assert torch.equal(actual, greedy(stock, IDS[:1, :5], 20, **ENDLESS))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_continuous_batching(family, backend, runs):
    ours, stock = pair(model_of(family), backend=backend)
    prompts = [IDS[row % 2, :length].tolist() for row, length in enumerate([30, 3, 17, 1, 30])]
    runs.clear()
    outputs = batched(ours, prompts, 8, {"eos_token_id": -1}, num_blocks=14)
    assert set(runs.fused) == {backend}
    assert_as_alone(outputs, stock, 8)


@pytest.mark.parametrize("kv_cache", ["int8", "fp8"])
def test_8_bit_caches(kv_cache, family, runs):
    ours, stock = pair(model_of(family), kv_cache=kv_cache)
    runs.clear()
    actual, cache = in_steps(ours, IDS, [28, 1, 1]), CACHES[kv_cache](config=ours.config)
    assert error(actual, stock(IDS).logits) > EXACT
    # The stock model reads the same codes, but for those that a last bit tips.
    assert cache.fits(runner_of(ours).layout)
    expected = in_steps(stock, IDS, [28, 1, 1], cache=cache)
    assert (actual - expected).abs().amax(2).quantile(0.25) < EXACT * expected.abs().max()
    output = greedy(ours, IDS, 4, return_dict_in_generate=True, **ENDLESS)
    assert type(cache_of(output)) is CACHES[kv_cache] and set(runs.fused) == {"cpu"}


def test_lora_on_every_linear(family, runs):
    adapted = []
    for model in pair(model_of(family)):
        kinds = ((name, type(each)) for name, each in model.model.named_modules(prefix="model"))
        names = [name for name, kind in kinds if kind is torch.nn.Linear]
        names = [name for name in names if not name.endswith("shared_expert_gate")]
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=names, init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, config).eval())
    expected = adapted[1](IDS).logits
    assert error(in_steps(adapted[0], IDS, [28, 1, 1]), expected) < EXACT
    assert explain(adapted[0]).fused and set(runs.fused) == {"cpu"}


def test_hidden_states_have_all_streams(models, runs):
    actual, expected = (each(IDS, output_hidden_states=True).hidden_states for each in models)
    assert all(error(*both) < EXACT for both in zip(actual, expected, strict=True))
    assert set(runs.fused) == {"cpu"}


def test_a_16_bit_model(family, runs):
    ours, stock = pair(model_of(family).bfloat16())
    expected = stock.float()(IDS).logits
    errors = (in_steps(ours, IDS, [28, 1, 1]) - expected).abs().amax(2)
    assert errors.median() / expected.abs().max() < ROUNDED and set(runs.fused) == {"cpu"}


@needs_sycl
@needs_simulation
@pytest.mark.parametrize("last", ["xpu:0", "xpu:1"])
@pytest.mark.parametrize("family", ["qwen4_moe_text", "gemma3n_text"])
def test_on_simulated_sycl_devices(family, last, tmp_path, monkeypatch, runs):
    SimulatedXpu(monkeypatch)
    monkeypatch.setattr("accelerate.utils.modeling.is_xpu_available", lambda: True)
    stock = model_of(family, **{"num_kv_shared_layers": 0} if family == "gemma3n_text" else {})
    stock.save_pretrained(tmp_path)
    names = [name for name, _ in stock.model.named_children() if name != "layers"]
    firsts = "embed_", "per_layer", "altup_unembed"
    places = {f"model.{name}": "xpu:0" if name.startswith(firsts) else last for name in names}
    places |= {f"model.layers.{i}": "xpu:0" if i < 2 else last for i in range(4)}
    # The simulation lacks an op of Transformers' grouped experts.
    options = {"device_map": places | {"lm_head": "xpu:0"}, "experts_implementation": "eager"}
    ours = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    runs.clear()
    inputs = {"attention_mask": MASK[:, :10].to("xpu"), **ENDLESS}
    actual = greedy(ours, IDS[:, :10].to("xpu"), 8, **inputs)
    expected = greedy(stock, IDS[:, :10], 8, attention_mask=MASK[:, :10], **ENDLESS)
    assert actual.tolist() == expected.tolist() and set(runs.fused) == {"sycl"}


def test_both_paths_share_the_state():
    ours, stock = pair(model_of("qwen4_moe_text"))
    cache, parts, first = DynamicNormalCache(config=ours.config), [], 0
    positions = (MASK.cumsum(1) - 1).clamp_min(0)
    with pytest.warns(SlowPathWarning, match="output_attentions"):
        for index, size in enumerate([11, 6, 1, 1, 5, 2, 4]):
            new = slice(first, first := first + size)
            call = {"position_ids": positions[:, new], "output_attentions": index % 2 == 1}
            parts.append(ours(IDS[:, new], MASK[:, :first], **call, **{CACHE: cache}).logits)
    expected = stock(IDS, MASK, positions).logits
    assert error(*(each[MASK.bool()] for each in (torch.cat(parts, 1), expected))) < EXACT


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), DynamicNormalCache.from_legacy_cache],
)
def test_a_copy_of_the_cache_is_a_snapshot(clone, qwen4):
    ours, stock = qwen4
    cache, expected = cache_of(ours(IDS[:, :20])), stock(IDS).logits[:, 20:]
    for each in (clone(cache), cache):
        assert error(ours(IDS[:, 20:], **{CACHE: each}).logits, expected) < EXACT


@pytest.mark.parametrize("length", [1, 20])
def test_a_crop_can_cut_into_a_pooled_group(length, qwen4):
    ours, stock = qwen4
    cache = DynamicNormalCache(config=ours.config)
    cache.activate_past_recording(recurrent_states_to_keep=6)
    ours(torch.cat([IDS[:, :length], IDS[:, :5]], 1), **{CACHE: cache})
    cache.crop(-5)
    actual = ours(IDS[:, length:], **{CACHE: cache}).logits
    assert error(actual, stock(IDS).logits[:, length:]) < EXACT


def test_a_stock_cache_with_tokens_stays_on_the_eager_path():
    ours, stock = pair(model_of("qwen4_moe_text"))
    cache = DynamicNormalCache.from_legacy_cache(cache_of(stock(IDS[:, :20])))
    with pytest.warns(SlowPathWarning, match="the cache's layers differ"):
        actual = ours(IDS[:, 20:], **{CACHE: cache}).logits
    assert error(actual, stock(IDS).logits[:, 20:]) < EXACT


def test_sequences_packed_into_a_row():
    ours, stock = pair(model_of("qwen4_text", layer_types=["indexed_attention"] * 4))
    call = {"cu_seq_lens_q": torch.tensor([0, 14, 30])}
    with pytest.warns(SlowPathWarning, match="cu_seq_lens_q"):
        assert error(*(each(IDS[:1], **call).logits for each in (ours, stock))) < EXACT


def test_python_chooses_keys_only_past_the_budget():
    ours, _ = pair_of("qwen4_text")
    with mock.patch.object(sparse_attention, "_mask", wraps=sparse_attention._mask) as chosen:
        greedy(ours, IDS[:, :4], 8, **ENDLESS)
        assert not chosen.called
        greedy(ours, IDS[:, :4], 9, **ENDLESS)
        assert chosen.called


def test_they_are_not_split_over_processes(models):
    with pytest.raises(ValueError, match=r"several streams.*device_map"):
        Outline.of(models[1])


def test_gemma_3n_needs_no_python_in_its_plan():
    program = runner_of(pair_of("gemma3n_text")[0]).program
    assert not program.pauses and Call not in map(type, program.op_list)


def test_altup_with_another_active_stream_and_faint_projections(runs):
    model = model_of("gemma3n_text", altup_active_idx=2, altup_num_inputs=3)
    model.model.altup_projections[0].weight.mul_(1e-3)
    model.model.altup_unembed_projections[1].weight.mul_(1e-4)
    assert error(*(each(IDS).logits for each in pair(model))) < EXACT
    assert set(runs.fused) == {"cpu"}


def test_pictures_take_their_positions_and_their_ids(runs):
    model = model_of(
        "qwen4_moe",
        auto=transformers.AutoModelForImageTextToText,
        text_config=dict(CONFIGS["qwen4_moe_text"]),
        vision_config={"num_position_embeddings": 16},
        image_token_id=IMAGE,
        vision_start_token_id=7,
    )
    (ours, stock), ids = pair(model), IDS.clone()
    ids[:, 19], ids[:, 20:26] = 7, IMAGE
    inputs = {"input_ids": ids, "attention_mask": MASK, "mm_token_type_ids": (ids == IMAGE).long()}
    inputs |= {"pixel_values": torch.randn(48, 96), "image_grid_thw": torch.tensor([[1, 4, 6]] * 2)}
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    runs.clear()
    actual, expected = (m.generate(**inputs, **options | ENDLESS).logits for m in (ours, stock))
    assert error(torch.stack(actual), torch.stack(expected)) < EXACT
    assert explain(ours).fused and set(runs.fused) == {"cpu"} and len(runs.fused) >= 5


def test_gemma_3n_embeds_the_ids_of_its_towers(runs):
    # Its own vision tower needs timm, and text never reaches it.
    config = tiny_model("gemma3n_text").config
    sizes = {"hidden_size": 32, "vocab_size": 30}
    whole = transformers.Gemma3nConfig(
        text_config=config,
        vision_config=sizes | {"vocab_offset": config.vocab_size - 60},
        audio_config=sizes | {"vocab_offset": config.vocab_size - 30},
    )
    text = model_of("gemma3n_text").model
    parts = [torch.nn.Identity(), text, torch.nn.Identity()]
    with mock.patch.object(transformers.AutoModel, "from_config", side_effect=parts):
        model = transformers.Gemma3nForConditionalGeneration(whole).eval()
    (ours, stock), ids = pair(model), IDS.clone()
    ids[:, 5], ids[:, -1] = config.vocab_size - 50, config.vocab_size - 20
    runs.clear()
    assert torch.equal(*(greedy(each, ids, 8, **ENDLESS) for each in (ours, stock)))
    assert_as_alone(batched(ours, ids.tolist(), 5, {"eos_token_id": -1}), stock)
    assert explain(ours).fused and set(runs.fused) == {"cpu"}
