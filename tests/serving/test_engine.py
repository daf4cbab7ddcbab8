"""The server's engine, in tokens, against stock Transformers."""

import asyncio
import json
import re
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from loading.test_lora import adapted
from support import EXACT, VOCABULARY, needs_sycl, pair, tiny
from support.batching import prompts_of
from support.engines import MODELS, SCHEMA, Soak, ask, assert_as_alone, engine_for
from support.mtp import drafting, with_head
from support.simulated_xpu import SimulatedXpu, needs_simulation
from support.stateful import model_of
from xpu_llm import AutoModelForCausalLM, SlowPathWarning, optimize_model
from xpu_llm.runtime import packed, scheduler, sizing
from xpu_llm.runtime.drafts import LookupDrafts
from xpu_llm.runtime.lone_step import LoneStep
from xpu_llm.runtime.pacing import Pace
from xpu_llm.serving.engine import Constraint, Job

LONG, SHORT = prompts_of(150, 9)
SAMPLED = {"temperature": 1.0}
RECURRENT = ["qwen3_5_text", "lfm2", "falcon_h1", "qwen4_exp_text"]


@pytest.fixture(scope="module")
def served():
    ours, stock = pair(tiny())
    with engine_for(ours) as engine:
        yield engine, stock


def text_of(engine, answer):
    assert answer.finish == "stop"
    return engine.tokenizer.decode(answer.tokens[:-1])


class TestScores:
    def test_they_are_the_model_s_own_whatever_is_drawn(self, served, runs):
        engine, stock = served
        job = Job(SHORT, 6, SAMPLED | {"top_k": 50}, {7: 4}, logprobs=3, scores_prompt=True)
        (answer,) = ask(engine, job)
        assert runs.fused and [len(each.top) for each in answer.prompt_scores] == [3] * 8
        assert len(answer.scores) == len(answer.tokens) > 0
        assert_as_alone(answer, stock, is_greedy=False)

    @pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")
    @pytest.mark.parametrize("is_fused", [True, False])
    def test_a_cached_prompt_is_scored_whole_in_small_parts(self, is_fused, monkeypatch):
        monkeypatch.setattr(scheduler, "_MOST_LOGITS", 40 * VOCABULARY)
        ours, stock = pair(tiny())
        rows = []
        if not is_fused:
            ours.lm_head.register_forward_hook(lambda *call: rows.append(call[2].shape[1]))
        with engine_for(ours) as engine:
            ask(engine, Job(LONG, 1))
            jobs = (Job(LONG, new, n=n, scores_prompt=True) for new, n in [(0, 1), (3, 1), (3, 2)])
            for answer in ask(engine, *jobs):
                assert len(answer.prompt_scores) == 149 and answer.cached == 0
                assert_as_alone(answer, stock)
        assert is_fused or max(rows) == 40


class TestSampling:
    def test_answers_share_their_prompt_and_a_seed_repeats_them(self, served):
        engine, prompt = served[0], prompts_of(70)[0][::-1]
        before = engine.stats().prompt_tokens
        job = Job(prompt, 8, SAMPLED | {"seed": 5}, n=3)
        first = ask(engine, job)
        assert engine.stats().prompt_tokens - before == 70
        again = ask(engine, Job(SHORT, 20, SAMPLED), job)[1:]
        assert [each.tokens for each in first] == [each.tokens for each in again]
        assert len({tuple(each.tokens) for each in first}) == 3
        assert [each.cached for each in first + again] == [0] * 3 + [64] * 3

    def test_min_p(self, served):
        engine, stock = served
        chances = stock(torch.tensor([SHORT])).logits[0, -1].softmax(0).topk(4)
        least = float(chances.values[2:].mean() / chances.values[0])
        answers = ask(engine, Job(SHORT, 1, SAMPLED | {"min_p": least, "seed": 0}, n=40))
        assert {each.tokens[0] for each in answers} == set(chances.indices[:3].tolist())

    @pytest.mark.parametrize(
        ("job", "message"),
        [
            (Job([]), "no tokens"),
            (Job([-1]), "token -1"),
            (Job([1], logit_bias={999: 1}), "token 999"),
            (Job([1] * 2048), "too long"),
            (Job([1], adapter="x"), "no adapter"),
            (Job([1], images=[b""]), "no images"),
            (Job([1], constraint=Constraint("regex", "(")), "cannot be enforced"),
            (Job([1], constraint=Constraint("lark", "start: absent")), "absent"),
            (Job([1], constraint=Constraint("json_schema", {"type": "dog"})), "dog"),
            (Job([1], constraint=Constraint("json_schema", {"not": {}})), "cannot be enforced"),
        ],
    )
    def test_a_bad_job_is_refused_before_it_runs(self, served, job, message):
        with pytest.raises(ValueError, match=message):
            served[0].prepare([job])


class TestConstraints:
    def test_each_row_of_a_batch_has_its_own(self, backend, runs):
        ours, stock = pair(tiny(), backend=backend)
        kinds = Constraint("json_schema", SCHEMA), Constraint("regex", "x[0-9]{4}")
        with engine_for(ours) as engine:
            runs.clear()
            jobs = (Job(SHORT, 40, SAMPLED, n=2, logprobs=0, constraint=each) for each in kinds)
            *answers, free = ask(engine, *jobs, Job(SHORT, 12))
        texts = [text_of(engine, each) for each in answers]
        assert {run.backend for run in runs if run.samples} == {backend}
        assert all([*json.loads(each)] == ["is", "unit"] for each in texts[:2])
        assert all(re.fullmatch("x[0-9]{4}", each) for each in texts[2:])
        assert_as_alone(answers[0], stock, is_greedy=False)
        assert_as_alone(free, stock)

    def test_free_reasoning_and_then_a_forced_call(self, served):
        engine = served[0]
        close, stop = engine.tokenizer.convert_tokens_to_ids(["</think>", "<|stop|>"])
        lark = f"start: /(.|\\n){{0,9}}/ <[{close}]> %json {json.dumps(SCHEMA)} <[{stop}]>"
        for answer in ask(
            engine, Job(SHORT, 60, SAMPLED, n=3, constraint=Constraint("lark", lark))
        ):
            call = text_of(engine, answer).partition("</think>")[2]
            assert json.loads(call.removesuffix("<|stop|>"))["unit"] and answer.tokens[-2] == stop


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3", *RECURRENT])
def test_later_turns_reuse_the_history_and_wrong_drafts_leave_no_trace(family, runs, monkeypatch):
    ours, stock = pair(model_of(family, max_position_embeddings=512))
    prompt, counts = [token % 60 + 8 for token in LONG], cycle([4, 1, 0, 3])
    with engine_for(ours, speculation="auto") as engine:
        engine.endings.clear()
        (plain,) = ask(engine, Job(prompt[::-1], 50, {"seed": 0}))
        known = prompt[::-1] + plain.tokens

        def propose(self, most):
            """Right, but for every fifth token."""
            places = range(len(self._text), len(self._text) + min(most, next(counts)))
            return [known[at] if at % 5 and at < len(known) else 9 for at in places]

        monkeypatch.setattr(LookupDrafts, "propose", propose)
        engine.manager.scheduler.pager.forget_prefixes()
        runs.clear()
        (first,) = ask(engine, Job(prompt[::-1], 50, logprobs=0))
        stats = engine.stats()
        (kept,) = ask(engine, Job([*known, 8, 9], 3, logprobs=0))
        (rewritten,) = ask(engine, Job([*known[:146], 8, 9], 3, logprobs=0))
    assert first.tokens == plain.tokens and 10 < stats.accepted_tokens < stats.drafted_tokens
    assert (first.cached, kept.cached, rewritten.cached) == (0, 192, 128) and runs.fused
    for answer in first, kept, rewritten:
        assert_as_alone(answer, stock)


def test_a_lone_request_keeps_its_step_across_pages(backend, monkeypatch):
    ours, stock = pair(tiny(), backend=backend)
    made, make = [], LoneStep.__init__
    monkeypatch.setattr(LoneStep, "__init__", lambda *given: made.append(make(*given)))
    monkeypatch.setattr(packed, "_BOUND_TOKENS", 64)
    with engine_for(ours, speculation="off") as engine:
        engine.endings.clear()
        answers = [ask(engine, Job(LONG[:size], 76, logprobs=0))[0] for size in (60, 130)]
    assert len(made) == 2
    for answer in answers:
        assert_as_alone(answer, stock)


@needs_sycl
@needs_simulation
def test_on_a_simulated_device(runs, monkeypatch):
    SimulatedXpu(monkeypatch)
    properties = SimpleNamespace(total_memory=2**26)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(LookupDrafts, "propose", lambda _, most: [5, 6][:most])
    ours, stock = pair(MODELS["hybrid"](), kv_cache="normal", backend="torch")
    with engine_for(ours.to("xpu")) as engine:
        runs.clear()
        (first,) = ask(engine, Job(LONG, 4, logprobs=2, scores_prompt=True))
        (second,) = ask(engine, Job(LONG, 4, logprobs=0, constraint=Constraint("regex", "a[0-9]")))
        assert engine.stats().drafted_tokens and asyncio.run(engine.embed([SHORT]))
    assert set(runs.fused) == {"torch"} and second.cached == 128
    assert re.fullmatch("a[0-9]", text_of(engine, second))
    assert_as_alone(first, stock)
    assert_as_alone(second, stock, is_greedy=False)


class TestDrafts:
    def test_prompt_lookup_takes_the_longest_match(self, monkeypatch):
        monkeypatch.setattr(Pace, "rests", False)
        monkeypatch.setattr(Pace, "drafts", lambda _: 3)
        eight = [*range(300, 308)]
        drafts = LookupDrafts(Pace(), [*eight, 1, 2, 3, 4, *eight[-3:], 5, 6, *eight])
        assert drafts.propose(4) == [1, 2, 3] and drafts.propose(1) == [1]
        drafts.saw([1, 7], None)
        assert drafts.propose(4) == []
        drafts.saw(eight[-3:], None)
        assert drafts.propose(4) == [1, 7, 305]

    @pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
    def test_an_mtp_head(self, family, tmp_path, monkeypatch):
        model = AutoModelForCausalLM.from_pretrained(with_head(tmp_path, family))
        rounds, prompt = drafting(monkeypatch), [token % 60 + 8 for token in SHORT]
        with engine_for(model) as engine:
            engine.endings.clear()
            (plain,) = ask(engine, Job(prompt, 40, {"seed": 0}))
            assert not rounds and engine.summary()["drafts"] == "the MTP head"
            (answer,) = ask(engine, Job(prompt, 40, logprobs=1))
            stats = engine.stats()
        assert answer.tokens == plain.tokens and stats.accepted_tokens > stats.drafted_tokens / 2
        assert_as_alone(answer, model)


class TestAdapters:
    def test_each_request_has_its_own_and_they_share_no_prefix(self, tmp_path, runs):
        stocks = {None: tiny(), "q.v": adapted(tiny()), "mlp": adapted(tiny(), ["down_proj"])}
        folders = {name: str(tmp_path / name) for name in stocks if name}
        for name, folder in folders.items():
            stocks[name].save_pretrained(folder)
        with engine_for(optimize_model(tiny(), None), adapters=folders) as engine:
            runs.clear()
            jobs = [Job(LONG, 4, logprobs=0, adapter=name) for name in stocks]
            answers = [ask(engine, job)[0] for job in jobs] + ask(engine, *jobs)
        assert runs.fused and [each.cached for each in answers] == [0] * 3 + [128] * 3
        for answer, stock in zip(answers, cycle(stocks.values())):
            assert_as_alone(answer, stock)

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda: adapted(tiny(), ["embed_tokens"]), "not plain LoRA"),
            (lambda: adapted(tiny(), use_dora=True), "not plain LoRA"),
            (lambda: adapted(tiny(), bias="all"), "not plain LoRA"),
            (lambda: adapted(tiny(num_hidden_layers=3)), "another model"),
            (lambda: adapted(tiny(hidden_size=48)), "another model"),
        ],
    )
    def test_one_that_would_be_wrong_is_refused(self, make, message, tmp_path):
        make().save_pretrained(tmp_path, save_embedding_layers=False)
        with pytest.raises(ValueError, match=message):
            engine_for(optimize_model(tiny(), None), adapters={"a": str(tmp_path)})


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_decoder_embeds_by_its_last_token(is_fused):
    ours, stock = pair(tiny())
    if is_fused:
        engine = engine_for(ours)
    else:
        ours.lm_head.register_forward_hook(lambda *_: None)
        with pytest.warns(SlowPathWarning, match="a forward for each request"):
            engine = engine_for(ours)
    texts = [LONG, SHORT, [5], LONG]
    with engine:
        vectors = torch.tensor(asyncio.run(engine.embed(texts)))
    states = torch.stack([stock.model(torch.tensor([each]))[0][0, -1] for each in texts])
    assert (vectors - F.normalize(states)).abs().max() < EXACT


def test_the_cache_grows_past_its_usual_share_only_for_one_whole_context(monkeypatch):
    def tokens(free, **options):
        # Two layers of keys and of values, with 32 floats each.
        monkeypatch.setattr(sizing, "free_bytes", lambda device: free * 512)
        stats = engine_for(optimize_model(tiny(), None), None, **options).stats()
        return stats.pages * stats.page_tokens

    assert [tokens(free) for free in (12800, 5120, 3200)] == [3200, 2048, 1920]
    assert tokens(5120, request_tokens=500) == 1280


@pytest.mark.parametrize("kind", MODELS)
def test_a_short_soak(kind, runs):
    ours, solo = (optimize_model(MODELS[kind](), None) for _ in range(2))
    with engine_for(ours, cache_tokens=512) as engine:
        stats = Soak(engine, solo, seed=1).run(40)
    assert stats.cached_tokens and runs.fused
