"""Runs a page of the manual, in a folder that has the models and files that the page names.

Transformers takes a folder before a name on the Hub, so the code runs as it is written.
"""

import base64
import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import gguf
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support import CACHE, tiny
from support.docs_marks import reason_for
from support.docs_pages import ROOT, snippets_of
from support.gguf_writer import converted
from support.native_models import tiny_qwen, write_json
from xpu_llm import SlowPathWarning, cli
from xpu_llm.families import registry

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What the prose of these pages assumes. Any other page has to define its own names.
WITH_PRELUDE = [f"docs/{name}.md" for name in ("batching", "quantization")]
PRELUDE = f"""
import transformers, xpu_llm
name = {SMALL!r}
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = xpu_llm.AutoModelForCausalLM.from_pretrained(name, load_in_4bit=True)
del transformers, xpu_llm
"""
_MAKE_INPUT = ("echo", "printf")
PROGRAMS = ("xpu-llm", "torchrun", *_MAKE_INPUT)
_TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "<end>"]
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_SERVER = "http://127.0.0.1:8000/v1"


def to_run(page):
    return [each for each in snippets_of(page) if each.kind != "text" and not reason_for(each)]


def is_long(page):
    """Whether check_docs.py runs it, on real models, and test_docs.py does not."""
    return page == "docs/encoders.md" or any(each.kind == "shell" for each in to_run(page))


def _llama():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    return tiny(**sizes, vocab_size=len(_TOKENS), eos_token_id=len(_TOKENS) - 1)


def _write_llama(path):
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(_TOKENS)}, [("t", "h")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=_TEMPLATE, eos_token=_TOKENS[-1]
    ).save_pretrained(path)
    _llama().save_pretrained(path)


def _write_gguf(path):
    kinds = [gguf.TokenType.NORMAL] * (len(_TOKENS) - 1) + [gguf.TokenType.CONTROL]
    keys = {"model": "gpt2", "pre": "smollm", "tokens": _TOKENS, "merges": ["t h"]}
    keys |= {"token_type": list(map(int, kinds)), "eos_token_id": len(_TOKENS) - 1}
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    values["tokenizer.chat_template"] = _TEMPLATE
    converted(_llama(), gguf.GGMLQuantizationType.Q4_0).update(values).write(path)


def _write_qwen(path):
    # A token for each byte, and the special ones.
    tiny_qwen(vocab_size=256 + 208).save_pretrained(path)
    lines = (b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256))
    (path / "qwen.tiktoken").write_bytes(b"".join(lines))
    write_json(path / "tokenizer_config.json", {"tokenizer_class": "QWenTokenizer"})


def _write_speech(path):
    words = "the weather is nice today"
    subprocess.run(["flite", "-voice", "kal16", "-t", words, "-o", path], check=True)


def _write_gguf_folder(path):
    path.mkdir(parents=True)
    _write_gguf(path / "model-Q4_K_M.gguf")


# What to write, for each name that a page's code has.
_STAND_INS = {
    r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct(?!-)": _write_llama,
    r"[\w.-]+\.gguf": _write_gguf,
    r"Qwen/Qwen-7B-Chat": _write_qwen,
    r"[\w/.-]+-GGUF": _write_gguf_folder,
    r"speech\.wav": _write_speech,
    r"[\w/.-]+-GPTQ-Int4": lambda path: shutil.copytree(
        ROOT / "tests/data/imported/gptqmodel_v2", path
    ),
}


def _furnish(folder, code, real):
    for pattern, write in _STAND_INS.items():
        for name in set(re.findall(pattern, code)) - set(real):
            write(folder / name)


class _Reader:
    """Does what a page says, in order."""

    def __init__(self, page, cleanup):
        self.page, self.cleanup = page, cleanup
        self.names, self.address = {"__name__": "__main__"}, None

    def python(self, snippet):
        # A client must reach this page's server, and nothing else that has its port.
        assert self.address or _SERVER not in snippet.code, "no server has been started"
        code = snippet.code.replace(_SERVER, self.address or "")
        # The manual is written for the newest Transformers.
        code = code.replace(" cache=", f" {CACHE}=")
        exec(compile("\n" * (snippet.line - 1) + code, ROOT / self.page, "exec"), self.names)

    def shell(self, snippet):
        (program, *arguments), given = snippet.words, b""
        assert program in PROGRAMS, snippet
        if program in _MAKE_INPUT:
            source, is_piped, reader = snippet.code.partition(" | ")
            given = subprocess.run(["bash", "-c", source], check=True, capture_output=True).stdout
            if not is_piped:
                return
            program, *arguments = shlex.split(reader, comments=True)
        if program == "torchrun":
            self._torchrun(arguments)
        elif (program, arguments[0]) == ("xpu-llm", "serve"):
            self._serve(arguments)
        else:
            assert program == "xpu-llm", snippet
            self._command(arguments, given)

    def _command(self, arguments, given):
        """In this process, which has imported PyTorch already."""
        with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(given))):
            try:
                status = cli.main(arguments)
            except SystemExit as ending:
                status = ending.code
        assert not status, f"it ended with {status}"

    def _torchrun(self, arguments):
        (script,) = (each.code for each in snippets_of(self.page) if each.kind == "python")
        Path(arguments[-1]).write_text(script)
        command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command + arguments, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        print(done.stdout)

    def _serve(self, arguments):
        command = [sys.executable, "-m", "xpu_llm", *arguments, "--host=127.0.0.1", "--port=0"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        server = subprocess.Popen(command, **pipes)
        self.cleanup.callback(server.communicate)
        self.cleanup.callback(server.terminate)
        printed = ""
        for line in server.stdout:
            printed += line
            if found := re.search(r"Serving .* at (http://127\.0\.0\.1:\d+/v1)", line):
                self.address = found[1]
                return
        raise AssertionError(printed)


def run_page(page, folder, real=()):
    """Return what the page prints. The models named in `real` come from the Hub."""
    snippets, printed = to_run(page), io.StringIO()
    prelude = PRELUDE if page in WITH_PRELUDE else ""
    scripts = [each for each in snippets_of(page) if each.kind == "python"]
    _furnish(folder, "\n".join([prelude, *(each.code for each in snippets + scripts)]), real)
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        stack.enter_context(mock.patch.dict(os.environ, no_proxy="127.0.0.1"))
        # A page may register a family.
        stack.enter_context(mock.patch.dict(registry.FAMILIES))
        stack.enter_context(mock.patch.object(registry, "_from_users", set()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", SlowPathWarning)
        warnings.filterwarnings("ignore", ".*training mode", SlowPathWarning)
        stack.enter_context(contextlib.redirect_stdout(printed))
        reader = _Reader(page, stack)
        exec(prelude, reader.names)
        for snippet in snippets:
            try:
                getattr(reader, snippet.kind)(snippet)
            except Exception as error:
                raise AssertionError(f"{snippet} failed, after:\n{printed.getvalue()}") from error
    return printed.getvalue()
