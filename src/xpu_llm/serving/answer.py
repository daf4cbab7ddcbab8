"""Follows a request's tokens, and says where and why each of its answers ends."""

import codecs
import secrets
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from ..prompts import PromptTooLongError
from ..runtime.request import TokenScore
from .decoding import text_in
from .engine_types import Delta, Job, Usage
from .events import End, Event, Score, Text, ToolCall, joined
from .model import Prompt, ServedModel
from .stops import StopFilter

# What OpenAI gives for a token that cannot come. JSON has no infinity.
_LEAST_LOGPROB = -9999.0

Batch = list[tuple[int, Event]]
"""Each with the index of its answer."""


class _Answer:
    def __init__(self, model: ServedModel, prompt: Prompt, stops: Sequence[str]) -> None:
        self._model, self.prompt = model, prompt
        self._decoder, self._stops = prompt.decoder(), StopFilter(stops)
        self._scores: list[Score] = []
        """Of tokens whose text is held back."""
        self._length, self._calls = len(prompt.echo or ""), 0
        self.count = self._reasoning_count = 0
        self.has_begun = False

    def _score(self, score: TokenScore, offset: int) -> Score:
        bytes_of = self._model.vocabulary.bytes_of
        top = [(bytes_of(token), max(value, _LEAST_LOGPROB)) for token, value in score.top]
        return Score(bytes_of(score.token), max(score.logprob, _LEAST_LOGPROB), top, offset)

    def echo(self, scores: list[TokenScore] | None) -> Text:
        text, placed, at = self.prompt.echo or "", list[Score](), 0
        if scores is not None:
            letters = codecs.getincrementaldecoder("utf-8")("replace")
            for score in [TokenScore(self.prompt.ids[0], 0, []), *scores]:
                placed.append(self._score(score, at))
                piece = letters.decode(placed[-1].token)
                # The tokenizer may have added a token, or a space.
                at += next(len(e) for e in (piece, piece[1:], "") if text.startswith(e, at))
            placed[0] = placed[0]._replace(logprob=None)
        return Text(text, scores=tuple(placed))

    @property
    def _is_over(self) -> bool:
        has_its_call = self._calls > 0 and not self.prompt.is_parallel
        return self._stops.found is not None or self._decoder.has_ended or has_its_call

    def _keep(self, score: Score, is_ending: bool, events: list[Text | ToolCall]) -> None:
        """Whoever scores a text counts on every token. A chat's scores are for its content."""
        is_stripped = score.token.isspace() and not (self._length or text_in(events))
        if self.prompt.echo is None and self._decoder.part != "content":
            self._scores = []
        elif self.prompt.echo is not None or not (is_ending or is_stripped):
            self._scores.append(score)

    def add(self, delta: Delta, usage: Usage) -> Iterator[Event]:
        decoder = self._decoder
        for place, token in enumerate(delta.tokens):
            self.count += 1
            is_ending = delta.finish == "stop" and place == len(delta.tokens) - 1
            events = [] if is_ending else decoder.feed(token)
            self._reasoning_count += decoder.part == "reasoning" and not is_ending
            if delta.scores:
                self._keep(self._score(delta.scores[place], self._length), is_ending, events)
            self._length += len(text_in(events))
            yield from self._before_stop(events)
            if self._is_over:
                break
        if not (self._is_over or delta.finish):
            return
        is_cut = not self._is_over and delta.finish == "length"
        if decoder.has_ended or not self._is_over:
            yield from self._before_stop(decoder.finish(is_cut))
        stop = self._stops.found
        yield self._text(self._stops.flush() if stop is None else "", is_last=True)
        reason: Any = (
            "length" if is_cut and stop is None else "tool_calls" if self._calls else "stop"
        )
        counts = usage.prompt_tokens, usage.cached_tokens, self.count, self._reasoning_count
        yield End(reason, stop, *counts)

    def _text(self, text: str, is_last: bool = False) -> Text:
        if not (text or (is_last and (self.prompt.echo is not None or not self._calls))):
            return Text("")
        scores, self._scores = self._scores, []
        return Text(text, scores=tuple(scores))

    def _before_stop(self, events: list[Text | ToolCall]) -> Iterator[Event]:
        """Stop strings are for the answer's text, not for its reasoning or its calls."""
        for event in events:
            if isinstance(event, Text) and not event.is_reasoning:
                yield self._text(self._stops.feed(event.text))
            elif isinstance(event, Text):
                yield from (self._text(self._stops.flush()), event)
            else:
                self._calls += 1
                name = secrets.token_hex(12)
                name = name[:9] if self._model.has_short_ids else f"call_{name}"
                self._scores = []
                yield from (Text(self._stops.flush()), replace(event, id=name))
            if self._stops.found is not None or (self._calls and not self.prompt.is_parallel):
                return


class Answers:
    """To one request: `job.n` for each of its prompts."""

    def __init__(
        self, model: ServedModel, prompts: list[Prompt], job: Job, stops: Sequence[str]
    ) -> None:
        """Raises `ValueError` for what cannot run. It is slow, so keep it off the event loop."""
        self._engine, self.job = (engine := model.engine), job
        jobs = [
            replace(job, prompt=p.ids, constraint=p.constraint, images=p.images) for p in prompts
        ]
        self.prompt_tokens = sum(len(each.ids) for each in prompts)
        try:
            self._generation = engine.prepare(jobs)
        except ValueError as error:
            if any(len(each.ids) + (job.max_tokens or 1) > engine.longest for each in prompts):
                raise PromptTooLongError(str(error)) from error
            raise
        stops = [*stops, *engine.stops]
        self._answers = [_Answer(model, each, stops) for each in prompts for _ in range(job.n)]
        self._may_stop = bool(stops) or not all(each.is_parallel for each in prompts)

    def __len__(self) -> int:
        return len(self._answers)

    @property
    def have_ended(self) -> bool:
        return self._generation.has_ended

    def usages(self) -> list[Usage]:
        """So far."""
        usage = self._generation.usage
        return [replace(usage(i), answer_tokens=each.count) for i, each in enumerate(self._answers)]

    def _events(self, delta: Delta) -> Iterator[Event]:
        answer, generation = self._answers[delta.index], self._generation
        if answer.prompt.echo and not answer.has_begun:
            # An answer's forks share its prompt.
            first = delta.index - delta.index % self.job.n
            yield answer.echo(generation.prompt_scores(first) if self.job.scores_prompt else None)
        answer.has_begun = True
        for event in answer.add(delta, generation.usage(delta.index)):
            if isinstance(event, End):
                generation.stop(delta.index)
            yield event

    async def run(self, streams: bool) -> AsyncGenerator[Batch, None]:
        """Gives all the events that are ready in one go. Closing it cancels the answers."""
        async with aclosing(self._engine.run(self._generation, streams or self._may_stop)) as news:
            async for deltas in news:
                if batch := [(d.index, e) for d in deltas for e in joined(self._events(d))]:
                    yield batch
