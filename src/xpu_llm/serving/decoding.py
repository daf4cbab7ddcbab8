"""Turns an answer's tokens into events, one token at a time."""

import re
from itertools import chain
from typing import Any, Literal, Protocol

from tokenizers.decoders import DecodeStream
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .events import Text, ToolCall

# A `DecodeStream` decodes all that waits again for each token, and invalid UTF-8 waits for ever.
_MOST_WAITING = 64
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}

Part = Literal["content", "reasoning", "markup"]


class Decoder(Protocol):
    part: Part
    """What the last token belongs to. What passes for content may yet turn out to be a call."""
    has_ended: bool
    """The model has handed over to a tool."""

    def feed(self, token: int) -> list[Text | ToolCall]: ...
    def finish(self, is_cut: bool) -> list[Text | ToolCall]: ...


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
        self._bytes: dict[int, bytes] = {}

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            decode, name = self.backend.decode, self.backend.id_to_token(token) or ""
            text = decode([*self.lead_in, token], False)[len(decode(self.lead_in)) :]
            if re.fullmatch("<0x[0-9A-F]{2}>", name):
                self._bytes[token] = bytes.fromhex(name[3:5])
            elif "\ufffd" in text and _BYTE_OF.keys() >= set(name):
                self._bytes[token] = bytes(map(_BYTE_OF.__getitem__, name))
            else:
                self._bytes[token] = text.encode()
        return self._bytes[token]


class Detokenizer:
    """For an answer that is all text."""

    part: Part = "content"
    has_ended = False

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


def text_in(events: list[Any], is_reasoning: bool = False) -> str:
    return "".join(e.text for e in events if isinstance(e, Text) and e.is_reasoning == is_reasoning)


class Stripper:
    """Strips a text that comes in pieces, but for the indent of its first line."""

    def __init__(self, continues: bool = False) -> None:
        self._has_begun, self._spaces = continues, ""

    def __call__(self, piece: str) -> str:
        whole = self._spaces + piece
        text = whole.rstrip()
        self._spaces = whole[len(text) :]
        if text and not self._has_begun:
            self._has_begun, words = True, text.lstrip()
            indent = text[: -len(words)].rpartition("\n")[2]
            return indent + words if indent != " " else words
        return text
