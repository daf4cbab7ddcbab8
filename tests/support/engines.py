"""Tiny models of each kind of state in a server's engine, and a soak for them."""

import asyncio
import json
import random
import re
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field
from unittest import mock

import torch

from support import EXACT, VOCABULARY, tiny
from support.chat import letter_tokenizer
from support.stateful import model_of
from xpu_llm.runtime import drafts
from xpu_llm.runtime.pacing import Pace
from xpu_llm.serving.engine import Constraint, Engine, EngineOptions, Job

MODELS = {
    "dense": tiny,
    "sliding": lambda: tiny("starcoder2", sliding_window=40),
    "hybrid": lambda: model_of("qwen3_5_text", vocab_size=VOCABULARY, max_position_embeddings=2048),
}
SCHEMA = {
    "type": "object",
    "properties": {"is": {"type": "boolean"}, "unit": {"enum": ["km", "mi"]}},
    "required": ["is", "unit"],
    "additionalProperties": False,
}


def engine_for(model, cache_tokens=2048, processor=None, **options):
    tokenizer = processor.tokenizer if processor else letter_tokenizer()
    return Engine(model, tokenizer, EngineOptions(cache_tokens=cache_tokens, **options), processor)


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    finish: str | None = None
    prompt: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    cached: int = 0


async def answers_to(engine, jobs, streams=True, stops_first=False):
    generation = engine.prepare(jobs)
    answers = [Answer() for _ in generation.answers]
    async with aclosing(engine.run(generation, streams)) as batches:
        async for deltas in batches:
            for delta in deltas:
                answer = answers[delta.index]
                assert answer.finish is None
                answer.tokens += delta.tokens
                answer.scores += delta.scores or []
                answer.finish = delta.finish
            if stops_first:
                generation.stop(0)
    for index, (answer, request) in enumerate(zip(answers, generation.answers, strict=True)):
        usage = generation.usage(index)
        assert usage.answer_tokens == len(answer.tokens)
        answer.prompt, answer.cached = request.tokens[: usage.prompt_tokens], usage.cached_tokens
        answer.prompt_scores = generation.prompt_scores(index)
    return answers[stops_first:]


def ask(engine, *jobs):
    return asyncio.run(asyncio.wait_for(answers_to(engine, list(jobs)), 120))


@torch.no_grad()
def assert_as_alone(answer, model, is_greedy=True, **arguments):
    """By one forward over it all. If each token is the best after those before, it is greedy's."""
    ids = torch.tensor([answer.prompt + answer.tokens])
    rows, first = model(ids, **arguments).logits[0].log_softmax(1), len(answer.prompt) - 1
    own = rows[:-1].gather(1, ids[0, 1:, None])[:, 0]
    # Only a tie within float rounding may go the other way.
    assert not is_greedy or (rows[first:-1].amax(1) - own[first:] < EXACT).all()
    for start, scores in (0, answer.prompt_scores), (first, answer.scores):
        for place, score in enumerate(scores, start):
            assert score.token == ids[0, place + 1] and abs(score.logprob - own[place]) < EXACT
            for (token, value), best in zip(score.top, rows[place].topk(5).values, strict=False):
                assert abs(value - best) < EXACT and abs(value - rows[place, token]) < EXACT


class Soak:
    """Clients that chat, share prefixes and leave, on a cache that holds few of them."""

    def __init__(self, engine, solo, seed):
        self.engine, self.solo, self.random = engine, solo, random.Random(seed)
        self.counts, self._checks = Counter(), []
        self._texts = [self._words(150) for _ in range(3)]

    def _words(self, most):
        return self.random.choices(range(1, 100), k=self.random.randint(1, most))

    def _job(self):
        draw = self.random
        text = draw.choice(self._texts[:3] + self._texts[-6:])[:300]
        text = draw.choice([text, text, text[:-5], text[: draw.randint(0, 200)]])
        job = Job(
            text + self._words(40), draw.choice([1, 8, 8, 30, 90]), n=draw.choice([1, 1, 1, 3])
        )
        job.logprobs, kind = draw.choice([None, None, 0, 3]), draw.randrange(10)
        if kind < 2:
            job.sampling = {"temperature": 1, "min_p": 0.05, "presence_penalty": kind}
        elif kind == 2:
            job.constraint, job.max_tokens = Constraint("json_schema", SCHEMA), 40
        elif kind == 3:
            job.constraint, job.max_tokens = Constraint("regex", "[a-f]{3}-[0-9]{2}"), 7
        elif kind == 4:
            job.scores_prompt, job.max_tokens = True, draw.randint(0, 2)
        return job

    async def _request(self):
        job, draw = self._job(), self.random
        stops_first = job.n > 1 and draw.random() < 0.3
        asking = asyncio.create_task(
            answers_to(self.engine, [job], draw.random() < 0.7, stops_first)
        )
        if draw.random() < 0.15:
            await asyncio.wait([asking], timeout=draw.choice([0, 0.003, 0.03]))
            if asking.cancel():
                await asyncio.wait([asking])
                return self.counts.update(["left"])
        answers = await asyncio.wait_for(asking, 300)
        assert len(answers) == job.n - stops_first
        self.counts.update(["answered"])
        self._texts.append(job.prompt + answers[0].tokens)
        self._checks += [(job, each) for each in answers]

    async def _crowd(self, count):
        turns = iter(range(count))

        async def client():
            for _ in turns:
                await self._request()

        await asyncio.gather(*(client() for _ in range(self.random.choice([1, 4, 12]))))

    def _check(self, job, answer):
        is_ended = answer.tokens[-1:] == self.engine.endings
        assert answer.prompt == job.prompt and answer.finish == ("stop" if is_ended else "length")
        assert is_ended or len(answer.tokens) == job.max_tokens
        assert len(answer.prompt_scores) == (len(job.prompt) - 1) * job.scores_prompt
        assert len(answer.scores) == len(answer.tokens) * (job.logprobs is not None)
        assert_as_alone(answer, self.solo, not (job.sampling or job.constraint))
        if job.constraint:
            text = self.engine.tokenizer.decode(answer.tokens[:-1])
            is_json = job.constraint.kind == "json_schema"
            assert (
                [*json.loads(text)] == SCHEMA["required"]
                if is_json
                else re.fullmatch(job.constraint.source, text)
            )

    # Whatever the clock says, and though a random model seldom repeats itself.
    @mock.patch.multiple(Pace, rests=False, drafts=lambda _: 3, record=lambda *_: None)
    @mock.patch.object(drafts, "_MATCHES", (3, 1))
    def run(self, count, batch=20):
        """Gives the engine's stats, once it has been checked that nothing is left in it."""
        for _ in range(count // batch):
            asyncio.run(self._crowd(batch))
            while self._checks:
                self._check(*self._checks.pop())
        # This comes after the last cancellation.
        ask(self.engine, Job([1], 1))
        stats = self.engine.stats()
        assert (
            self.counts.total() == count and stats.waiting == stats.running == stats.pages_used == 0
        )
        (whole,) = ask(self.engine, Job([100] * (self.engine.longest - 1), 1))
        assert whole.finish and self.engine.longest == stats.pages * stats.page_tokens
        return stats
