"""Continuous batching: pages, shared prefixes, bad requests and the fallback."""

import pytest
import torch

from batching_support import (  # noqa: F401
    NEW,
    assert_as_alone,
    batched,
    configs,
    finished,
    needs_batching,
    prompts_of,
    quick_stops,
)
from native_models import tiny_qwen
from support import greedy, pair, tiny
from xpu_llm import SlowPathWarning, explain, internals, optimize_model
from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.patches import batching
from xpu_llm.runtime import sizing

PROMPTS = prompts_of(23, 9, 2)


@pytest.fixture(scope="module")
def models():
    return pair(tiny())


def test_an_old_transformers_is_told_to_upgrade(models, monkeypatch):
    monkeypatch.setattr(batching.transformers, "__version__", "5.17.0")
    with pytest.raises(RuntimeError, match="Upgrade Transformers"):
        models[0].generate_batch(PROMPTS, max_new_tokens=1)


@needs_batching
class TestFused:
    @pytest.fixture
    def rows(self, monkeypatch):
        """How many tokens each native call put through the layers, and through the head."""
        rows, run = {"layers": [], "head": []}, CpuPlan.run

        def spy(plan, step, start=0, stop=None):
            for name in ["layers"] * (start == 0) + ["head"] * (stop is None):
                rows[name].append(step.batch.tokens)
            run(plan, step, start, stop)

        monkeypatch.setattr(CpuPlan, "run", spy)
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
            processor = manager.batch_processor
            manager.add_request(PROMPTS[0], "long", max_new_tokens=2000, streaming=True)
            manager.get_result(timeout=30)
            with manager.pause():
                assert processor.cache.compute_free_capacity() < 1
                # As it is after a request has had to give up its pages.
                processor.scheduler.block_new_requests = True
                with pytest.raises(ValueError, match="another request_id"):
                    manager.add_request(PROMPTS[1], "long")
                manager.cancel_request("long")
                manager.add_request(PROMPTS[1], "short")
            assert_as_alone([finished(manager)["short"]], models[1])
            assert processor.cache.compute_free_capacity() == 1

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

    def test_sizes(self, models, monkeypatch):
        def keys(**options):
            manager = models[0].init_continuous_batching(**configs(**options))
            return manager.batch_processor.cache.pages.table.layers[0].keys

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


@needs_batching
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
        assert "Transformers' slower paged attention" in str(warned[-1].message)
        assert not runs.fused and "999" in bad.error
        assert_as_alone(outputs, stock)
        hook.remove()
        assert internals.attention_name(ours.config) == name and explain(ours).fused
        ids = torch.tensor(PROMPTS[:1])
        assert torch.equal(greedy(ours, ids, 2), greedy(stock, ids, 2)) and runs.fused

    def test_a_request_may_not_change_the_rope_of_the_others(self):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
        ours, stock = pair(tiny(max_position_embeddings=16, rope_parameters=rope))
        ours.model.layers[0].register_forward_hook(lambda *_: None)
        with pytest.warns(SlowPathWarning):
            long, *others = batched(ours, PROMPTS)
        assert "at most 16 tokens" in long.error
        assert_as_alone(others, stock)

    @pytest.mark.parametrize("make", [tiny_qwen, lambda: tiny("gemma2", head_dim=16)])
    def test_a_model_that_transformers_cannot_page_is_refused(self, make):
        model = optimize_model(make())
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
        with pytest.warns(SlowPathWarning), pytest.raises(ValueError, match="cannot run this"):
            batched(model, PROMPTS)
