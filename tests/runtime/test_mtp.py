"""Drafting with a multi-token prediction head."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from transformers.modeling_layers import MtpModel

from support import CACHE, cache_of, greedy, ids_of, needs_sycl, tiny
from support.cli import command, word_tokenizer
from support.mtp import NAMES, drafting, share_right, with_head
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, optimize_model
from xpu_llm.backends import ops
from xpu_llm.patches.generation.steps import Steps
from xpu_llm.runtime.static_step import StaticStep
from xpu_llm.transformers import AutoModelForCausalLM as DraftedModel

IDS = ids_of(1, 11) % 80
KEPT = {"return_dict_in_generate": True, "output_logits": True}
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_head(tmp_path_factory.mktemp("mtp"))


@pytest.fixture
def rounds(monkeypatch):
    return drafting(monkeypatch)


def stock_head(stock):
    """Transformers needs to be told of a head wherever the model is not a released one."""
    config = stock.config.get_text_config()
    config.num_mtp_layers = 1
    for name, kind in [("layer_types", "full_attention"), ("mlp_layer_types", "sparse")]:
        if getattr(config, name, None) and not getattr(config, f"mtp_{name}", None):
            setattr(config, f"mtp_{name}", [kind])
    if config.model_type == "ernie4_5_moe":
        config.moe_layer_start_index = 0
    stock._keys_to_ignore_on_load_unexpected = ["mtp", rf"layers\.{config.num_hidden_layers}\."]
    return MtpModel.from_pretrained(stock).eval()


def stock_drafts(head, ids, states, count):
    """After `ids`, with no cache."""
    states, ids = states[:, : ids.shape[1] - 1], ids[:, 1:]
    for _ in range(count):
        positions = torch.arange(1, 1 + ids.shape[1])[None]
        if "qwen3_5" in head.config.model_type:
            positions = positions[None]
        last = head.forward_layer(0, states, positions, None, ids)[:, -1:]
        states = torch.cat([states, last], 1)
        ids = torch.cat([ids, head.shared_head(last).argmax(-1)], 1)
    return ids[0, -count:].tolist()


@pytest.mark.parametrize("family", [each for each in NAMES if each != "qwen3_5"])
def test_the_drafts_and_the_text_are_those_of_transformers(family, tmp_path, rounds):
    with_head(tmp_path, family, is_good=False)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    text = greedy(load(tmp_path), IDS, 14, use_mtp=True)
    assert torch.equal(text, greedy(stock, IDS, 14))
    head, states, length = stock_head(stock), stock.model(text)[0], IDS.shape[1] + 1
    for drafts, right in rounds:
        assert not drafts or drafts == stock_drafts(head, text[:, :length], states, len(drafts))
        length += 1 + right
    assert max(len(drafts) for drafts, _ in rounds) == 4


def test_a_good_head_drafts_as_in_transformers_after_drafts_were_taken(folder, rounds):
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model, head, length = load(folder), stock_head(stock), IDS.shape[1] + 1
    text = greedy(model, IDS, 40, use_mtp=True)
    states = stock.model(text)[0]
    for drafts, right in rounds:
        assert not drafts or drafts == stock_drafts(head, text[:, :length], states, len(drafts))
        length += 1 + right
    assert torch.equal(text, greedy(stock, IDS, 40)) and 0.3 < share_right(rounds) < 0.95


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "mellum"])
def test_the_logits_and_the_cache_are_those_without_drafts(family, tmp_path, rounds):
    """The text is long enough for the caches to grow."""
    model = load(with_head(tmp_path, family))
    plain, drafted = (greedy(model, IDS, 270, use_mtp=use, **KEPT) for use in (False, True))
    assert torch.equal(drafted.sequences, plain.sequences) and 0.1 < share_right(rounds) < 1
    torch.testing.assert_close(drafted.logits, plain.logits, atol=1e-4, rtol=1e-3)
    after = [model(e.sequences[:, -1:], **{CACHE: cache_of(e)}).logits for e in (plain, drafted)]
    torch.testing.assert_close(*after, atol=1e-4, rtol=1e-3)


def test_a_low_bit_head_shares_the_vocabulary_and_runs_on_the_backend(
    folder, backend, rounds, runs
):
    model = load(folder, load_in_low_bit="sym_int4", backend=backend)
    expected = greedy(model, IDS, 20)
    assert torch.equal(greedy(model, IDS, 20, use_mtp=True), expected)
    assert share_right(rounds) > 0.2 and runs.backends == {backend}
    assert model.mtp_head.layer.mlp.up_proj.weight.matrix.format.name == "sym_int4"
    main, _, head = model.mtp_head._built
    assert isinstance(head.plan.ops[0], ops.Embed)
    for data in (lambda each: each[0].table.data, lambda each: each[-1].segments[0].data):
        assert data(head.plan.ops).data_ptr() == data(main.plan.ops).data_ptr()


@pytest.mark.parametrize(
    "options", [{"kv_cache": "int8"}, {"cpu_embedding": True}, {"dtype": torch.bfloat16}], ids=str
)
def test_options(folder, options, rounds):
    model = load(folder, load_in_low_bit="sym_int8", **options)
    assert torch.equal(greedy(model, IDS, 60, use_mtp=True), greedy(model, IDS, 60))
    assert share_right(rounds) > 0.2


def test_a_seed_keeps_its_text(folder, rounds):
    model = load(folder)

    def text(**options):
        torch.manual_seed(0)
        options |= {"do_sample": True, "top_k": 3, "repetition_penalty": 1.1, "max_new_tokens": 60}
        return model.generate(IDS, **options)

    assert torch.equal(text(), text(use_mtp=True)) and 0 < share_right(rounds) < 1


@pytest.mark.parametrize("prompt", ["one token", "padded", "embeddings", "cached", "chunks"])
def test_other_prompts(folder, prompt, rounds):
    model = load(folder)

    def text(**options):
        options |= {
            "one token": {"input_ids": IDS[:, :1]},
            "padded": {"input_ids": IDS, "attention_mask": (torch.arange(11) > 2)[None].long()},
            "embeddings": {"inputs_embeds": model.get_input_embeddings()(IDS)},
            "cached": {"input_ids": IDS, CACHE: cache_of(model(IDS[:, :6]))},
            "chunks": {"input_ids": IDS, "prefill_chunk_size": 4},
        }[prompt]
        return model.generate(max_new_tokens=30, **options, **KEPT)

    plain, drafted = text(), text(use_mtp=True)
    assert torch.equal(plain.sequences, drafted.sequences) and share_right(rounds) > 0.2
    torch.testing.assert_close(drafted.logits, plain.logits, atol=1e-4, rtol=1e-3)


def test_a_vision_language_model(tmp_path, rounds):
    auto = transformers.AutoModelForImageTextToText
    model = optimize_model(auto.from_pretrained(with_head(tmp_path, "qwen3_5", auto=auto)), None)
    assert torch.equal(greedy(model, IDS, 30, use_mtp=True), greedy(model, IDS, 30))
    assert share_right(rounds) > 0.2


def test_an_end_token_among_the_drafts_leaves_none_in_the_cache(folder, rounds):
    model = load(folder)
    for end in set(greedy(model, IDS, 6)[0, -6:].tolist()):
        rounds.clear()
        both = [greedy(model, IDS, 9, eos_token_id=end, use_mtp=e, **KEPT) for e in (False, True)]
        after = [model(e.sequences[:, -1:], **{CACHE: cache_of(e)}).logits for e in both]
        torch.testing.assert_close(*after, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("change", ["the model", "the token"])
def test_a_criterion_that_changes_things(folder, change, rounds):
    def text(**options):
        model = load(folder)

        def criterion(ids, scores, **_):
            if change == "the token" and ids.shape[1] % 5 == 0:
                ids[0, -1] = 7
            elif change == "the model" and ids.shape[1] == 23:
                model.model.norm.weight.data = model.model.norm.weight - 2
            return torch.tensor([False])

        return greedy(model, IDS, 30, stopping_criteria=[criterion], **options)

    assert torch.equal(text(use_mtp=True), text()) and any(drafts for drafts, _ in rounds)


def test_a_check_that_is_interrupted_spoils_recurrent_state_and_says_so(
    folder, monkeypatch, rounds
):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = load(folder)
    cache = cache_of(model(IDS[:, :4]))
    monkeypatch.setattr("xpu_llm.kv.recurrent.Rewind.take_back", interrupt)
    with pytest.raises(KeyboardInterrupt):
        greedy(model, IDS, use_mtp=True, **{CACHE: cache})
    with pytest.raises(RuntimeError, match="interrupted"):
        model(IDS, **{CACHE: cache})


def test_each_length_of_draft_is_bound_once(folder, monkeypatch):
    drafting(monkeypatch, (4, 1, 2))
    bind, bound, model = StaticStep._bind, [], load(folder)
    monkeypatch.setattr(
        StaticStep, "_bind", lambda s, ids: bound.append(ids.numel()) or bind(s, ids)
    )
    monkeypatch.setattr(Steps, "_forward", None)
    greedy(model, IDS, 100, use_mtp=True)
    assert bound[:4] == [1, 5, 2, 3] and len(bound) <= 6


def test_with_the_real_clock_and_in_inference_mode(folder):
    model = load(folder)
    with torch.inference_mode():
        assert torch.equal(greedy(model, IDS, 40, use_mtp=True), greedy(model, IDS, 40))
    assert torch.equal(greedy(model, IDS, 40, use_mtp=True), greedy(model, IDS, 40))
    assert model.mtp_head._built[2].pace._seconds[1]


@pytest.mark.parametrize(
    ("ids", "options"), [(IDS.repeat(2, 1), {}), (IDS, {"output_hidden_states": True, **KEPT})]
)
def test_calls_that_cannot_draft_give_way(folder, ids, options):
    model = load(folder)
    with pytest.warns(SlowPathWarning, match="without drafts"):
        output = greedy(model, ids, use_mtp=True, **options)
    assert torch.equal(output.sequences if options else output, greedy(model, ids))


def test_the_head_goes_before_a_low_bit_copy(folder, rounds):
    model = DraftedModel.from_pretrained(folder, speculative=True)
    assert torch.equal(greedy(model, IDS, use_mtp=True), greedy(model, IDS)) and rounds


@pytest.mark.parametrize("family", ["llama", "glm4_moe"])
def test_a_model_without_a_head(family):
    with pytest.raises(ValueError, match="this model has none"):
        greedy(optimize_model(tiny(family, n_routed_experts=8)), IDS, use_mtp=True)


def test_copies_casts_and_deleting(folder, rounds):
    model = load(folder, load_in_low_bit="sym_int4")
    expected = greedy(model, IDS, use_mtp=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        rounds.clear()
        assert torch.equal(greedy(twin, IDS, use_mtp=True), expected) and share_right(rounds)
    assert model.half().mtp_head.norm.weight.dtype == torch.float16
    greedy(model, IDS, use_mtp=True)
    gc.collect(), gc.disable()
    try:
        alive = [weakref.ref(each) for each in (model.mtp_head.layer, model.lm_head)]
        del model
        assert not any(each() for each in alive)
    finally:
        gc.enable()


@needs_sycl
@needs_simulation
def test_the_head_follows_the_model_to_a_gpu(folder, monkeypatch, rounds, runs):
    SimulatedXpu(monkeypatch)
    model = load(folder, load_in_low_bit="sym_int4")
    expected = greedy(model, IDS, 25)
    assert {each.device.type for each in model.to("xpu").mtp_head.parameters()} == {"xpu"}
    placed = load(folder, load_in_low_bit="sym_int4", device_map="xpu")
    for each in (model, placed):
        rounds.clear(), runs.clear()
        assert torch.equal(greedy(each, IDS.to("xpu"), 25, use_mtp=True).cpu(), expected)
        assert share_right(rounds) > 0.2 and runs.backends == {"sycl"}


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_the_command_line_drafts_unless_it_has_a_seed(folder, name, rounds):
    word_tokenizer().save_pretrained(folder)
    options = name, folder, *["w5 w9"] * (name == "generate"), "--max-new-tokens=20"
    plain = command(*options, "--seed=0", stdin=b"w7 w8\nw20 w21")
    assert plain.status == 0 and not rounds
    assert command(*options, stdin=b"w7 w8\nw20 w21").out == plain.out and share_right(rounds)
