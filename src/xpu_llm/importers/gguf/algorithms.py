"""Sets up a `tokenizers.Tokenizer` for each algorithm that a GGUF file can name."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Unigram, WordPiece

from .splitting import Splitting

_SPACE = "\u2581"
Merges = list[tuple[str, str]]


def _split_by(patterns: Iterable[str]) -> list[Any]:
    return [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]


def _mark_spaces(tokenizer: Tokenizer, first: list[Any], adds_space: bool) -> None:
    encoding = [*first, normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)


def byte_level(
    tokenizer: Tokenizer, ids: dict[str, int], merges: Merges, rule: Splitting, whole: list[str]
) -> None:
    """The tokens in `whole` are plain text, and the others have a letter for each byte."""
    tokenizer.model = BPE(ids, merges, ignore_merges=rule.prefers_whole_words)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*_split_by(rule.patterns), to_bytes])
    # The decoder would take one such as DeepSeek Coder's "ü" for a single byte.
    letters = set(to_bytes.alphabet())
    respelled = [
        decoders.Replace(
            Regex(r"\A" + "".join(rf"\u{ord(letter):04x}" for letter in token) + r"\z"),
            to_bytes.pre_tokenize_str(token)[0][0],
        )
        for token in whole
        if not token.isascii() and letters.issuperset(token)
    ]
    plain = decoders.ByteLevel()
    tokenizer.decoder = decoders.Sequence([*respelled, plain]) if respelled else plain


def merged_characters(
    tokenizer: Tokenizer, ids: dict[str, int], merges: Merges, rule: Splitting, starts_spaced: bool
) -> None:
    """With `starts_spaced`, a text gets a space before it unless it has one."""
    tokenizer.model = BPE(ids, merges, byte_fallback=True)
    _mark_spaces(tokenizer, [], False)
    start = [pre_tokenizers.Metaspace(prepend_scheme="first", split=False)] * starts_spaced
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*start, *_split_by(rule.patterns)])
    if starts_spaced:
        tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Strip(" ", left=1)])


def sentencepiece(
    tokenizer: Tokenizer, ids: dict[str, int], scores: list[float], unknown: Any, adds_space: bool
) -> None:
    """Any two tokens merge that make a third, and the one with the best score first."""
    found = [
        (left, right)
        for token in ids
        for cut in range(1, len(token))
        if (left := token[:cut]) in ids and (right := token[cut:]) in ids
    ]
    # Among equals the longer come first, which joins a run of spaces from the left.
    lefts, rights = ([len(pair[side]) for pair in found] for side in (0, 1))
    keys: Any = [rights, lefts, [scores[ids[left + right]] for left, right in found]]
    merges = [found[index] for index in np.lexsort(keys)[::-1].tolist()]
    tokenizer.model = BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    _mark_spaces(tokenizer, [], adds_space)


def unigram(
    tokenizer: Tokenizer,
    scored: list[tuple[str, float]],
    unknown: int | None,
    charsmap: bytes,
    adds_space: bool,
    trims: bool,
) -> None:
    tokenizer.model = Unigram(scored, unknown, False)
    first: list[Any] = [normalizers.Precompiled(charsmap)] if charsmap else []
    if trims:
        first.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    _mark_spaces(tokenizer, first, adds_space or trims)


def wordpiece(
    tokenizer: Tokenizer, ids: dict[str, int], unknown: Any, lowercase: bool, strip_accents: bool
) -> None:
    tokenizer.model = WordPiece(ids, unk_token=unknown, max_input_chars_per_word=1 << 10)
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()


def as_wordpiece(token: str) -> str:
    """A file marks the pieces that start a word, and WordPiece marks the others."""
    return token[1:] if token.startswith(_SPACE) else f"##{token}"
