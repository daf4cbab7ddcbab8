"""Tells a marker that a model writes as a token from text that only spells it."""

import re
from collections.abc import Collection
from typing import Any

_PUNCTUATION = re.compile(r"[^\w\s▁]")
_FIRST_SURROGATE = 0xD800


class Markers:
    """In marked text, each added token of the markers is a lone surrogate, which no text holds."""

    def __init__(self, tokenizer: Any, markers: Collection[str]) -> None:
        added = {
            index: token
            for index, token in tokenizer.added_tokens_decoder.items()
            if len(token.content) > 2
            and _PUNCTUATION.search(token.content)
            and any(token.content in each for each in markers)
        }
        self.letters = {index: chr(_FIRST_SURROGATE + n) for n, index in enumerate(added)}
        self.tokens = {letter: index for index, letter in self.letters.items()}
        self._spellings = {ord(self.letters[i]): each.content for i, each in added.items()}
        hidden = [ord(self.letters[i]) for i, each in added.items() if each.special]
        self._shown = self._spellings | dict.fromkeys(hidden, "")

    def marked(self, text: str) -> str:
        for letter, spelling in sorted(self._spellings.items(), key=lambda each: -len(each[1])):
            text = text.replace(spelling, chr(letter))
        return text

    def pattern(self, marker: str) -> str:
        """Templates of one style differ in their line breaks, so those match any space or none."""
        return r"\s*".join(map(re.escape, self.marked(marker).split("\n")))

    def shown(self, text: str) -> str:
        """As a client gets it, which is without special tokens."""
        return text.translate(self._shown)

    def spelled(self, value: Any) -> Any:
        """For JSON data."""
        if isinstance(value, str):
            return value.translate(self._spellings)
        if isinstance(value, dict):
            return {self.spelled(key): self.spelled(each) for key, each in value.items()}
        return list(map(self.spelled, value)) if isinstance(value, list) else value
