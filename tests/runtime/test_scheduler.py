"""The scheduler and the pager, on a model whose logits follow from all that its cache holds."""

import random

import pytest
import torch

from support import sample
from xpu_llm.runtime.request import Request
from xpu_llm.runtime.sampler import Sampling
from xpu_llm.runtime.scheduler import Policy, Scheduler

VOCABULARY, PAGE = 12, 3
RAISES, GIVES_NAN = 10, 11


def logits_after(tokens):
    generator = random.Random(str(tokens))
    row = [generator.random() for _ in range(RAISES)] + [-torch.inf] * 2
    return torch.tensor(row) * (torch.nan if GIVES_NAN in tokens else 1)


def alone(request):
    tokens, prompt = request.tokens[: request.prompt_length], request.prompt_length
    for _ in range(request.max_new_tokens):
        tokens += sample(logits_after(tokens)[None], [request.sampling], [(tokens, prompt)])
    return tokens


class Fake:
    """An executor and its pool. A token's keys depend on all the tokens before it."""

    backend, vocabulary, page_size, packs = "cpu", VOCABULARY, PAGE, True
    positions = restart_length = None
    shareable_length = 1000

    def __init__(self, count, is_recurrent=False, slots=2):
        self.pool, self.count, self.has_recurrent_state = self, count, is_recurrent
        self.slots, self.has_changed, self.steps = slots, False, []
        self.pages = [[None] * PAGE for _ in range(count)]
        self.states = [["stale"] for _ in range(slots)] if is_recurrent else {}

    def clear_slot(self, slot):
        self.states[slot] = []

    def copy_slot(self, source, target):
        self.states[target] = self.states[source][:]

    def copy(self, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            self.pages[target] = self.pages[source][:]

    def refresh(self):
        has_changed, self.has_changed = self.has_changed, False
        return has_changed

    def __call__(self, ids, pieces):
        self.steps.append([len(piece.positions) for piece in pieces])
        rows, remaining = [], iter(ids)
        for piece in pieces:
            keys = [key for page in piece.pages for key in self.pages[page]]
            held = keys[: piece.positions.start]
            seen = [key[-1] for key in held]
            assert held == [seen[: i + 1] for i in range(len(seen))]
            for position in piece.positions:
                seen = [*seen, next(remaining)]
                self.pages[piece.pages[position // PAGE]][position % PAGE] = seen
                if self.has_recurrent_state:
                    self.states[piece.slot].append(seen[-1])
                    assert self.states[piece.slot] == seen
            rows += [logits_after(seen)] * piece.wants_logits
        if RAISES in ids:
            raise MemoryError("poisoned")
        return torch.stack(rows) if rows else torch.empty(0, VOCABULARY)


def drain(scheduler):
    for _ in range(2000):
        if scheduler.is_idle:
            return
        scheduler.step()
    raise AssertionError("It makes no progress.")


@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_every_request_ends_as_it_would_alone_and_no_page_leaks(seed, is_recurrent, caplog):
    draw, ended, asked, cancelled = random.Random(seed), [], [], set()
    fake = Fake(draw.randint(7, 20), is_recurrent, draw.randint(1, 4))
    fake.restart_length = draw.choice([None, 8])
    policy = Policy(draw.randint(1, 12), draw.randint(1, 8), True, seed % 2, seed % 3 / 10)
    scheduler, stem = Scheduler(fake, policy, ended.append), draw.choices(range(RAISES), k=10)
    for index in range(20):
        prompt = stem[: draw.randint(0, 10)] + draw.choices(range(VOCABULARY), k=draw.randint(1, 2))
        request, *forks = answers = [
            Request(f"{index}.{i}", prompt[:], draw.randint(1, 8), (), Sampling(i, seed=index))
            for i in range(draw.choice([1, 1, 3]))
        ]
        request.forks = forks
        asked += answers
        scheduler.add(request)
        for _ in range(draw.randint(0, 4)):
            scheduler.step()
        if draw.random() < 0.3 and not (victim := draw.choice(asked)).is_finished:
            cancelled.add(victim.name)
            scheduler.cancel({victim.name})
        fake.has_changed = draw.random() < 0.1
    drain(scheduler)
    assert sorted(each.name for each in ended) == sorted({each.name for each in asked} - cancelled)
    for each in ended:
        if RAISES in each.tokens or GIVES_NAN in each.tokens:
            assert ("poisoned" if RAISES in each.tokens else "NaN") in each.error
        else:
            assert each.error is None and each.tokens == alone(each)
    assert all(record.exc_info[0] is MemoryError for record in caplog.records)
    assert max(map(sum, fake.steps)) <= policy.max_batch_tokens
    assert max(map(len, fake.steps)) <= (fake.slots if is_recurrent else policy.max_requests)
    assert scheduler.pager.used == 0
    assert len(set(scheduler.pager.open([0] * fake.count * PAGE, False).pages)) == fake.count


def computed(scheduler, prompt):
    scheduler.executor.steps.clear()
    scheduler.add(Request("", prompt[:], 1))
    drain(scheduler)
    return sum(map(sum, scheduler.executor.steps))


def test_the_least_recently_used_prefix_goes_first_and_all_go_with_the_plan():
    scheduler = Scheduler(fake := Fake(5), Policy(), lambda request: None)
    a, b, c = ([token] * 7 for token in range(3))
    assert [computed(scheduler, each) for each in (a, b, a, c, a, b)] == [7, 7, 1, 7, 1, 7]
    fake.has_changed = True
    assert computed(scheduler, b) == 7


def test_recurrent_state_rules_out_shared_prefixes():
    scheduler = Scheduler(Fake(9, is_recurrent=True), Policy(), lambda request: None)
    assert [computed(scheduler, [1] * 7) for _ in range(2)] == [7, 7]


def test_a_long_prompt_is_read_between_the_tokens_of_others():
    scheduler = Scheduler(fake := Fake(20), Policy(max_batch_tokens=5), lambda request: None)
    scheduler.add(Request("short", [1], 4))
    scheduler.add(Request("long", [2] * 13, 1))
    drain(scheduler)
    assert fake.steps == [[1, 4], [1, 4], [1, 4], [1, 1]]


def test_a_processor_that_raises_fails_only_its_request():
    ended = []
    scheduler = Scheduler(Fake(9), Policy(), ended.append)
    scheduler.add(Request("bad", [1], 2, processors=[lambda ids, scores: 1 / 0]))
    scheduler.add(Request("good", [1], 2))
    drain(scheduler)
    assert [each.error for each in ended] == ["division by zero", None]
