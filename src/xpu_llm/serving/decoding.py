"""Turns an answer's tokens into events, one token at a time."""

import json
from contextlib import suppress
from itertools import chain
from typing import Any

from tokenizers.decoders import DecodeStream

from .events import Text, ToolCall
from .response_templates import Template

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "thinking")
# A `DecodeStream` decodes all that waits again for each token, and invalid UTF-8 waits for ever.
_MOST_WAITING = 64


class Vocabulary:
    """What the answers of one tokenizer share."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(
                f"A {type(tokenizer).__name__} cannot stream. Name a fast one with --tokenizer."
            )
        self.backend = tokenizer.backend_tokenizer
        self.special = {i for i, each in tokenizer.added_tokens_decoder.items() if each.special}
        tokens = chain(tokenizer.encode("a", add_special_tokens=False), range(len(tokenizer)))
        self.lead_in = next(([i] for i in tokens if self.backend.decode([i]).isalnum()), [])
        """A token to decode after, since SentencePiece drops a text's first space. A prompt's own
        end would not always do: it may be special, or a part of a character."""


class Detokenizer:
    """For an answer that is all text."""

    def __init__(self, vocabulary: Vocabulary, continues: bool) -> None:
        """`continues`: the text goes on from another, so its first space is part of it."""
        self._vocabulary, self._before = vocabulary, vocabulary.lead_in if continues else []
        self._stream = DecodeStream(self._before)
        self._waiting: list[int] = []

    def feed(self, token: int) -> list[Text | ToolCall]:
        if token in self._vocabulary.special:
            return []
        self._waiting.append(token)
        try:
            text = self._stream.step(self._vocabulary.backend, token)
        except Exception:
            # It has no class for this: a stray byte has spoilt the characters before it.
            return self.finish()
        if text is None:
            return self.finish() if len(self._waiting) >= _MOST_WAITING else []
        self._before, self._waiting = self._vocabulary.lead_in, []
        return [Text(text)]

    def hidden(self, token: int) -> str:
        vocabulary = self._vocabulary
        return vocabulary.backend.id_to_token(token) if token in vocabulary.special else ""

    def finish(self, is_cut: bool = False) -> list[Text | ToolCall]:
        decode = self._vocabulary.backend.decode
        text = decode(self._before + self._waiting)[len(decode(self._before)) :]
        self._stream, self._waiting = DecodeStream(self._before), []
        return [Text(text)]


class _Stripper:
    """`str.strip` for a text that comes in pieces."""

    def __init__(self) -> None:
        self._spaces: list[str] | None = None

    def __call__(self, piece: str) -> str:
        if not (text := piece.rstrip()):
            if self._spaces is not None:
                self._spaces.append(piece)
            return ""
        before, self._spaces = self._spaces, [piece[len(text) :]]
        return text.lstrip() if before is None else "".join(before) + text


def _call_of(parsed: dict[str, Any]) -> ToolCall:
    function = parsed["function"]
    # Arguments under another key must not pass for none.
    arguments = function["arguments"] if len(function) > 1 else {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(function["name"], str) or not isinstance(arguments, dict):
        raise TypeError("A call has a name and an object of arguments.")
    return ToolCall(function["name"], json.dumps(arguments, ensure_ascii=False))


class Parser:
    """For an answer with reasoning or tool calls. From a broken call on, the answer is text."""

    def __init__(
        self, tokenizer: Any, template: Template, prompt: list[int], tools: Any, plain: Detokenizer
    ) -> None:
        self._parser = tokenizer.get_response_parser(
            template, prefix=prompt, tools=tools, token_ids=True
        )
        # As the parser does for a whole answer, and not for its pieces.
        self._strippers = {
            name: _Stripper() if field.get("content_args", {}).get("strip", True) else str
            for name, field in template["fields"].items()
        }
        self._plain, self._is_in_call = plain, False
        # Half of a JSON object does not parse, where half of a list of tags does.
        self._may_end_open = template["fields"].get("tool_calls", {}).get("content") == "json"
        self._unshown = ""
        """What the parser holds back, or has taken for a part of a call."""

    def feed(self, token: int) -> list[Text | ToolCall]:
        plain = self._plain.feed(token)
        if self._parser is None:
            return plain
        self._unshown += (piece := _text_of(plain))
        try:
            return self._events(self._parser.feed([token]), piece, self._plain.hidden(token))
        except Exception:
            # A model can write anything, and each kind of field fails in its own way.
            return self._fall_back()

    def finish(self, is_cut: bool) -> list[Text | ToolCall]:
        plain = self._plain.finish()
        if self._parser is None:
            return plain
        self._unshown += _text_of(plain)
        # Half of a call may well parse, with half of its arguments.
        if not self._is_in_call or (self._may_end_open and not is_cut):
            with suppress(Exception):
                return self._events(self._parser.finalize()[1])
        return self._fall_back()

    def _fall_back(self) -> list[Text | ToolCall]:
        self._parser = None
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
            if kind == "region_chunk" and field in _TEXT_FIELDS:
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


def _text_of(events: list[Any]) -> str:
    return "".join(each.text for each in events)
