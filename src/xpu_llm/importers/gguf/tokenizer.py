"""Builds the tokenizer that a GGUF file describes.

Transformers' converters differ between versions, and split text like GPT-2 where they do not know
a file's rule, which gives other ids than the model was trained on.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from .endings import INFILL_ENDINGS, ending_texts
from .header import Header, damaged, unsupported

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_REMEDY = "Pass with_tokenizer=False, and load the original model's with AutoTokenizer"
_SPACE = "\u2581"
# Deriving merges takes time with the square of a token's length.
_LONGEST_TOKEN = 1 << 12
_NO_TOKEN = (-1, 2**32 - 1)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_MATCHED_WHOLE = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# Special tokens in roles that we have no use for, and keys of other kinds of tokenizer.
_IDLE = re.compile(
    r"\w+_token_ids?|add_\w+_token|token_type_count|pre|merges|scores|precompiled_charsmap"
    r"|remove_extra_whitespaces"
)


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level vocabulary cuts text into words, before any merge."""

    patterns: tuple[str, ...]
    prefers_whole_words: bool = False
    adds_bos: bool = False
    composes: bool = False


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_BLANKS}"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _caseless(number: str) -> tuple[str]:
    return (
        rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|{number}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_BLANKS}",
    )


def _cased(number: str, suffix: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|{number}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_BLANKS}",)


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mpt olmo": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((_DIGIT, _GPT2)),
        "llama3 llama-v3 llama-bpe": _Splitting(_caseless(_THREE_DIGITS), True, adds_bos=True),
        "dbrx smaug-bpe": _Splitting(_caseless(_THREE_DIGITS)),
        "qwen2 deepseek-r1-qwen": _Splitting(_caseless(_DIGIT), composes=True),
        "tekken": _Splitting(_cased(_DIGIT), True, adds_bos=True),
        "gpt-4o": _Splitting(_cased(_THREE_DIGITS, f"(?i:{_CONTRACTION})?")),
        "deepseek-coder": _Splitting(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
        ),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, header: Header, size: int) -> None:
        """`size` is the number of the model's embeddings."""
        self._header, self._size = header, size
        self.kind: str = header.get(_KEY + "model", str, "none")
        self._tokens: list[str] = header.list_of(_KEY + "tokens", str, [])
        if len(self._tokens) > size:
            raise damaged(header.path, f"it has {len(self._tokens)} tokens, and {size} embeddings")
        self._types = self._for_each_token("token_type", int, TokenType.NORMAL)
        self._known_endings = self._endings_by_text()
        # Converters often miss their type, and a chat template's markers would fall into pieces.
        for index in self._known_endings:
            self._types[index] = TokenType.CONTROL

    @property
    def is_absent(self) -> bool:
        return self.kind in ("none", "no_vocab")

    def _for_each_token(self, key: str, kind: type, default: Any) -> list[Any]:
        values = self._header.list_of(_KEY + key, kind, [default] * len(self._tokens))
        if len(values) != len(self._tokens):
            raise damaged(self._header.path, f"its {_KEY}{key} has not one value for each token")
        return values

    def id_of(self, role: str) -> int | None:
        key = f"{_KEY}{_ROLES.get(role, role)}_token_id"
        # SentencePiece's own defaults, which the oldest files leave out.
        usual = {"unk": 0, "bos": 1, "eos": 2}.get(role) if self.kind == "llama" else None
        if self._header.get(key, int, None) in _NO_TOKEN:
            return None
        return self._header.number(key, int, 0, (len(self._tokens) or self._size) - 1, usual)

    def ids_in(self, key: str) -> list[int]:
        ids: list[int] = self._header.list_of(_KEY + key, int, [])
        if not all(0 <= each < self._size for each in ids):
            raise damaged(self._header.path, f"its {_KEY}{key} lists a token that it lacks")
        return ids

    def _endings_by_text(self) -> list[int]:
        ids = {token: index for index, token in enumerate(self._tokens)}
        found = [ids[text] for text in ending_texts(ids)]
        for role, texts in INFILL_ENDINGS.items():
            if self.id_of(role) is None:
                found += [ids[text] for text in texts if text in ids][:1]
        return sorted(found)

    def ending_ids(self) -> list[int]:
        stated = [self.id_of(role) for role in ("eos", "eot", "eom", *INFILL_ENDINGS)]
        # Ollama's converter writes the list.
        found = [*stated, *self.ids_in("eos_token_ids"), *self._known_endings]
        return [each for each in dict.fromkeys(found) if each is not None]

    def _check_nothing_is_left(self) -> None:
        header = self._header
        for key in sorted(header.unread):
            is_ours = key.startswith(_KEY) and not _IDLE.fullmatch(key.removeprefix(_KEY))
            if is_ours and header.values[key]:
                cause = f"it sets {key!r} to {header.values[key]!r:.40}"
                raise unsupported(header.path, cause, _REMEDY)

    def _splitting(self) -> _Splitting:
        name = self._header.get(_KEY + "pre", str, "default")
        if name not in _SPLITTINGS:
            raise unsupported(self._header.path, f"its pre-tokenizer is {name!r:.40}", _REMEDY)
        return _SPLITTINGS[name]

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        splitting = self._splitting()
        if self._header.get(_KEY + "add_space_prefix", bool, False):
            raise unsupported(self._header.path, "its byte-level tokenizer adds a space", _REMEDY)
        merges = []
        for merge in self._header.list_of(_KEY + "merges", str):
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                raise damaged(self._header.path, f"its merge {merge!r:.40} has no token")
            merges.append((left, right))
        tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=splitting.prefers_whole_words))
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        scores = self._for_each_token("scores", float, 0.0)
        if any(map(math.isnan, scores)) or max(map(len, ids)) > _LONGEST_TOKEN:
            raise damaged(self._header.path, "a token is absurdly long, or has no score")
        merges = generate_merges(ids, {token: scores[index] for token, index in ids.items()})
        unknown = self._token_of("unk")
        model = BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._header.get(_KEY + "add_space_prefix", bool, True):
            encoding.append(normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = normalizers.Sequence(encoding)
        tokenizer.decoder = decoders.Sequence(decoding)
        return tokenizer

    def _token_of(self, role: str) -> str | None:
        index = self.id_of(role)
        if index is not None and index >= len(self._tokens):
            raise damaged(self._header.path, f"it has no {role} token")
        return None if index is None else self._tokens[index]

    def _whole_tokens(self, architecture: str) -> list[AddedToken]:
        # Phi-3's chat markers swallow the whitespace that follows them, which no key records.
        is_phi3 = architecture == "phi3" and self.kind == "llama"
        return [
            AddedToken(
                token,
                normalized=False,
                special=kind != TokenType.USER_DEFINED,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self._tokens, self._types, strict=True)
            if kind in _MATCHED_WHOLE
        ]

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
        header = self._header
        if self.kind not in ("gpt2", "llama"):
            raise unsupported(header.path, f"its tokenizer model is {self.kind!r:.40}", _REMEDY)
        if not self._tokens:
            raise damaged(header.path, f"it lacks {_KEY}tokens")
        ids = {token: index for index, token in enumerate(self._tokens)}
        backend = self._byte_level(ids) if self.kind == "gpt2" else self._sentencepiece(ids)
        backend.add_tokens(self._whole_tokens(architecture))
        special = {f"{role}_token": self._token_of(role) for role in _ROLES}
        usual = {"bos": self.kind == "llama" or self._splitting().adds_bos, "eos": False}
        added = {
            f"add_{role}_token": header.get(f"{_KEY}add_{role}_token", bool, default)
            and special[f"{role}_token"] is not None
            for role, default in usual.items()
        }
        self._check_nothing_is_left()
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=self._chat_template(),
            model_max_length=context,
            model_input_names=["input_ids", "attention_mask"],
            clean_up_tokenization_spaces=False,
            **special,
            **added,
        )
