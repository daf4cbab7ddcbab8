"""Keeps an answer within a grammar, through llguidance."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

# As `json.dumps` writes it. With free white space, a model can go on for ever.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Constraint:
    """It covers the whole answer. An ending token is allowed only where the grammar may end."""

    kind: Literal["json_schema", "regex", "lark"]
    source: str | dict[str, Any]
    """In Lark, `<[7]>` is the token with the id 7, and `%json {...}` is a schema."""


class Matcher:
    """One answer's place in a grammar."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def copy(self) -> "Matcher":
        return Matcher(self._inner.deep_copy())

    def allowed(self) -> Tensor:
        """On the host, a boolean for each token."""
        bits = np.frombuffer(self._inner.compute_bitmask(), np.uint8)
        self._check()
        return torch.from_numpy(np.unpackbits(bits, bitorder="little").view(np.bool_))

    def take(self, token: int) -> None:
        self._inner.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._inner.is_error():
            # What follows is the parser's state, and the whole grammar.
            cause = self._inner.get_error().partition("<state>")[0].strip()
            raise ValueError(f"The schema or grammar cannot be enforced: {cause:.400}")


class _Spelling:
    """For a tokenizer of a kind that llguidance does not read: each token's text, as decoded."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, ending: int) -> None:
        decode, ids = tokenizer.backend_tokenizer.decode, range(len(tokenizer))
        # After a word, since a text's first space may be dropped.
        word = next(each for each in ids if decode([each]).isalnum())
        texts = (decode([word, each], False).removeprefix(decode([word])) for each in ids)
        self.tokens = [text.encode() * ("\ufffd" not in text) for text in texts]
        added = tokenizer.added_tokens_decoder.items()
        self.special_token_ids = [i for i, each in added if each.special or each.content[0] == "<"]
        self.eos_token_id = ending

    def __call__(self, text: bytes) -> list[int]:
        """The longest token first. llguidance asks only for text that a grammar forces."""
        plain = (i for i in range(len(self.tokens)) if i not in self.special_token_ids)
        found = {self.tokens[i]: i for i in plain if self.tokens[i] in text}
        ids = []
        while start := max(filter(text.startswith, found), key=len, default=b""):
            ids.append(found[start])
            text = text[len(start) :]
        return ids


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, endings: Sequence[int]) -> None:
        self._tokenizer, self._endings = tokenizer, list(endings)
        self._size, self._lock = max(vocabulary, len(tokenizer)), threading.Lock()

    @cached_property
    def _tokens(self) -> Any:
        """It takes a second, and tens of megabytes."""
        import llguidance.hf

        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, self._size, self._endings)
        except ValueError:
            spelling = _Spelling(self._tokenizer, self._endings[0])
            spelling.tokens += [b""] * (self._size - len(spelling.tokens))
            wrapper = llguidance.TokenizerWrapper(spelling)
            return llguidance.LLTokenizer(wrapper, self._size, self._endings)

    def matcher(self, constraint: Constraint) -> Matcher:
        """Raises `ValueError` unless all of it can be enforced."""
        if find_spec("llguidance") is None:
            raise ValueError("A schema or a grammar needs llguidance. Run: pip install llguidance")
        if not self._endings:
            raise ValueError("The model has no ending token, with which to end a grammar.")
        from llguidance import LLMatcher

        source: Any = constraint.source
        if constraint.kind == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(source, _JSON_STYLE)
        elif constraint.kind == "regex":
            grammar = LLMatcher.grammar_from_regex(source)
        else:
            grammar = LLMatcher.grammar_from_lark(source)
        with self._lock:
            tokens = self._tokens
        matcher = Matcher(LLMatcher(tokens, grammar, log_level=0))
        # Some faults show only in the first mask.
        matcher.copy().allowed()
        return matcher
