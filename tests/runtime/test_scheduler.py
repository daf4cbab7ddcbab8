"""The scheduler and the pager, on a model whose logits follow from all that its cache holds."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from support import sample
from xpu_llm.kv.pager import Prefix
from xpu_llm.runtime import scheduler as scheduling
from xpu_llm.runtime.packed import Output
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


class Oracle:
    """Drafts that are right up to a random place."""

    def __init__(self, tokens):
        self.tokens, self.seen, self.random = tokens, len(tokens), random.Random(len(tokens))

    def propose(self, most):
        tokens = self.tokens[:]
        for _ in range(self.random.randint(0, most)):
            tokens.append(int(logits_after(tokens).argmax()) * (self.random.random() < 0.8))
        return tokens[len(self.tokens) :]

    def saw(self, tokens, states):
        self.seen += len(tokens)
        assert self.seen == len(self.tokens) or GIVES_NAN in self.tokens


class Fake:
    """An executor and its pool. A token's keys depend on all the tokens before it."""

    backend, vocabulary, page_size, packs = "cpu", VOCABULARY, PAGE, True
    positions = restart_length = None
    shareable_length, has_long_rope, drafts = 10_000, False, Oracle

    def __init__(self, count, is_recurrent=False, slots=2, snapshots=0):
        self.pool, self.count, self.has_recurrent_state = self, count, is_recurrent
        self.slots, self.snapshots, self.has_changed, self.steps = slots, snapshots, False, []
        self.most_rows = 0
        self.pages = [[None] * PAGE for _ in range(count)]
        self.states = [["stale"] for _ in range(slots + snapshots)] if is_recurrent else {}

    def clear_slot(self, slot):
        self.states[slot] = []

    def release(self, slot):
        self.states[slot] = ["stale"]

    def take_back(self, count):
        del self.states[self.last_slot][len(self.states[self.last_slot]) - count :]

    def copy_slot(self, source, target):
        self.states[target] = self.states[source][:]

    def copy(self, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            self.pages[target] = self.pages[source][:]

    def refresh(self):
        has_changed, self.has_changed = self.has_changed, False
        return has_changed

    def __call__(self, pieces):
        self.steps.append([len(piece.positions) for piece in pieces])
        rows = []
        for piece in pieces:
            keys = [key for page in piece.pages for key in self.pages[page]]
            held = keys[: piece.positions.start]
            seen, self.last_slot = [key[-1] for key in held], piece.slot
            assert held == [seen[: i + 1] for i in range(len(seen))]
            for position, token in zip(piece.positions, piece.ids, strict=True):
                seen = [*seen, token]
                self.pages[piece.pages[position // PAGE]][position % PAGE] = seen
                if self.has_recurrent_state:
                    self.states[piece.slot].append(seen[-1])
                    assert self.states[piece.slot] == seen
                if position >= piece.positions.stop - piece.rows:
                    rows.append(logits_after(seen))
        if any(RAISES in piece.ids for piece in pieces):
            raise MemoryError("poisoned")
        self.most_rows = max(self.most_rows, len(rows))
        return Output(torch.stack(rows) if rows else torch.empty(0, VOCABULARY), None, rows)


def drain(scheduler):
    for _ in range(2000):
        if scheduler.is_idle:
            return
        scheduler.step()
        scheduler.took(1)
    raise AssertionError("It makes no progress.")


@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_every_request_ends_as_it_would_alone_and_no_page_leaks(seed, is_recurrent, caplog):
    draw, ended, asked, cancelled = random.Random(seed), [], [], set()
    fake = Fake(draw.randint(7, 20), is_recurrent, draw.randint(1, 4), draw.randint(0, 4))
    fake.restart_length = draw.choice([None, 8])
    policy = Policy(draw.randint(1, 12), draw.randint(1, 8), True, seed % 2, seed % 3 / 10)
    policy = replace(policy, drafts=seed % 4 == 0, paces_prompts=seed % 4 == 2)
    scheduler, stem = Scheduler(fake, policy, ended.append), draw.choices(range(RAISES), k=10)
    for index in range(20):
        prompt = stem[: draw.randint(0, 10)] + draw.choices(range(VOCABULARY), k=draw.randint(1, 2))
        request, *forks = answers = [
            Request(f"{index}.{i}", prompt[:], draw.randint(1, 8), (), Sampling(i, seed=index))
            for i in range(draw.choice([1, 1, 3]))
        ]
        request.forks, scores = forks, draw.choice([None, None, []])
        for each in answers:
            each.prompt_scores = scores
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
            assert "poisoned" in each.error or ("NaN" in each.error and GIVES_NAN in each.tokens)
        else:
            assert each.error is None and each.tokens == alone(each)
            if each.prompt_scores is not None:
                places = range(1, each.prompt_length)
                rows = (
                    logits_after(each.tokens[:i]).log_softmax(0)[each.tokens[i]] for i in places
                )
                assert [score.logprob for score in each.prompt_scores] == pytest.approx(
                    [*map(float, rows)]
                )
    assert all(record.exc_info[0] is MemoryError for record in caplog.records)
    assert max(map(sum, fake.steps)) <= max(policy.max_batch_tokens, 5 * policy.drafts)
    assert max(map(len, fake.steps)) <= (fake.slots if is_recurrent else policy.max_requests)
    assert scheduler.pager.used == 0
    whole = scheduler.pager.open(Prefix([0] * fake.count * PAGE), 0)
    assert len(set(whole.pages)) == fake.count
    assert not (scheduler.pager.snapshots and scheduler.pager.snapshots.slot_of)


def computed(scheduler, prompt, new=1, **options):
    """The `prompt` gets the answer, if that has several tokens."""
    scheduler.executor.steps.clear()
    scheduler.add(request := Request("", prompt[:], new, **options))
    drain(scheduler)
    count = sum(map(sum, scheduler.executor.steps)) - (new - 1)
    assert request.error is None and count == len(prompt) - request.cached_tokens
    prompt[:] = request.tokens if new > 1 else prompt
    return count


def test_the_least_recently_used_prefix_goes_first_and_all_go_with_the_plan():
    scheduler = Scheduler(fake := Fake(5), Policy(), lambda request: None)
    a, b, c = ([token] * 7 for token in range(3))
    assert [computed(scheduler, each) for each in (a, b, a, c, a, b)] == [7, 7, 1, 7, 1, 7]
    fake.has_changed = True
    assert computed(scheduler, b) == 7


def test_recurrent_state_without_snapshots_rules_out_shared_prefixes():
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


def hybrid(snapshots):
    return Scheduler(Fake(600, True, 2, snapshots), Policy(), lambda request: None)


def test_a_snapshot_serves_the_next_turn_whether_or_not_the_answer_is_rewritten():
    scheduler, prompt = hybrid(3), [1, 2] * 30
    assert computed(scheduler, whole := prompt[:], 20) == 60
    assert computed(scheduler, [*whole, 3, 3]) == 2 + 2
    # The template drops the end of the answer's header, with the reasoning.
    assert computed(scheduler, [*prompt[:-4], 3, 3]) == 58 - 42


def test_where_two_prompts_part_the_third_finds_a_snapshot():
    scheduler, system = hybrid(8), [1] * 30
    assert [computed(scheduler, system + [each] * 30) for each in (2, 3, 4)] == [60, 60, 30]


def test_a_long_chat_keeps_snapshots_far_back_and_leaves_another_its_own():
    scheduler, other, chat = hybrid(12), [2] * 40, [1] * 200
    computed(scheduler, other)
    for _ in range(20):
        chat += [3] * 20
        computed(scheduler, chat, 4)
    assert computed(scheduler, other) == 16
    # A new question, for which the template drops the reasoning of all those turns.
    assert computed(scheduler, [*chat[:216], 4]) == 217 - 204


def test_adapters_share_no_prefix():
    scheduler = Scheduler(Fake(20), Policy(), lambda request: None)
    names = None, "a", "None", "a", None
    assert [computed(scheduler, [1] * 7, adapter=each) for each in names] == [7, 7, 7, 1, 1]


def test_a_scored_prompt_has_few_logits_at_a_time(monkeypatch):
    monkeypatch.setattr(scheduling, "_MOST_LOGITS", 5 * VOCABULARY)
    scheduler = Scheduler(fake := Fake(20), Policy(), lambda request: None)
    computed(scheduler, [1] * 23)
    assert computed(scheduler, [1] * 23, prompt_scores=(scores := [])) == 23
    assert len(scores) == 22 and fake.most_rows == 5


@pytest.mark.parametrize("cost", [0.02, 0.3, 1])
def test_a_prompt_is_paced_by_the_clock_unless_it_is_alone(cost):
    """A step takes 1, and a prompt's token from its `cost` to twice that."""
    fake, moments, now = Fake(400), [], 0
    scheduler = Scheduler(fake, Policy(paces_prompts=True), lambda _: moments.append(now))
    assert computed(scheduler, [3] * 600) == 600 and fake.steps == [[512], [88]]
    scheduler.add(Request("stream", [1], 400, streams=True))
    scheduler.step()
    scheduler.add(long := Request("long", [2] * 600, 1))
    while not long.is_finished:
        scheduler.step()
        depth = scheduler.running[long].length if long in scheduler.running else 600
        now += (seconds := 1 + sum(fake.steps[-1][1:]) * cost * (1 + depth / 600))
        scheduler.took(seconds)
    assert max(after - before for before, after in pairwise(moments)) < 10
    assert now < 1.4 * 600 * cost * 1.5 + 12


def test_short_prompts_are_read_at_once_only_before_an_answer_has_got_going():
    scheduler = Scheduler(fake := Fake(99), Policy(paces_prompts=True), lambda request: None)
    for tokens in [1], [2, 3, 4], [5]:
        for token in tokens:
            scheduler.add(Request("", [token] * 30, 9))
        scheduler.step()
    assert fake.steps == [[30], [1, 30, 30, 30], [1] * 4]
