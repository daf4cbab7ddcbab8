"""Tokenizers that read a `.tiktoken` file into the `tokenizers` library."""

import base64
from pathlib import Path
from typing import Any, ClassVar

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from ..errors import CheckpointError

_END_OF_TEXT = "<|endoftext|>"
_SPELLING = bytes_to_unicode()


def _read_ranks(path: Path) -> dict[str, int]:
    """Each line is a token in base64, and its rank, which is also its id."""

    def damaged(problem: str) -> CheckpointError:
        return CheckpointError(f"{path} is truncated or damaged ({problem}). Download it again.")

    ranks: dict[str, int] = {}
    for number, line in enumerate(filter(None, path.read_bytes().splitlines()), 1):
        try:
            token, rank = line.split()
            spelled = base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLING)
            ranks[spelled] = int(rank)
        except ValueError as error:
            raise damaged(f"line {number} is not a token and a rank") from error
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise damaged("its ranks do not count up from 0")
    if not ranks.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise damaged("some bytes have no token")
    return ranks


class TiktokenTokenizer(TokenizersBackend):
    # A pattern for the digits that make one piece.
    digits: ClassVar[str]
    composes: ClassVar[bool] = False
    # In the order of their ids, which follow those of the file.
    control_tokens: ClassVar[tuple[str, ...]]
    defaults: ClassVar[dict[str, str]]

    @classmethod
    def convert_to_native_format(cls, **kwargs: Any) -> dict[str, Any]:
        # Transformers would take the file for a vocab.json.
        return kwargs

    def __init__(self, vocab_file: str | Path | None = None, **kwargs: Any) -> None:
        if kwargs.get("extra_vocab_file"):
            raise ValueError("extra_vocab_file is not supported. Use add_tokens() instead.")
        # `save_pretrained` writes a tokenizer.json, which also has any tokens added since.
        if kwargs.get("tokenizer_file") is None and kwargs.get("tokenizer_object") is None:
            if vocab_file is None:
                raise CheckpointError(
                    f"{kwargs.get('name_or_path') or 'The folder'} has neither tokenizer.json nor "
                    f"{self.vocab_files_names['vocab_file']}. Copy it from the original model."
                )
            kwargs["tokenizer_object"] = self._build(Path(vocab_file))
        # It names files that we neither run nor save.
        kwargs.pop("auto_map", None)
        # The originals ignore it, even where their config asks for it.
        kwargs["clean_up_tokenization_spaces"] = False
        unset = {name: value for name, value in self.defaults.items() if not kwargs.get(name)}
        super().__init__(**kwargs | unset)

    @classmethod
    def _build(cls, path: Path) -> Tokenizer:
        ranks = _read_ranks(path)
        controls = {token: len(ranks) + index for index, token in enumerate(cls.control_tokens)}
        # Like tiktoken, take a piece that is a token whole, even if no merges lead to it.
        tokenizer = Tokenizer(BPE(ranks | controls, generate_merges(ranks), ignore_merges=True))
        if cls.composes:
            tokenizer.normalizer = normalizers.NFC()
        pieces = Regex(
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{cls.digits}"
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(pieces, "isolated"), to_bytes]
        )
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([AddedToken(each, special=True) for each in controls])
        return tokenizer

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().from_pretrained(*args, **kwargs)
        except OSError as error:
            # Transformers replaces the message with one that names neither file nor fault.
            if isinstance(error.__context__, CheckpointError):
                raise error.__context__ from None
            raise

    @property
    def eod_id(self) -> int:
        return self.convert_tokens_to_ids(_END_OF_TEXT)


class QWenTokenizer(TiktokenTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "qwen.tiktoken"}
    digits = r"\p{N}"
    composes = True
    control_tokens = (
        _END_OF_TEXT,
        "<|im_start|>",
        "<|im_end|>",
        *(f"<|extra_{index}|>" for index in range(205)),
    )
    defaults: ClassVar = {
        "eos_token": _END_OF_TEXT,
        "pad_token": _END_OF_TEXT,
        "chat_template": (
            "{% if messages[0].role != 'system' %}"
            "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
            "{% for message in messages %}"
            "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
            "{% endfor %}"
            "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
        ),
    }

    @property
    def im_start_id(self) -> int:
        return self.convert_tokens_to_ids("<|im_start|>")

    @property
    def im_end_id(self) -> int:
        return self.convert_tokens_to_ids("<|im_end|>")


def _dummies(*numbers: int) -> list[str]:
    return [f"<|dummy_id_{number}|>" for number in numbers]


class Phi3SmallTokenizer(TiktokenTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "cl100k_base.tiktoken"}
    padding_side = "left"
    digits = r"\p{N}{1,3}"
    control_tokens = (
        *_dummies(2),
        _END_OF_TEXT,
        *("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
        *("<|system|>", "<|user|>", "<|assistant|>"),
        *_dummies(0, 1),
        "<|end|>",
        *_dummies(*range(3, 12)),
        "<|endofprompt|>",
        *_dummies(*range(12, 87)),
    )
    defaults: ClassVar = {
        "bos_token": _END_OF_TEXT,
        "eos_token": _END_OF_TEXT,
        "pad_token": _END_OF_TEXT,
        "chat_template": (
            "{{ bos_token }}{% for message in messages %}"
            "{{ '<|' + message.role + '|>\\n' + message.content + '<|end|>\\n' }}{% endfor %}"
            "{{ '<|assistant|>\\n' if add_generation_prompt else eos_token }}"
        ),
    }
