"""Reads an answer as its tokenizer's `response_template` says, with Transformers' parser."""

from contextlib import suppress
from typing import Any

from ..decoding import Detokenizer, Part, Stripper, text_in
from ..events import Text, ToolCall
from .calls import checked_call

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TEXT_FIELDS = ("content", *REASONING_FIELDS)


def _call_of(parsed: dict[str, Any]) -> ToolCall:
    function = parsed["function"]
    # Arguments under another key must not pass for none.
    return checked_call(function["name"], function["arguments"] if len(function) > 1 else {})


class TemplateReader:
    """From a broken call on, the answer is text."""

    has_ended = False

    def __init__(
        self, tokenizer: Any, template: Any, prompt: list[int], tools: Any, plain: Detokenizer
    ) -> None:
        self._parser = tokenizer.get_response_parser(
            template, prefix=prompt, tools=tools, token_ids=True
        )
        # As the parser does for a whole answer, and not for its pieces.
        self._strippers = {
            name: Stripper() if field.get("content_args", {}).get("strip", True) else str
            for name, field in template["fields"].items()
        }
        self._plain, self._is_in_call = plain, False
        self.part: Part = "markup"
        # Half of a JSON object does not parse, where half of a list of tags does.
        self._may_end_open = template["fields"].get("tool_calls", {}).get("content") == "json"
        self._unshown = ""
        """What the parser holds back, or has taken for a part of a call."""

    def feed(self, token: int) -> list[Text | ToolCall]:
        plain = self._plain.feed(token)
        if self._parser is None:
            return plain
        self._unshown += (piece := text_in(plain))
        try:
            return self._events(self._parser.feed([token]), piece, self._plain.hidden(token))
        except Exception:
            # A model can write anything, and each kind of field fails in its own way.
            return self._fall_back()

    def finish(self, is_cut: bool) -> list[Text | ToolCall]:
        plain = self._plain.finish()
        if self._parser is None:
            return plain
        self._unshown += text_in(plain)
        # Half of a call may well parse, with half of its arguments.
        if not self._is_in_call or (self._may_end_open and not is_cut):
            with suppress(Exception):
                return self._events(self._parser.finalize()[1])
        return self._fall_back()

    def _fall_back(self) -> list[Text | ToolCall]:
        self._parser, self.part = None, "content"
        return [Text(self._strippers.get("content", str)(self._unshown + ".")[:-1])]

    def _events(
        self, regions: list[dict[str, Any]], piece: str = "", hidden: str = ""
    ) -> list[Text | ToolCall]:
        """`piece` is the last token's text, and `hidden` is that of a special one."""
        events: list[Text | ToolCall] = []
        unshown = self._unshown
        for region in regions:
            kind, field = region["type"], region["field"]
            self._is_in_call = field == "tool_calls" and kind != "region_close"
            self.part = "markup"
            if kind == "region_chunk" and field in _TEXT_FIELDS:
                self.part = "content" if field == "content" else "reasoning"
                text = region["text"].removesuffix(hidden)
                events.append(Text(self._strippers[field](text), field != "content"))
                unshown = unshown.partition(text)[2] if text else unshown
            elif kind == "region_close" and field != "content":
                unshown = "" if region is regions[-1] else piece
                if field == "tool_calls":
                    calls = region["value"]
                    events += map(_call_of, calls if isinstance(calls, list) else [calls])
        self._unshown = unshown
        return events
