"""With the paged cache, an option is honoured or refused, and never dropped."""

import pytest
import torch

from support import greedy, ids_of, pair, tiny
from support.batching import batched, configs, finished, prompts_of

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
        {"forced_eos_token_id": 3},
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


@pytest.mark.parametrize("name", ["min_new_tokens", "min_length", "begin_suppress_tokens"])
def test_options_that_count_from_each_prompt(name, models):
    ours, stock = models
    first = int(alone(stock, 1)[0])
    values = {"min_new_tokens": 3, "min_length": 12, "begin_suppress_tokens": [first]}
    options = {name: values[name], "eos_token_id": first}
    expected = [each.tolist() for each in alone(stock, **options)]
    assert expected[0][0] != first
    assert [each.generated_tokens for each in batched(ours, PROMPTS, 12, options)] == expected


@pytest.mark.parametrize("option", [{"min_p": 0.3}, {"top_p": 0.6}, {"top_k": 9, "typical_p": 0.5}])
def test_logprobs_are_those_of_generate_s_distribution(option, models):
    ours, stock = models
    options = {
        "do_sample": True,
        "temperature": 0.7,
        "top_k": 0,
        "repetition_penalty": 2.0,
    } | option
    extra = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    (scores,) = stock.generate(torch.tensor(PROMPTS[:1]), **options, **extra).scores
    for each in batched(ours, PROMPTS[:1] * 8, 1, options):
        expected = scores[0].log_softmax(0)[each.generated_tokens]
        assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_one_request_s_own_options(models):
    with models[0].continuous_batching_context_manager(**configs(12)) as manager:
        for name in "ab":
            manager.add_request(PROMPTS[0], name, do_sample=True, temperature=2, seed=5)
        manager.add_request(PROMPTS[0], "c", repetition_penalty=3.0)
        for option in {"temperature": 0.5}, {"num_beams": 2}:
            with pytest.raises(ValueError, match=next(iter(option))):
                manager.add_request(PROMPTS[0], **option)
        a, b, c = (each.generated_tokens for _, each in sorted(finished(manager, 3).items()))
    assert a == b != c == alone(models[1], repetition_penalty=3.0)[0].tolist()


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
