"""Prints the tokens of `generate` as they come."""

import sys
import time
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any

from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from .reasoning import Part, Splitter
from .terminal import Aside, Wrapper, say, terminal_of

# The most that a marker at the end of a prompt takes, with the space after it.
_MARKER_TOKENS = 16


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
        """`continues`: the text goes on from the prompt's, so it is printed just as it is."""
        self._continues, self._splitter, self._aside = continues, Splitter(""), Aside()
        added = tokenizer.added_tokens_decoder.items()
        self._special = {index: token.content for index, token in added if token.special}
        self._decode = tokenizer.decode
        self._backend, self._endings = _backend_of(tokenizer), endings
        terminal = terminal_of(sys.stdout)
        self._wrap = Wrapper(terminal) if terminal else str
        # Decoders drop the space that starts a text, and keep one that follows a word.
        self._word = tokenizer("a", add_special_tokens=False).input_ids
        self._stream = decoders.DecodeStream(self._word * continues, skip_special_tokens=True)
        self._pending: list[int] = []
        self._is_prompt = True
        self.text = self.reasoning = ""
        self._is_reasoning = False
        self.times = [time.perf_counter()]
        """When the answer was asked for, and then when each token came."""

    def _print(self, piece: str) -> None:
        self._pending = []
        self._show([(False, piece)] if self._continues else self._splitter.feed(piece))

    def _show(self, parts: Iterable[Part]) -> None:
        """Reasoning goes to stderr, so that a script gets only the answer."""
        for is_reasoning, text in parts:
            if is_reasoning != self._is_reasoning:
                say("Thinking..." if is_reasoning else "\n...done thinking.\n")
                self._is_reasoning = is_reasoning
            if is_reasoning:
                self.reasoning += text
                self._aside.write(text)
            else:
                self.text += text
                print(self._wrap(text), end="", flush=True)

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
            self._splitter = Splitter(self._decode(tokens.flatten()[-_MARKER_TOKENS:].tolist()))
            return
        for token in tokens.flatten().tolist():
            if token in self._endings:
                continue
            if (special := self._special.get(token)) is None:
                if piece := self._step(token):
                    self._print(piece)
            elif not self._continues and self._splitter.looks_for(special):
                self._show(self._splitter.feed(special))
        self.times.append(time.perf_counter())

    def end(self) -> None:
        # The stream holds back what ends in half a character.
        self._print(self._backend.decode(self._pending))
        if not self._continues:
            self._show(self._splitter.finish())
        if self._is_reasoning:
            self._aside.write("\n")
        if not self.text.endswith("\n"):
            print(flush=True)
