"""Prints the tokens of `generate` as they come."""

import sys
import time
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from .terminal import Wrapper, terminal_of


def _backend_of(tokenizer: Any) -> Tokenizer:
    """`DecodeStream` takes no tokenizer that is written in Python, so one gets a stand-in."""
    if isinstance(own := getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
        return own

    def decode(tokens: list[str]) -> list[str]:
        ids = list(map(int, tokens))
        return [tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)]

    stand_in = Tokenizer(models.WordLevel({str(index): index for index in range(len(tokenizer))}))
    stand_in.decoder = decoders.Decoder.custom(SimpleNamespace(decode_chain=decode))
    return stand_in


class Printer:
    """Transformers' own streamer waits for whole words, and keeps no times."""

    def __init__(self, tokenizer: Any, endings: Collection[int], continues: bool) -> None:
        """`continues`: the text goes on from the prompt's, so its first space is part of it."""
        self._backend, self._endings = _backend_of(tokenizer), endings
        terminal = terminal_of(sys.stdout)
        self._wrap = Wrapper(terminal) if terminal else str
        # Decoders drop the space that starts a text, and keep one that follows a word.
        self._word = tokenizer("a", add_special_tokens=False).input_ids
        self._stream = decoders.DecodeStream(self._word * continues, skip_special_tokens=True)
        self._pending: list[int] = []
        self._is_prompt = True
        self.text = ""
        self.times = [time.perf_counter()]
        """When the answer was asked for, and then when each token came."""

    def _print(self, piece: str) -> None:
        self.text, self._pending = self.text + piece, []
        print(self._wrap(piece), end="", flush=True)

    def _step(self, token: int) -> str | None:
        self._pending.append(token)
        try:
            return self._stream.step(self._backend, token)
        except Exception:
            # It has no class of its own: a stray byte has spoilt the printed bytes before it.
            self._stream = decoders.DecodeStream(self._word, skip_special_tokens=True)
            return self._stream.step(self._backend, self._pending)

    def put(self, tokens: Tensor) -> None:
        if self._is_prompt:
            self._is_prompt = False
            return
        for token in tokens.flatten().tolist():
            if token not in self._endings and (piece := self._step(token)):
                self._print(piece)
        self.times.append(time.perf_counter())

    def end(self) -> None:
        # The stream holds back what ends in half a character.
        self._print(self._backend.decode(self._pending))
        if not self.text.endswith("\n"):
            print(flush=True)
