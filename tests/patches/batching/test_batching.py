"""Continuous batching: pages, shared prefixes, bad requests and the fallback."""

import asyncio

import pytest
import torch

from census import tiny_model
from patches.batching.test_batching_families import CHANGING_ROPES
from support import greedy, pair, tiny
from support.batching import (
    NEW,
    assert_as_alone,
    batched,
    configs,
    finished,
    prompts_of,
)
from xpu_llm import SlowPathWarning, explain, internals, optimize_model
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.runtime import sizing
from xpu_llm.runtime.lone_step import LoneStep

PROMPTS = prompts_of(23, 9, 2)
OTHERS = {
    "gemma2": lambda: tiny("gemma2", head_dim=16),
    "lfm2": lambda: tiny("lfm2", layer_types=["conv", "full_attention"]),
    "mamba": lambda: tiny("mamba"),
}


@pytest.fixture(scope="module")
def models():
    return pair(tiny())


class TestFused:
    @pytest.fixture
    def rows(self, monkeypatch):
        """How many tokens each native call put through the layers, and through the head."""
        rows, run = {"layers": [], "head": []}, CpuPlan.run

        def spy(plan, step, start=0, stop=None):
            for name in ["layers"] * (start == 0) + ["head"] * (stop is None):
                rows[name].append(step.batch.tokens)
            run(plan, step, start, stop)

        def spy_alone(step, ids, *place):
            rows["layers"].append(len(ids)), rows["head"].append(len(ids))
            run_alone(step, ids, *place)

        run_alone = LoneStep.__call__
        monkeypatch.setattr(CpuPlan, "run", spy)
        monkeypatch.setattr(LoneStep, "__call__", spy_alone)
        return rows

    def test_steps_are_unpadded_and_only_last_tokens_get_logits(self, models, rows):
        manager = models[0].init_continuous_batching(**configs(max_batch_tokens=64))
        for each in rows.values():
            each.clear()
        manager.add_requests(PROMPTS)
        manager.start()
        outputs = finished(manager, 3)
        manager.stop()
        assert rows == {"layers": [34] + [3] * (NEW - 1), "head": [3] * NEW}
        assert_as_alone(outputs.values(), models[1])

    def test_a_shared_prefix_is_computed_once_until_a_pause(self, models, rows):
        def computed(prompt):
            rows["layers"].clear()
            manager.add_request(prompt)
            assert_as_alone(finished(manager).values(), models[1])
            return sum(rows["layers"]) - (NEW - 1)

        with models[0].continuous_batching_context_manager(**configs()) as manager:
            assert computed(PROMPTS[0]) == 23
            assert computed(PROMPTS[0][:18] + PROMPTS[1]) == 2 + 9
            with manager.pause(release_memory=True) as released:
                assert released == 0
            assert computed(PROMPTS[0]) == 23

    def test_several_answers_share_and_copy_their_prompt_s_pages(self, models, rows):
        generation = {"do_sample": True, "top_k": 2, "num_return_sequences": 3}
        outputs = batched(models[0], [PROMPTS[0], [7]], generation=generation, seed=1)
        assert len({tuple(each.generated_tokens) for each in outputs}) > 2
        assert sum(rows["layers"]) == 1 + 22 + 6 * NEW
        for each in outputs:
            ids = torch.tensor([each.prompt_ids + each.generated_tokens])
            logits = models[1](ids).logits[0, -NEW - 1 : -1]
            chosen = logits.gather(1, ids[0, -NEW:, None])[:, 0]
            expected = chosen - logits.topk(2).values.logsumexp(1)
            assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    def test_sampling_settings_for_all_and_for_one_request(self, models):
        prompt, sampling = PROMPTS[1], {"do_sample": True, "top_k": 3}
        best = models[1](torch.tensor([prompt])).logits[0, -1].topk(3).indices.tolist()

        def drawn(per_request, **own):
            options = {"return_logprobs": False, "per_request_processors": per_request, "seed": 0}
            options = configs(1, sampling, **options)
            with models[0].continuous_batching_context_manager(**options) as manager:
                manager.add_requests([prompt] * 40, **own)
                return {each.generated_tokens[0] for each in finished(manager, 40).values()}

        assert drawn(False) == set(best) and drawn(True, top_k=2) == set(best[:2])

    def test_a_cancelled_request_frees_its_pages_for_those_that_wait(self, models):
        options = configs(num_blocks=512, allow_block_sharing=False)
        with models[0].continuous_batching_context_manager(**options) as manager:
            pager = manager.scheduler.pager
            manager.add_request(PROMPTS[0], "long", max_new_tokens=2000, streaming=True)
            manager.get_result(timeout=30)
            with manager.pause():
                assert pager.used > 0
                with pytest.raises(ValueError, match="another request_id"):
                    manager.add_request(PROMPTS[1], "long")
                manager.cancel_request("long")
                manager.add_request(PROMPTS[1], "short")
            assert_as_alone([finished(manager)["short"]], models[1])
            assert pager.used == 0
            assert not any(each.is_finished() for each in manager.request_id_iter("long"))

    def test_bad_requests_fail_alone(self, models):
        prompts = [*prompts_of(40, 30), [], [3, 999], [-1], [1.5], PROMPTS[1]]
        *failed, good = batched(models[0], prompts, num_blocks=8)
        causes = ["raise num_blocks"] * 2 + [
            "empty",
            "999 is outside",
            "-1 is outside",
            "flat list",
        ]
        assert [cause in each.error for cause, each in zip(causes, failed, strict=True)] == [
            True
        ] * 6
        assert len(failed[1].generated_tokens) == 3
        assert_as_alone([good], models[1])

    def test_a_request_past_the_learned_positions_fails_alone(self):
        ours, stock = pair(tiny("gpt2", max_position_embeddings=24))
        long, good, _ = batched(ours, PROMPTS)
        assert "no more positions" in long.error
        assert_as_alone([good], stock)

    def test_generate_with_a_paged_cache(self, models, runs):
        ours, stock = models
        ids, paged = torch.tensor(prompts_of(9, 9)), {"cache_implementation": "paged"}
        assert torch.equal(greedy(ours, ids, NEW, **paged)[0], greedy(stock, ids, NEW))
        assert set(runs.fused) == {"cpu"} and ours.generation_config.eos_token_id is None
        with pytest.raises(ValueError, match="unpadded"):
            greedy(ours, ids, attention_mask=ids > ids.min(), **paged)
        with pytest.raises(RuntimeError, match="outside the model's vocabulary"):
            greedy(ours, ids + 999, **paged)

    def test_a_manager_notices_a_change_of_dtype(self):
        model = optimize_model(tiny())
        options = configs() | {"persistent_manager": True}
        with model.continuous_batching_context_manager(**options) as manager:
            model.bfloat16()
            manager.add_request(PROMPTS[1], "late")
            assert "make a new manager" in finished(manager)["late"].error
        assert [each.error for each in batched(model, PROMPTS)] == [None] * 3

    def test_a_kept_manager_is_used_again_until_it_is_destroyed(self, models):
        ours, stock = models
        with ours.continuous_batching_context_manager(**configs(), persistent_manager=True) as kept:
            kept.add_request(PROMPTS[0])
        assert ours.init_continuous_batching() is kept
        outputs = ours.generate_batch(PROMPTS[1:], **configs(), persistent_manager=True)
        assert [each.prompt_ids for each in outputs.values()] == PROMPTS[1:]
        assert_as_alone(outputs.values(), stock)
        ours.destroy_cached_continuous_batching_manager()
        assert ours.init_continuous_batching(**configs()) is not kept

    def test_a_handler_gets_every_token_on_its_event_loop(self, models):
        async def stream(manager):
            outputs = asyncio.Queue()
            name = manager.add_request(PROMPTS[1], streaming=True, record_timestamps=True)
            manager.register_result_handler(name, outputs.put_nowait)
            return [await asyncio.wait_for(outputs.get(), 60) for _ in range(NEW)]

        with models[0].continuous_batching_context_manager(**configs()) as manager:
            outputs = asyncio.run(stream(manager))
        assert [len(each.timestamps) for each in outputs] == list(range(1, NEW + 1))
        assert outputs[-1].is_finished() and manager.get_result() is None
        assert_as_alone(outputs[-1:], models[1])

    def test_a_hard_stop_fails_what_is_under_way(self, models):
        manager = models[0].init_continuous_batching(**configs(2000, num_blocks=512))
        manager.start()
        with manager.pause():
            manager.add_request(PROMPTS[0])
            with pytest.raises(RuntimeError, match="inside a pause"):
                manager.stop()
        manager.stop(hard_stop=True)
        assert ["was stopped" in each.error for each in manager] == [True]
        with pytest.raises(RuntimeError, match="running manager"), manager.pause():
            pass

    def test_sizes(self, models, monkeypatch):
        def keys(**options):
            manager = models[0].init_continuous_batching(**configs(**options))
            return manager.scheduler.executor.pool.table.layers[0].keys

        # Two layers of keys and of values.
        monkeypatch.setattr(sizing, "free_bytes", lambda device: 2**20)
        assert 4 * keys(num_blocks=None).nbytes == 2**20 / 4
        assert 4 * keys(num_blocks=None, max_memory_percent=0.5).nbytes == 2**20 / 2
        with pytest.raises(MemoryError, match="max_memory_percent"):
            keys(num_blocks=None, page_size=1024)
        with pytest.raises(ValueError, match=r"from 1 to 7,812,500 .* 4 GB"):
            keys(num_blocks=7_812_501)
        monkeypatch.setattr(sizing, "LARGEST_ALLOCATION", 10_000)
        assert 9_000 < keys(num_blocks=None).nbytes <= 10_000
        with pytest.warns(SlowPathWarning, match="cpu_offload_space"):
            keys(num_blocks=1, cpu_offload_space=1.0)


class TestFallback:
    @pytest.mark.parametrize("attention", ["sdpa", "eager"])
    def test_it_warns_and_leaves_the_model_as_it_was(self, attention, runs):
        model = tiny("mistral", sliding_window=6)
        model.set_attn_implementation(attention)
        ours, stock = pair(model)
        name = internals.attention_name(ours.config)
        hook = ours.model.layers[0].register_forward_hook(lambda *_: None)
        runs.clear()
        with pytest.warns(SlowPathWarning) as warned:
            *outputs, bad = batched(ours, [*PROMPTS, [999]], num_blocks=None)
        assert "a forward for each request" in str(warned[-1].message)
        assert not runs.fused and "999" in bad.error
        assert_as_alone(outputs, stock)
        hook.remove()
        assert internals.attention_name(ours.config) == name and explain(ours).fused
        ids = torch.tensor(PROMPTS[:1])
        assert torch.equal(greedy(ours, ids, 2), greedy(stock, ids, 2)) and runs.fused

    @pytest.mark.parametrize("name", [*CHANGING_ROPES, *OTHERS])
    def test_each_request_is_as_alone(self, name):
        ours, stock = pair((CHANGING_ROPES | OTHERS)[name]())
        lengths, embedding = [], ours.get_input_embeddings()
        embedding.register_forward_hook(lambda _, ids, __: lengths.append(ids[0].shape[1]))
        prompts = [[token % 70 + 8 for token in prompt] for prompt in prompts_of(23, 14, 2)]
        with pytest.warns(SlowPathWarning):
            # So few pages make a request start again.
            outputs = batched(ours, prompts, num_blocks=10)
        assert_as_alone(outputs, stock)
        assert (lengths[0], lengths[-1]) == (23, 1)

    def test_several_answers_of_a_hybrid(self):
        ours, stock = pair(tiny_model("jamba", vocab_size=tiny().config.vocab_size))
        generation = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
        with pytest.warns(SlowPathWarning):
            outputs = batched(ours, PROMPTS[:1], generation=generation)
        alone = greedy(stock, torch.tensor(PROMPTS[:1]), NEW)[0, -NEW:].tolist()
        assert [each.generated_tokens for each in outputs] == [alone] * 2
