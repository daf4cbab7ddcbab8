"""The sampler draws from the distribution that Transformers' processors give."""

from collections import Counter

import pytest
import torch
import transformers

from support import sample
from xpu_llm.backends.ops import NOT_A_NUMBER, NOTHING_ALLOWED
from xpu_llm.runtime.sampler import Sampling
from xpu_llm.runtime.scores import penalize


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.8}, {"top_k": 4, "top_p": 0.7}])
def test_draws_follow_the_distribution_of_transformers(options):
    scores, draws = torch.tensor([0.0, 2, -torch.inf, 1, 1.5, -1]), 800
    warpers = [transformers.TemperatureLogitsWarper(1.5)]
    warpers += [transformers.TopKLogitsWarper(options.get("top_k", 6))]
    warpers += [transformers.TopPLogitsWarper(options.get("top_p", 1))]
    expected = transformers.LogitsProcessorList(warpers)(None, scores[None])[0].softmax(0)
    settings = [Sampling(1.5, seed=seed, **options) for seed in range(draws)]
    counts = Counter(sample(scores.repeat(draws, 1), settings, [([1], 1)] * draws))
    assert set(counts) == set(expected.nonzero()[:, 0].tolist())
    # Three standard deviations.
    assert all(abs(counts[t] / draws - expected[t]) < 1.5 / draws**0.5 for t in counts)


def test_penalties():
    scores = torch.tensor([4.0, -4, 4, 4])
    sampling = Sampling(repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25)
    penalize(scores, sampling, [0, 1, 2, 2], 2)
    assert scores.tolist() == [2, -8, 0.75, 4]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_without_a_token_spares_the_others(temperature):
    logits = torch.tensor([[1, torch.nan], [-torch.inf] * 2, [-torch.inf, 0]])
    assert sample(logits, [Sampling(temperature)] * 3, [([0], 1)] * 3) == [
        NOT_A_NUMBER,
        NOTHING_ALLOWED,
        1,
    ]
