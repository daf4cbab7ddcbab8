"""Turns an answer's tokens into events, one token at a time."""

import json
from collections.abc import Iterator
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
    name, arguments = parsed["function"]["name"], parsed["function"].get("arguments", {})
    if not isinstance(name, str):
        raise TypeError("A tool's name is a string.")
    is_json = isinstance(arguments, str)
    return ToolCall(name, arguments if is_json else json.dumps(arguments, ensure_ascii=False))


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
        self._unshown: list[int] = []

    def feed(self, token: int) -> list[Text | ToolCall]:
        if self._parser is None:
            return self._plain.feed(token)
        self._unshown.append(token)
        try:
            return list(self._events(self._parser.feed([token])))
        except Exception:
            # A model can write anything, and each kind of field fails in its own way.
            return self._fall_back()

    def finish(self, is_cut: bool) -> list[Text | ToolCall]:
        if self._parser is None:
            return self._plain.finish()
        # Half of a call may well parse, with half of its arguments.
        if not (is_cut and self._is_in_call):
            with suppress(Exception):
                return list(self._events(self._parser.finalize()[1]))
        return self._fall_back() + self._plain.finish()

    def _fall_back(self) -> list[Text | ToolCall]:
        self._parser = None
        return [event for token in self._unshown for event in self._plain.feed(token)]

    def _events(self, regions: list[dict[str, Any]]) -> Iterator[Text | ToolCall]:
        for region in regions:
            kind, field = region["type"], region["field"]
            self._is_in_call = field == "tool_calls" and kind != "region_close"
            if kind == "region_chunk" and field in _TEXT_FIELDS:
                yield Text(self._strippers[field](region["text"]), field != "content")
            elif kind == "region_close" and field == "tool_calls":
                calls = region["value"]
                yield from map(_call_of, calls if isinstance(calls, list) else [calls])
        if regions and not self._is_in_call:
            self._unshown = []
