"""Prints the tokens of `generate` as they come."""

import sys
import time
from collections.abc import Collection
from typing import Any

from torch import Tensor

from .terminal import takes_escapes
from .wrapping import Wrapper

_CONTEXT_TOKENS = 4


class Printer:
    """Transformers' own streamer waits for whole words, and keeps no times."""

    def __init__(self, tokenizer: Any, endings: Collection[int], continues: bool) -> None:
        """`continues`: the text goes on from the prompt's, so its first space is part of it."""
        self._tokenizer, self._endings, self._continues = tokenizer, endings, continues
        self._wrapper = Wrapper() if takes_escapes(sys.stdout) else None
        self.text = ""
        self.times: list[float] = []
        """When the prompt came, and then each token."""
        # A token's text can depend on those before it, so it is decoded with them.
        self._shown: list[int] = []
        self._waiting: list[int] = []

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _print(self, is_last: bool) -> None:
        new = self._decode(self._shown + self._waiting)[len(self._decode(self._shown)) :]
        # A character can take several tokens.
        if new and (is_last or not new.endswith("\ufffd")):
            self._shown, self._waiting = self._waiting, []
            self.text += new
            print(self._wrapper(new) if self._wrapper else new, end="", flush=True)

    def put(self, tokens: Tensor) -> None:
        ids = tokens.flatten().tolist()
        if self.times:
            self._waiting += [each for each in ids if each not in self._endings]
            self._print(is_last=False)
        elif self._continues:
            self._shown = ids[-_CONTEXT_TOKENS:]
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self._print(is_last=True)
        if not self.text.endswith("\n"):
            print(flush=True)
