"""Tells the control tokens that a chat template writes from those that a message only spells.

A message's are escaped before the template sees them. The template's own are then renamed, and a
tokenizer that knows them only by those names reads the prompt, with the escapes undone.
Transformers' `sanitize_control_tokens` passes over the keys of a tool's arguments, and would also
hide an assistant's reasoning from the template.
"""

import re
import secrets
from collections.abc import Collection
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

_PUNCTUATION = re.compile(r"[^\w\s▁]")
# Some templates put these together from a message's role.
_ROLE_TOKENS = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool", "observation")]
_NOTHING = "(?!)"


def _any_of(words: Collection[str], or_cut_short: bool = False) -> str:
    """A pattern in the shape of a trie, since a vocabulary can have thousands of control tokens."""

    def rest(words: list[str], may_end: bool) -> str:
        branches = [
            re.escape(head)
            + rest([each[1:] for each in group], may_end or (or_cut_short and not head.isalnum()))
            for head, group in groupby(filter(None, words), lambda each: each[0])
        ]
        branches += [""] if "" in words else [r"\s*\Z"] if may_end else []
        return f"(?:{'|'.join(branches)})"

    return rest(sorted(words), False) if words else _NOTHING


class ControlTokens:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        # Added tokens also hold words and runs of spaces, which are ordinary text.
        added = {
            index: token
            for index, token in tokenizer.added_tokens_decoder.items()
            if _PUNCTUATION.search(token.content)
        }
        special = {token.content for token in added.values() if token.special}
        self._ids = {
            token.content: index
            for index, token in added.items()
            if token.special or token.content in template or token.content in _ROLE_TOKENS
        }
        self._whole = re.compile(_any_of(self._ids))
        # A token's start at the end of one string could meet its rest in the next.
        self._starts = {
            only_special: re.compile(f"(?={_any_of(words, or_cut_short=True)}).", re.DOTALL)
            for only_special, words in ((True, special), (False, self._ids))
        }
        # Digits, which come through a template's `tojson`, `trim` and `upper` as they are.
        self._secret = f"{secrets.randbelow(10**24):024}"

    def escaped(self, value: Any, only_special: bool = False) -> Any:
        """A copy of JSON data in which no string spells a control token."""
        if isinstance(value, str):
            starts = self._starts[only_special]
            return starts.sub(lambda start: f"{self._secret}{ord(start[0]):07}", value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list) else value

    def unescaped(self, text: str) -> str:
        return re.sub(rf"{self._secret}(\d{{7}})", lambda escape: chr(int(escape[1])), text)

    def _alias(self, token: str) -> str:
        return f"\ufdd0{self._ids[token]}\ufdd1{self._secret}\ufdd0"

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[Any, int]]:
        """The tokenizer with its control tokens renamed, and the true id of each added token."""
        if not isinstance(own := getattr(self._tokenizer, "backend_tokenizer", None), Tokenizer):
            raise ValueError(
                f"A message spells a special token, which a {type(self._tokenizer).__name__} "
                "cannot read as text. Remove it, or name a fast tokenizer with --tokenizer."
            )
        aliased, true_ids = Tokenizer(own.model), {}
        aliased.normalizer, aliased.pre_tokenizer = own.normalizer, own.pre_tokenizer
        tokens = own.get_added_tokens_decoder()
        for index, token in tokens.items():
            if token.content in self._ids:
                sides = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                tokens[index] = AddedToken(self._alias(token.content), normalized=False, **sides)
        aliased.add_tokens(list(tokens.values()))
        for index, token in tokens.items():
            true_ids[aliased.token_to_id(token.content)] = index
        return aliased, true_ids

    def encode(self, rendered: str) -> list[int]:
        """`rendered` is what the template has made of `escaped` messages."""
        text = self.unescaped(rendered)
        if self._whole.findall(text) == self._whole.findall(rendered):
            return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        aliased, true_ids = self._aliased
        text = self.unescaped(self._whole.sub(lambda token: self._alias(token[0]), rendered))
        spellings = {index: token for token, index in self._ids.items()}
        spellings.pop(self._tokenizer.unk_token_id, None)
        ids = []
        for index in aliased.encode(text, add_special_tokens=False).ids:
            if index in true_ids or index not in spellings:
                ids.append(true_ids.get(index, index))
            else:
                # The vocabulary proper has the token too, and its merges have led to it.
                ids += [
                    each.id
                    for letter in spellings[index]
                    for each in aliased.model.tokenize(letter)
                ]
        return ids
