"""Small cases of what tests/check_gguf_vocabularies.py compares with llama.cpp at length."""

import pytest
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from support.gguf_writer import Contents
from xpu_llm import CheckpointError
from xpu_llm.importers.gguf.header import read_header
from xpu_llm.importers.gguf.splitting import SPLITTINGS
from xpu_llm.importers.gguf.tokenizer import Vocabulary

BYTES = sorted(ByteLevel.alphabet())


@pytest.fixture
def vocabulary(tmp_path):
    def of(kind, markers, words, architecture="llama", size=None, **keys):
        types = [3] * len(markers) + [1] * len(words)
        keys = {"model": kind, "tokens": [*markers, *words], "token_type": types} | keys
        values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return Vocabulary(
            read_header(Contents(architecture, values, {}).write(tmp_path / "v")), size
        )

    return of


@pytest.fixture
def tokenizer(vocabulary, tmp_path):
    """It is the saved one that is tested, and must equal the first."""

    def of(*args, **keys):
        (first := vocabulary(*args, **keys).tokenizer("llama", 64)).save_pretrained(tmp_path)
        again = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert again.backend_tokenizer.to_str() == first.backend_tokenizer.to_str()
        assert again.special_tokens_map == first.special_tokens_map
        return again

    return of


def pieces(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids))


def byte_level(pre, **keys):
    return {"kind": "gpt2", "markers": ["<s>"], "words": [*BYTES, "hi"], "merges": ["h i"]} | {
        "pre": pre,
        **keys,
    }


def words(tokenizer, text):
    backend = tokenizer.backend_tokenizer
    return "|".join(text[a:b] for _, (a, b) in backend.pre_tokenizer.pre_tokenize_str(text))


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("qwen35", "ที่|'s| aB| |1|2|3|4|!\n"),
        ("glm4", "ท|ี่'|s| aB| |123|4|!\n"),
        ("deepseek-v3", "ที่|'s| aB| |123|4|!\n"),
        ("llama4", "ที่'s| a|B| |123|4|!\n"),
        ("tekken-num3", "ที่|'s| a|B| |1|234|!\n"),
        ("afmoe", "ที|่|'s| aB| |1|234|!\n"),
        ("seed-coder", "ท|ี่'|s| aB| |1|2|3|4|!|\n"),
        ("falcon", "ท|ี่|'|s| aB| |123|4|!|\n"),
    ],
)
def test_a_rule_cuts_words(pre, expected, tokenizer):
    assert words(tokenizer(**byte_level(pre)), expected.replace("|", "")) == expected


@pytest.mark.filterwarnings("ignore:.*does not say how")
def test_every_byte_level_rule_keeps_the_text(vocabulary):
    text = "Hi  naïve 日本語 12345's\r\n\t🙂 "
    for pre in (name for name, rule in SPLITTINGS.items() if rule.is_byte_level):
        tokenizer = vocabulary(**byte_level(pre)).tokenizer("llama", 64)
        assert tokenizer.decode(tokenizer(text).input_ids) == text, pre


def test_a_file_that_names_no_rule(tokenizer):
    with pytest.warns(UserWarning, match="does not say how its tokenizer splits"):
        assert words(tokenizer(**byte_level(None)), "it's 1234") == "it|'|s| |123|4"
    ollamas = tokenizer(**byte_level("default", architecture="qwen3moe"))
    assert words(ollamas, "it's 12") == "it|'s| |1|2"


@pytest.mark.parametrize(("composes", "expected"), [(None, "e Ì ģ"), (True, "Ã ©")])
def test_text_is_composed_if_the_file_says_so(composes, expected, tokenizer):
    keys = {"normalizer.nfc": composes, "clean_spaces": True, "add_sep_token": True}
    assert pieces(tokenizer(**byte_level("qwen35", **keys)), "e\u0301") == expected


def test_an_added_token_that_looks_like_a_byte(tokenizer):
    ordinary = [*(each for each in BYTES if each != "ü"), "hi"]
    keys = {"pre": "gpt-2", "merges": ["h i"], "token_type": [4] + [1] * len(ordinary)}
    made = tokenizer("gpt2", ["ü"], ordinary, **keys)
    assert made.decode(made("für é").input_ids) == "für é"


@pytest.mark.parametrize(("kind", "pre"), [("gemma4", None), ("llama", "gemma4")])
def test_gemma_4(kind, pre, tokenizer, vocabulary):
    markers = ["<eos>", "<bos>", "<turn|>", "<|tool_response>", "</s>"]
    ordinary = ["a", "▁", "\n", "▁a", "\n\n", "a\n", "<0xC3>", "<0xA9>"]
    keys = {"pre": pre, "merges": ["a \n", "▁ a", "\n \n"], "bos_token_id": 1}
    made = tokenizer(kind, markers, ordinary, add_bos_token=False, **keys)
    assert pieces(made, "a a\n\né<turn|>") == "<bos> a ▁a \n\n <0xC3> <0xA9> <turn|>"
    assert made.decode([*made(" a\n\né").input_ids, 4], True) == " a\n\né</s>"
    assert vocabulary(kind, markers, ordinary, **keys).ending_ids() == [0, 2, 3]


def test_wordpiece(tokenizer):
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2, "padding_token_id": 0}
    made = tokenizer("bert", ["[UNK]", "[CLS]", "[SEP]"], ["▁cafe", "s", "▁!"], **ids)
    assert made("Cafés! s").input_ids == [1, 3, 4, 5, 0, 2]


def test_unigram(tokenizer):
    scores = {"▁": -1.0, "a": -1.0, "b": -1.0, "▁a": -1.0, "ab": -3.0}
    keys = {"scores": [0.0] * 3 + [*scores.values()], "remove_extra_whitespaces": True}
    made = tokenizer("t5", ["<pad>", "</s>", "<unk>"], list(scores), **keys)
    assert pieces(made, "  ab   bc ") == "▁a b ▁ b <unk> </s>"


def test_more_tokens_than_embeddings(tokenizer, vocabulary):
    known = ["<unk>", "<s>", "</s>"], ["a", "b", "ab"]
    assert pieces(tokenizer("llama", *known, size=5, add_space_prefix=False), "ab") == "<s> a b"
    image = tokenizer("llama", known[0], ["a", "<image>"], size=4, token_type=[2, 3, 3, 1, 4])
    assert image("<image>").input_ids == [1, 4]
    with pytest.raises(CheckpointError, match="29 tokens, and 4 embeddings"):
        vocabulary("llama", known[0], list("abcdefghijklmnopqrstuvwxyz"), size=4)


@pytest.mark.parametrize(
    ("markers", "keys", "endings"),
    [
        ("<|end|> <|return|> <|call|>", {"eot_token_id": 0}, [1, 2]),
        ("<|user|> <|observation|> <|endoftext|>", {}, [2]),
        ("<|user|> <|observation|> <|endoftext|>", {"pre": "flint"}, [0, 1, 2]),
    ],
)
def test_endings_that_depend_on_the_vocabulary(markers, keys, endings, vocabulary):
    assert vocabulary("gpt2", markers.split(), [], **keys).ending_ids() == endings
