"""Tiny model folders, and the `xpu-llm` command in this process."""

import io
import sys
from dataclasses import dataclass
from unittest import mock

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support import VOCABULARY
from xpu_llm.cli import main

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"


def words(first, count):
    return " ".join(f"w{4 + (first + 7 * i) % 190}" for i in range(count))


def word_tokenizer(template=TEMPLATE):
    names = ["<pad>", "<unk>", "user", "assistant", *(f"w{i}" for i in range(4, VOCABULARY))]
    core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def saved(folder, model, template=TEMPLATE):
    model.save_pretrained(folder), word_tokenizer(template).save_pretrained(folder)
    return folder


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def failure(self):
        """Its last line, which nothing that looks like a crash may come before."""
        assert self.status and "Traceback" not in self.err
        line = self.err.splitlines()[-1]
        assert line.startswith("xpu-llm")
        return line


def command(*arguments, stdin=b""):
    out, err = io.StringIO(), io.StringIO()
    with mock.patch.multiple(
        sys, stdin=io.TextIOWrapper(io.BytesIO(stdin)), stdout=out, stderr=err
    ):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stopped:
            status = stopped.code
    return Outcome(status, out.getvalue(), err.getvalue())
