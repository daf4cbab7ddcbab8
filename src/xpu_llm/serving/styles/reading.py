"""Splits an answer into reasoning, text and calls, a token at a time."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..decoding import Detokenizer, Part, Stripper, text_in
from ..events import Text, ToolCall
from .arguments import Tags
from .calls import Calls, Tools, checked_call
from .markers import Markers

State = Callable[[], Any] | None


def _squeezed(text: str) -> str:
    return "".join(text.split())


class Reader:
    """Each state takes what it can of `_held`, and returns the next state, or None to wait."""

    _first_part: Part = "content"

    def __init__(
        self,
        plain: Detokenizer,
        markers: Markers,
        think: tuple[str, str] | None,
        calls: Calls,
        tools: Tools | None,
        start: Part,
    ) -> None:
        """Without `tools`, a call is text. The prompt has left off in the part `start`."""
        self._plain, self._markers, self._calls, self._tools = plain, markers, calls, tools
        self._think = tuple(map(markers.marked, think or ()))
        self._trigger, self._closing = markers.marked(calls.trigger), markers.marked(calls.closing)
        self._last = markers.marked(calls.last) if tools is not None else None
        self._strippers = Stripper(continues=start == "content"), Stripper()
        states = {"markup": self._start, "reasoning": self._reasoning, "content": self._content}
        self._state: Callable[[], State] = states[start]
        self._held = self._piece = ""
        self._is_first, self._events = True, list[Text | ToolCall]()
        self.part: Part = start
        self.has_ended = False

    def feed(self, token: int) -> list[Text | ToolCall]:
        if letter := self._markers.letters.get(token):
            self.has_ended = letter == self._last
            events = self._take(text_in(self._plain.finish()) + letter * (not self.has_ended))
            self.part = "markup"
            return events
        return self._take(text_in(self._plain.feed(token)))

    def _take(self, piece: str) -> list[Text | ToolCall]:
        self._held, self._piece, self._events = self._held + piece, piece, []
        while self._held and (state := self._state()):
            self._state = state
        parts: dict[object, Part] = {self._reasoning: "reasoning", self._start: self._first_part}
        self.part = parts.get(self._state, "content")
        return self._events

    def finish(self, is_cut: bool) -> list[Text | ToolCall]:
        events = self._take(text_in(self._plain.finish()))
        # Half of a list of tags would pass for a call with half of its arguments.
        closing = self._closing.strip()
        is_delimited = not isinstance(self._calls.arguments, Tags) or "\n" in closing
        if self._state == self._call and not is_cut and is_delimited:
            with suppress(ValueError, RecursionError):
                self._read_call(self._held + closing.rpartition("\n")[2])
                self._held = ""
        self._show(len(self._held), self._state == self._reasoning)
        return events

    def _show(self, length: int, is_reasoning: bool = False) -> None:
        text, self._held = self._markers.shown(self._held[:length]), self._held[length:]
        self._events.append(Text(self._strippers[is_reasoning](text), is_reasoning))

    def _show_until(self, marker: str, is_reasoning: bool = False) -> bool:
        """Whether `marker` has come. What may be the start of it is held back."""
        held = self._held
        if (end := held.find(marker)) < 0:
            places = range(max(len(held) - len(marker) + 1, 0), len(held) + 1)
            self._show(next(i for i in places if marker.startswith(held[i:])), is_reasoning)
            return False
        self._show(end, is_reasoning)
        return True

    def _start(self) -> State:
        text = self._held.lstrip()
        # Some models close a reasoning that nobody has opened.
        for marker, state in zip(self._think, (self._reasoning, self._start), strict=False):
            if text.startswith(marker):
                self._held = text[len(marker) :]
                return state
        if any(each.startswith(text) for each in ("", *self._think)):
            return None
        is_call = self._calls.is_bare and self._tools and text.startswith("{")
        return self._call if is_call else self._content

    def _reasoning(self) -> State:
        if not self._show_until(self._think[1], is_reasoning=True):
            return None
        self._held = self._held[len(self._think[1]) :]
        return self._start

    def _content(self) -> State:
        if self._tools is None:
            self._show(len(self._held))
            return None
        self._is_first = True
        return self._call if self._show_until(self._trigger) else None

    def _read_call(self, text: str) -> None:
        call, end = self._calls.read(text, self._markers, self._tools or {}, self._is_first)
        self._events.append(call)
        self._held, self._is_first = text[end:], False

    def _call(self) -> State:
        if (last := self._closing[-1:] or "}") not in self._piece:
            return None
        try:
            self._read_call(self._held)
        except (ValueError, RecursionError):
            # Only a token surely ends it. Text may be part of a string.
            if last in self._markers.tokens and last in self._held:
                self._tools = None
                return self._content
            return None
        return self._after_call

    def _after_call(self) -> State:
        calls, text = self._calls, _squeezed(self._held)
        following = calls.between + calls.before_name * (not calls.is_bare)
        another, ending = (_squeezed(self._markers.marked(e)) for e in (following, calls.ending))
        if text.startswith(another):
            return self._call
        if ending and (found := re.match(rf"\s*{self._markers.pattern(calls.ending)}", self._held)):
            self._held = self._held[found.end() :]
        elif another.startswith(text) or ending.startswith(text):
            return None
        return self._content


class HarmonyReader(Reader):
    """For gpt-oss, whose answer is messages, each with a header that says what it is."""

    markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>")
    _first_part, _recipient = "markup", ""

    def _start(self) -> State:
        header, found, rest = self._held.partition(self._markers.marked("<|message|>"))
        if not found:
            return None
        self._held, header = rest, self._markers.spelled(header)
        if (to := re.search(r"to=(?:functions\.)?([^\s<]+)", header)) and self._tools is not None:
            self._recipient = to[1]
            return self._call
        return self._reasoning if "<|channel|>analysis" in header and not to else self._content

    def _body(self, is_reasoning: bool) -> State:
        has_ended = self._show_until(self._markers.marked("<|end|>"), is_reasoning)
        self._strippers[is_reasoning]("\n\n" * has_ended)
        return self._start if has_ended else None

    def _reasoning(self) -> State:
        return self._body(is_reasoning=True)

    def _content(self) -> State:
        return self._body(is_reasoning=False)

    def _read_call(self, text: str) -> None:
        self._events.append(checked_call(self._recipient, self._markers.spelled(text)))

    def _call(self) -> State:
        body, found, rest = self._held.partition(self._markers.marked("<|end|>"))
        if not found:
            return None
        try:
            self._read_call(body)
        except (ValueError, RecursionError):
            return self._content
        self._held = rest
        return self._start

    def finish(self, is_cut: bool) -> list[Text | ToolCall]:
        if self._state == self._start and self._markers.tokens.keys() & set(self._held):
            self._held = ""
        return super().finish(is_cut)
