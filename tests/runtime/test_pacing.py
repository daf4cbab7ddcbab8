"""The length of drafts, against a made-up clock."""

import random
from collections import Counter

import pytest

from xpu_llm.runtime.pacing import MOST_DRAFTS, Pace


def run(pace, chance, draft_cost, tokens=4000):
    """The time for each token, where a plain one takes 1, and the rounds of each length."""
    generator, rounds, total, done = random.Random(0), Counter(), 0, 0
    while done < tokens:
        made, right = 0 if pace.rests else pace.drafts(), 0
        while right < made and generator.random() < chance:
            right += 1
        seconds = (1 + made * draft_cost) * generator.uniform(0.95, 1.05)
        pace.record(made, right, seconds)
        total, done, rounds[made] = total + seconds, done + 1 + right, rounds[made] + 1
    return total / done, rounds


@pytest.mark.parametrize("draft_cost", [0.05, 0.2, 0.6, 1.5])
@pytest.mark.parametrize("chance", [0, 0.2, 0.5, 0.7, 0.9])
def test_drafts_cost_little_at_worst_and_gain_most_of_what_they_can(chance, draft_cost):
    times = (
        (1 + made * draft_cost) / sum(chance**place for place in range(made + 1))
        for made in range(MOST_DRAFTS + 1)
    )
    assert run(Pace(), chance, draft_cost)[0] < min(1.02, 1.12 * min(times))


def test_a_useless_head_is_tried_rarely_and_used_again_once_it_is_right():
    pace = Pace()
    _, rounds = run(pace, 0, 0.6)
    assert 0 < rounds.total() - rounds[0] < rounds[0] / 30
    assert run(pace, 0.95, 0.2, 1000)[0] < 0.55


def test_a_stall_does_not_end_drafting():
    pace = Pace()
    run(pace, 0.9, 0.1, 100)
    pace.record(3, 0, 1e4)
    assert run(pace, 0.9, 0.1, 500)[0] < 0.5
