"""The tokenizers of Qwen-1 and Phi-3-small, against tiktoken on a small vocabulary."""

import base64
import pickle
import random
import unicodedata
from collections import Counter
from functools import cache
from itertools import pairwise

import pytest
import tiktoken
import transformers

from support.native_models import write_json, write_traps
from xpu_llm import CheckpointError, models

TEXT = (
    "It's 20245 o'clock, and WE'LL say they've seen the   theatre ... 3.14159!\r\n\r\n"
    "\tdef the(x):\n        return x ** 100  \n\n通义千问 是模型。 café cafe\u0301 🙂🙂 \x00\xad "
)
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FAMILIES = {
    "qwen": ("QWenTokenizer", "tokenization_qwen", "qwen.tiktoken"),
    "phi3small": ("Phi3SmallTokenizer", "tokenization_phi3_small", "cl100k_base.tiktoken"),
}
# How far after the file's last token each is in the published models.
SPECIAL = {
    "qwen": {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2, "<|extra_204|>": 207},
    "phi3small": {
        "<|dummy_id_2|>": 0,
        "<|endoftext|>": 1,
        "<|user|>": 6,
        "<|end|>": 10,
        "<|endofprompt|>": 20,
        "<|dummy_id_86|>": 95,
    },
}
load = transformers.AutoTokenizer.from_pretrained


@cache
def ranks():
    """Learned without splitting the text, so that a wrong pattern changes the result."""
    tokens, parts = [bytes([byte]) for byte in range(256)], [bytes([b]) for b in TEXT.encode()]
    for _ in range(90):
        pair = min(Counter(pairwise(parts)).items(), key=lambda e: (-e[1], len(b"".join(e[0]))))[0]
        tokens.append(b"".join(pair))
        merged = []
        for part in parts:
            if merged and (merged[-1], part) == pair:
                merged[-1] += part
            else:
                merged.append(part)
        parts = merged
    # No merges lead to the last.
    return {token: rank for rank, token in enumerate(dict.fromkeys([*tokens, b"zqz"]))}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def folder(family, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("asked about remote code"))
    name, module, file = FAMILIES[family]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks().items())
    (tmp_path / file).write_bytes(b"".join(lines))
    write_json(
        tmp_path / "tokenizer_config.json",
        {
            "tokenizer_class": name,
            "auto_map": {"AutoTokenizer": [f"{module}.{name}", None]},
            "model_max_length": 8192,
            "clean_up_tokenization_spaces": True,
        },
    )
    write_json(tmp_path / "config.json", {"model_type": family, "auto_map": {"AutoConfig": "c.C"}})
    write_traps(tmp_path, module, "c")
    return tmp_path


@pytest.mark.parametrize("trust", [{}, {"trust_remote_code": True}, {"trust_remote_code": False}])
def test_loads_without_remote_code(trust, family, folder):
    tokenizer = load(folder, **trust)
    assert type(tokenizer) is getattr(models, FAMILIES[family][0])
    assert tokenizer.model_max_length == 8192
    assert tokenizer.eos_token_id == tokenizer.pad_token_id == tokenizer.eod_id
    assert (
        len(tokenizer) == tokenizer.vocab_size == len(ranks()) + max(SPECIAL[family].values()) + 1
    )


@pytest.mark.parametrize("missing", ["config.json", "tokenizer_config.json"])
def test_either_config_is_enough(missing, family, folder):
    (folder / missing).unlink()
    assert type(load(folder, trust_remote_code=True)).__name__ == FAMILIES[family][0]


def test_matches_tiktoken(family, folder):
    is_qwen, tokenizer = family == "qwen", load(folder)
    special = {token: len(ranks()) + offset for token, offset in SPECIAL[family].items()}
    pattern = PATTERN.replace("DIGITS", r"\p{N}" if is_qwen else r"\p{N}{1,3}")
    oracle = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks(), special_tokens=special)
    chance = random.Random(0)
    pieces = [*(TEXT[start : start + 5] for start in range(len(TEXT))), *special, "\nzqz", " ."]
    for text in ["", TEXT, *("".join(chance.choices(pieces, k=8)) for _ in range(300))]:
        composed = unicodedata.normalize("NFC", text) if is_qwen else text
        ids = oracle.encode(composed, allowed_special="all")
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == composed
        plain = [each for each in ids if each < len(ranks())]
        assert tokenizer.decode(ids, skip_special_tokens=True) == oracle.decode(plain)
    assert tokenizer.decode([0xE9]) == oracle.decode([0xE9]) == "\ufffd"


def test_chat_template(family, folder):
    tokenizer = load(folder)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    texts = [
        tokenizer.apply_chat_template(each, tokenize=False, add_generation_prompt=True)
        for each in (chat, chat[1:])
    ]
    if family == "qwen":
        rest = "<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        systems = "Be brief.", "You are a helpful assistant."
        assert texts == [f"<|im_start|>system\n{each}{rest}" for each in systems]
    else:
        rest = "<|user|>\nHi<|end|>\n<|assistant|>\n"
        assert texts == [
            f"<|endoftext|>{each}{rest}" for each in ("<|system|>\nBe brief.<|end|>\n", "")
        ]


def test_saves_what_was_changed(folder):
    tokenizer = load(folder, pad_token="<|pad|>", padding_side="left", chat_template="mine")
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder / "saved")
    assert "auto_map" not in (folder / "saved" / "tokenizer_config.json").read_text()
    texts = [TEXT, "a<tool><|endoftext|>"]
    for each in (load(folder / "saved"), pickle.loads(pickle.dumps(tokenizer))):
        assert (type(each), each.chat_template) == (type(tokenizer), "mine")
        assert dict(each(texts, padding=True)) == dict(tokenizer(texts, padding=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-5], "is not a token and a rank"),
        (lambda data: data.partition(b"\n")[2], "do not count up from 0"),
        (lambda data: b"", "some bytes have no token"),
        (None, "has neither tokenizer.json nor"),
    ],
)
def test_refuses_a_damaged_vocabulary(change, message, family, folder):
    path = folder / FAMILIES[family][2]
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(CheckpointError, match=message) as raised:
        load(folder)
    assert path.name in str(raised.value)
