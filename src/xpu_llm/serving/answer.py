"""Follows one request's tokens, and says where and why its answer ends."""

from collections.abc import Iterator, Sequence

from ..runtime.request import Request
from .decoding import Detokenizer, Parser
from .events import End, Event, Text, ToolCall
from .stops import StopFilter


class AnswerError(RuntimeError):
    """The model could not go on, or the server is stopping."""


class Answer:
    def __init__(
        self, request: Request, decoder: Detokenizer | Parser, stops: Sequence[str]
    ) -> None:
        self.request, self.has_stops, self.has_ended = request, bool(stops), False
        self._decoder, self._stops, self._count = decoder, StopFilter(stops), 0

    def news(self) -> Iterator[Event]:
        """The events since the last call. The scheduler's thread may be adding tokens meanwhile."""
        request, stops = self.request, self._stops
        # First, or the last tokens could come between the two looks.
        is_finished = request.is_finished
        if request.error:
            raise AnswerError(request.error)
        for token in request.tokens[request.prompt_length + self._count :]:
            self._count += 1
            if token not in request.endings:
                yield from self._before_stop(self._decoder.feed(token))
            if stops.has_stopped:
                break
        is_cut = request.tokens[-1] not in request.endings
        if is_finished and not stops.has_stopped:
            yield from self._before_stop(self._decoder.finish(is_cut))
        self.has_ended = is_finished or stops.has_stopped
        if stops.has_stopped:
            yield End("stop", request.prompt_length, self._count)
        elif is_finished:
            yield Text(stops.flush())
            yield End("length" if is_cut else "stop", request.prompt_length, self._count)

    def _before_stop(self, events: list[Text | ToolCall]) -> Iterator[Event]:
        """Stop strings are for the answer's text, not for its reasoning or its calls."""
        for event in events:
            if isinstance(event, Text) and not event.is_reasoning:
                yield Text(self._stops.feed(event.text))
            else:
                yield from (Text(self._stops.flush()), event)
            if self._stops.has_stopped:
                return
