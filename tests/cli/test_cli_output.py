"""What the commands print: streamed text, wrapping and tables."""

import io
import re
import sys

import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from xpu_llm.cli.streaming import Printer
from xpu_llm.cli.terminal import Wrapper, say, table


def test_a_character_of_several_tokens_is_printed_whole(capsys):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({each: i for i, each in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    printer = Printer(tokenizer, (), continues=False)
    for token in [0, *tokenizer("é 東京 . 🙂").input_ids]:
        printer.put(torch.tensor([token]))
    assert capsys.readouterr().out == "é 東京 . 🙂"


def streamed(tokenizer, ids, continues=False):
    printer = Printer(tokenizer, (), continues)
    for token in [0, *ids]:
        printer.put(torch.tensor([token]))
    printer.end()
    return printer.text


def test_stray_and_unfinished_bytes_lose_no_text():
    names = ["▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "▁a"))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    ids = [1, *(2 + byte for byte in b"\xc3\xa9\xff"), 1, 0, 2 + 0xC3]
    assert streamed(tokenizer, ids) == "bé\ufffd b a\ufffd"
    assert streamed(tokenizer, [1], continues=True) == " b"


def test_a_tokenizer_that_is_written_in_python_streams():
    tokenizer = transformers.ByT5Tokenizer()
    assert streamed(tokenizer, tokenizer("é 東京 . 🙂").input_ids) == "é 東京 . 🙂"


def on_screen(pieces, columns):
    shown = "".join(map(Wrapper(Console(width=columns)), pieces))
    return [line.rpartition("\r\033[K")[2].rstrip() for line in shown.split("\n")]


def test_a_terminal_gets_whole_words_on_each_line():
    pieces = ["one two th", "ree four", " ", "[b]:x:", "\n", "東京" * 3]
    assert on_screen(pieces, 11) == ["one two", "three four", "[b]:x:", "東京東京東", "京"]


@given(st.lists(st.text("ab東 \n\t", min_size=1, max_size=5), max_size=12))
def test_wrapping_keeps_every_word(pieces):
    words = "".join(pieces).split()
    lines = on_screen(pieces, 13)
    assert all(cell_len(line) <= 12 for line in lines)
    assert "".join("".join(lines).split()) == "".join(words)
    # A word is split if it is longer than a line, with its indentation.
    indented = re.findall(r" *\S+", "".join(pieces).replace("\t", " " * 8))
    if all(cell_len(word) < 12 for word in indented):
        assert " ".join(lines).split() == words


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_only_a_terminal_gets_styles_and_wrapping_and_text_is_never_markup(monkeypatch, capsys):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"COLUMNS": "20", "TERM": "xterm", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    text = "[/b] :smile: and so on, past the edge"
    rows = [["a", text], ["bcd", "1"]]
    say(text)
    assert capsys.readouterr().err == text + "\n"
    assert table(rows) == f"a    {text}\nbcd  1"
    monkeypatch.setattr(sys, "stdout", Terminal())
    monkeypatch.setattr(sys, "stderr", Terminal())
    say(text)
    assert sys.stderr.getvalue() == f"\033[2m{text}\033[0m\n"
    assert max(map(len, table(rows).splitlines())) <= 20
    assert table(rows).split() == ["a", *text.split(), "bcd", "1"]
