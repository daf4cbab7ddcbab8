"""The answers to some jobs, as the event loop sees them while the scheduler adds to them."""

from collections.abc import Callable
from time import perf_counter

from ..runtime.request import Request
from ..runtime.scores import TokenScore
from .engine_types import Delta, EngineError, Job, Usage


class Generation:
    def __init__(
        self, jobs: list[Job], requests: list[Request], cancel: Callable[[str], None]
    ) -> None:
        """`requests` has one for each job, whose forks are its other answers."""
        self.requests, self._cancel = requests, cancel
        self.answers = [each for request in requests for each in (request, *request.forks)]
        self.jobs = [job for job in jobs for _ in range(job.n)]
        """For each answer."""
        self._given = [0] * len(self.answers)
        self._open = dict(enumerate(self.answers))
        self.began = perf_counter()

    @property
    def has_ended(self) -> bool:
        return not self._open

    def stop(self, index: int) -> None:
        """End an answer where it is, as for a stop string. It gets no more deltas."""
        if (answer := self._open.pop(index, None)) and not answer.is_finished:
            self._cancel(answer.name)

    def close(self) -> None:
        for index in list(self._open):
            self.stop(index)

    def prompt_scores(self, index: int) -> list[TokenScore]:
        """Of all the prompt's tokens but the first. They are there by the answer's first delta."""
        return self.answers[index].prompt_scores or []

    def usage(self, index: int) -> Usage:
        answer, now = self.answers[index], perf_counter()
        moments = answer.started, answer.first_token, answer.ended
        seconds = ((now if each < 0 else each) - self.began for each in moments)
        return Usage(answer.prompt_length, answer.cached_tokens, self._given[index], *seconds)

    def news(self) -> list[Delta]:
        deltas = []
        for index, answer in list(self._open.items()):
            # First, or the last tokens could come between the two looks.
            is_finished, given = answer.is_finished, self._given[index]
            if answer.error:
                raise EngineError(answer.error)
            tokens = answer.tokens[answer.prompt_length + given :]
            self._given[index] = end = given + len(tokens)
            scores = None if self.jobs[index].logprobs is None else answer.scores[given:end]
            if is_finished:
                del self._open[index]
                stops = end > 0 and answer.tokens[-1] in answer.endings
                deltas.append(Delta(index, tokens, scores, "stop" if stops else "length"))
            elif tokens:
                deltas.append(Delta(index, tokens, scores, None))
        return deltas
