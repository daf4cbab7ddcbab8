"""Builds the tokenizer that a GGUF file describes.

Transformers' converters differ between versions, and split text like GPT-2 where they do not know
a file's rule, which gives other ids than the model was trained on.
"""

import math
import re
import warnings
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, normalizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from . import algorithms
from .endings import ENDING_ROLES, HARMONY_MARKERS, INFILL_MARKERS, ending_texts, false_endings
from .header import Header, damaged, unsupported
from .splitting import BY_ARCHITECTURE, SPLITTINGS

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_REMEDY = "Pass with_tokenizer=False, and load the original model's with AutoTokenizer"
# Deriving merges takes time with the square of a token's length.
_LONGEST_TOKEN = 1 << 12
# Ollama's Gemma 3 has a token for pictures, which needs no embedding.
_MOST_SPARE_TOKENS = 8
_NO_TOKEN = (-1, 2**32 - 1)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_MATCHED_WHOLE = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# The kinds that we read, and the ids that their oldest files leave out.
_USUAL_IDS = {
    "gpt2": {},
    "gemma4": {},
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "seperator": 102},
}
# Special tokens in roles that we have no use for, and keys of other kinds of tokenizer.
_IDLE = re.compile(
    r"\w+_token_ids?|add_\w+_token|token_type_count|merges|scores|precompiled_charsmap|clean_spaces"
    r"|remove_extra_whitespaces|add_space_prefix|normalizer\.nfc|metaspace\.prepend_scheme"
    r"|suppress_tokens|dna_auto_tags"
)
_BERT_KEYS = ("normalizer.lowercase", "normalizer.strip_accents")


class Vocabulary:
    def __init__(self, header: Header, size: int | None = None) -> None:
        """`size` is the number of the model's embeddings."""
        self._header = header
        self.kind: str = self._get("model", str, "none")
        self._pre: str = self._get("pre", str, "") or "default"
        self._tokens: list[str] = header.list_of(_KEY + "tokens", str, [])
        self._size = len(self._tokens) if size is None else size
        self._types = self._for_each_token("token_type", int, TokenType.NORMAL)
        self._drop_spare_tokens()
        self._ids = {token: index for index, token in enumerate(self._tokens)}
        self._settle_kind()
        # Converters often miss their type, and a chat template's markers would fall into pieces.
        markers = [self._by_text(role) for role in INFILL_MARKERS]
        markers += map(self._ids.get, [*ending_texts(self._ids, self._pre), *HARMONY_MARKERS])
        for index in markers:
            if index is not None:
                self._types[index] = TokenType.CONTROL
        if "</s>" in false_endings(self._ids) & self._ids.keys():
            self._types[self._ids["</s>"]] = TokenType.NORMAL

    @property
    def is_absent(self) -> bool:
        return self.kind in ("none", "no_vocab")

    def _get(self, key: str, kind: type, default: Any) -> Any:
        return self._header.get(_KEY + key, kind, default)

    def _for_each_token(self, key: str, kind: type, default: Any) -> list[Any]:
        count = len(self._header.values.get(_KEY + "tokens", ()))
        values = self._header.list_of(_KEY + key, kind, [default] * count)
        if len(values) != count:
            raise damaged(self._header.path, f"its {_KEY}{key} has not one value for each token")
        return values[: len(self._tokens)]

    def _drop_spare_tokens(self) -> None:
        """Ordinary text must not turn into a token that has no embedding."""
        count, size = len(self._tokens), self._size
        if count > size + _MOST_SPARE_TOKENS:
            raise damaged(self._header.path, f"it has {count} tokens, and {size} embeddings")
        if any(kind not in _MATCHED_WHOLE for kind in self._types[size:]):
            self._tokens, self._types = self._tokens[:size], self._types[:size]

    def _settle_kind(self) -> None:
        # Ollama calls Gemma 4's kind "llama".
        is_gemma4 = self._pre == "gemma4" and _KEY + "merges" in self._header.values
        if self.kind == "gemma4" or (is_gemma4 and self.kind == "llama"):
            self.kind = self._pre = "gemma4"
        if self.kind == "gpt2" and self._pre == "default":
            own = str(self._header.values.get("general.architecture"))
            known = (pre for start, pre in BY_ARCHITECTURE.items() if own.startswith(start))
            self._pre = next(known, "default")

    def id_of(self, role: str) -> int | None:
        key, count = f"{_ROLES.get(role, role)}_token_id", len(self._tokens) or self._size
        if self._get(key, int, None) in _NO_TOKEN:
            return None
        usual = _USUAL_IDS.get(self.kind, {}).get(role)
        return self._header.number(_KEY + key, int, 0, count - 1, usual)

    def ids_in(self, key: str) -> list[int]:
        ids: list[int] = self._header.list_of(_KEY + key, int, [])
        if not all(0 <= each < self._size for each in ids):
            raise damaged(self._header.path, f"its {_KEY}{key} lists a token that it lacks")
        return ids

    def _by_text(self, role: str) -> int | None:
        texts = INFILL_MARKERS.get(role, "").split() if self.id_of(role) is None else []
        return next((self._ids[text] for text in texts if text in self._ids), None)

    def marker_id(self, text: str) -> int | None:
        """The token that `text` always becomes, if there is one."""
        index = self._ids.get(text)
        return index if index is not None and self._types[index] in _MATCHED_WHOLE else None

    def ending_ids(self) -> list[int]:
        texts = [self._ids[text] for text in ending_texts(self._ids, self._pre)]
        texts += [each for each in map(self._by_text, ENDING_ROLES) if each is not None]
        # Ollama's converter writes the list.
        found = [*map(self.id_of, ENDING_ROLES), *self.ids_in("eos_token_ids"), *sorted(texts)]
        false = [self._ids.get(text) for text in false_endings(self._ids)]
        return [each for each in dict.fromkeys(found) if each is not None and each not in false]

    def check(self) -> None:
        """Raise for a tokenizer that we cannot build."""
        header = self._header
        if self.kind not in _USUAL_IDS:
            raise unsupported(header.path, f"its tokenizer model is {self.kind!r:.40}", _REMEDY)
        if not self._tokens:
            raise damaged(header.path, f"it lacks {_KEY}tokens")
        if self._has_merges and self._pre not in SPLITTINGS:
            raise unsupported(header.path, f"its pre-tokenizer is {self._pre!r:.40}", _REMEDY)
        is_byte_level = self._has_merges and SPLITTINGS[self._pre].is_byte_level
        if is_byte_level and self._get("add_space_prefix", bool, False):
            raise unsupported(header.path, "its byte-level tokenizer adds a space", _REMEDY)
        for key in sorted(header.unread):
            name = key.removeprefix(_KEY)
            is_known = _IDLE.fullmatch(name) or (self.kind == "bert" and name in _BERT_KEYS)
            if name != key and not is_known and header.values[key]:
                cause = f"it sets {key!r} to {header.values[key]!r:.40}"
                raise unsupported(header.path, cause, _REMEDY)

    @property
    def _has_merges(self) -> bool:
        return self.kind in ("gpt2", "gemma4")

    def _merges(self) -> algorithms.Merges:
        ids, merges = self._ids, []
        for merge in self._header.list_of(_KEY + "merges", str):
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                raise damaged(self._header.path, f"its merge {merge!r:.40} has no token")
            merges.append((left, right))
        return merges

    def _scores(self) -> list[float]:
        listed = self._get("scores", list, None) or [0.0]
        scores = self._for_each_token("scores", int if type(listed[0]) is int else float, 0.0)
        if any(map(math.isnan, scores)) or max(map(len, self._tokens)) > _LONGEST_TOKEN:
            raise damaged(self._header.path, "a token is absurdly long, or has no score")
        return scores

    def _set_merges(self, backend: Tokenizer, whole: list[str]) -> None:
        rule = SPLITTINGS[self._pre]
        if self._pre == "default":
            warnings.warn(
                f"{self._header.path} does not say how its tokenizer splits text. llama.cpp's "
                "default rule is used, which may not be the one that the model was trained with. "
                "Prefer a newer conversion, or the original model's tokenizer.",
                stacklevel=2,
            )
        if rule.is_byte_level:
            algorithms.byte_level(backend, self._ids, self._merges(), rule, whole)
        else:
            starts_spaced = self._get("metaspace.prepend_scheme", str, "never") != "never"
            algorithms.merged_characters(backend, self._ids, self._merges(), rule, starts_spaced)

    def _set_algorithm(self, backend: Tokenizer, whole: list[str]) -> None:
        if self._has_merges:
            self._set_merges(backend, whole)
        elif self.kind == "llama":
            options = self._token_of("unk"), self._get("add_space_prefix", bool, True)
            algorithms.sentencepiece(backend, self._ids, self._scores(), *options)
        elif self.kind == "t5":
            table = self._header.list_of(_KEY + "precompiled_charsmap", int, [])
            algorithms.unigram(
                backend,
                list(zip(self._tokens, self._scores(), strict=True)),
                self.id_of("unk"),
                bytes(each % 256 for each in table),
                self._get("add_space_prefix", bool, False),
                self._get("remove_extra_whitespaces", bool, False),
            )
        else:
            ids = {
                token if token in whole else algorithms.as_wordpiece(token): index
                for token, index in self._ids.items()
            }
            lowercase = self._get(_BERT_KEYS[0], bool, True)
            strips = self._get(_BERT_KEYS[1], bool, lowercase)
            algorithms.wordpiece(backend, ids, self._token_of("unk"), lowercase, strips)
        if self._get("normalizer.nfc", bool, self._has_merges and SPLITTINGS[self._pre].composes):
            nfc, rest = normalizers.NFC(), backend.normalizer
            backend.normalizer = nfc if rest is None else normalizers.Sequence([nfc, rest])

    def _token_of(self, role: str) -> str | None:
        index = self.id_of(role)
        if index is not None and index >= len(self._tokens):
            raise damaged(self._header.path, f"it has no {role} token")
        return None if index is None else self._tokens[index]

    def _whole_tokens(self, architecture: str) -> list[AddedToken]:
        # Phi-3's chat markers swallow the whitespace that follows them, which no key records.
        is_phi3 = architecture in ("phi3", "phimoe") and self.kind == "llama"
        return [
            AddedToken(
                token,
                normalized=False,
                special=kind != TokenType.USER_DEFINED,
                lstrip=self.kind == "t5" and token == "<mask>",
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self._tokens, self._types, strict=True)
            if kind in _MATCHED_WHOLE
        ]

    def _adds(self, role: str) -> bool:
        # Gemma 4's first files deny that it needs a BOS token.
        if self.kind == "bert" or (role, self._pre) == ("bos", "gemma4"):
            return True
        starts = SPLITTINGS[self._pre].adds_bos if self._has_merges else self.kind == "llama"
        return self._get(f"add_{role}_token", bool, starts if role == "bos" else self.kind == "t5")

    def _chat_template(self) -> str | dict[str, str] | None:
        header = self._header
        default = header.get(_TEMPLATE, str, None)
        named = {
            key.removeprefix(f"{_TEMPLATE}."): header.get(key, str)
            for key in header.values
            if key.startswith(f"{_TEMPLATE}.")
        }
        return named | ({"default": default} if default else {}) if named else default

    def tokenizer(self, architecture: str, context: int) -> Any:
        self.check()
        # It is filled afterwards, because Transformers would copy it by way of JSON.
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(BPE()),
            chat_template=self._chat_template(),
            model_max_length=context,
            model_input_names=["input_ids", "attention_mask"],
            clean_up_tokenization_spaces=False,
        )
        backend, whole = tokenizer.backend_tokenizer, self._whole_tokens(architecture)
        self._set_algorithm(backend, [each.content for each in whole])
        backend.add_tokens(whole)
        special = {role: self._token_of(role) for role in _ROLES}
        if self.kind == "bert":
            special["eos"] = self._token_of("seperator")
        # Loading a saved tokenizer does the same.
        backend.add_special_tokens([t for t in special.values() if t and self.marker_id(t) is None])
        options: dict[str, Any] = {f"{role}_token": token for role, token in special.items()}
        for role in ("bos", "eos"):
            options[f"add_{role}_token"] = self._adds(role) and special[role] is not None
        for name, value in options.items():
            setattr(tokenizer, name, value)
        tokenizer.init_kwargs |= options
        return tokenizer
