"""With the paged cache, an option is honoured or refused, and never dropped."""

import pytest
import torch

from batching_support import batched, needs_batching, prompts_of, quick_stops  # noqa: F401
from support import greedy, ids_of, pair, tiny

pytestmark = needs_batching
PROMPTS = prompts_of(9, 30, 3)


@pytest.fixture(scope="module")
def models():
    return pair(tiny())


def alone(stock, new=12, **options):
    return [greedy(stock, torch.tensor([ids]), new, **options)[0, len(ids) :] for ids in PROMPTS]


@pytest.mark.parametrize("name", ["repetition_penalty", "no_repeat_ngram_size", "bad_words_ids"])
def test_each_request_is_judged_by_its_own_tokens(name, models, runs):
    ours, stock = models
    plain = [each.tolist() for each in alone(stock)]
    values = {
        "repetition_penalty": 3.0,
        "no_repeat_ngram_size": 1,
        "bad_words_ids": [plain[0][2:4]],
    }
    option = {name: values[name]}
    expected = [each.tolist() for each in alone(stock, **option)]
    assert expected != plain
    assert [each.generated_tokens for each in batched(ours, PROMPTS, 12, option)] == expected
    by_keyword = ours.generate_batch(PROMPTS, max_new_tokens=12, **option).values()
    assert [each.generated_tokens for each in by_keyword] == expected
    paged = greedy(ours, torch.tensor(PROMPTS[:1]), cache_implementation="paged", **option)
    assert paged.flatten()[9:].tolist() == expected[0] and set(runs.fused) == {"cpu"}


@pytest.mark.parametrize(
    "option",
    [
        {"logits_processor": [lambda ids, scores: scores]},
        {"stop_strings": ["a"]},
        {"num_beams": 2},
        {"min_new_tokens": 3},
        {"max_time": 5.0},
        {"position_ids": torch.arange(4)[None]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_the_others_are_refused(option, models):
    with pytest.raises(ValueError, match=next(iter(option))):
        greedy(models[0], ids_of(1, 4), cache_implementation="paged", **option)
    with pytest.raises(ValueError, match=next(iter(option))):
        models[0].generate_batch(PROMPTS, max_new_tokens=2, **option)


def test_max_length_counts_each_prompt(models):
    outputs = batched(models[0], PROMPTS, None, {"max_length": 12})
    assert [len(each.generated_tokens) for each in outputs] == [3, 0, 9]
    assert "max_length" in outputs[1].error


def test_a_kept_manager_does_not_keep_its_options(models):
    ours, stock = models
    for penalty in (1.0, 3.0):
        option = {"repetition_penalty": penalty, "max_new_tokens": 12}
        outputs = ours.generate_batch(PROMPTS, persistent_manager=True, **option).values()
        expected = alone(stock, repetition_penalty=penalty)
        assert [each.generated_tokens for each in outputs] == [each.tolist() for each in expected]
    ours.destroy_cached_continuous_batching_manager()


def test_a_seed_gives_one_text_with_and_without_logprobs(models):
    def texts(logprobs):
        torch.manual_seed(3)
        sampled = {"do_sample": True, "top_k": 20}
        outputs = batched(models[0], PROMPTS[:1], 12, sampled, return_logprobs=logprobs)
        return outputs[0].generated_tokens

    assert texts(True) == texts(False)
