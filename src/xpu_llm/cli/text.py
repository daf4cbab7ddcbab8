"""Reads the text that a command is given."""

import codecs
import io
import sys
from pathlib import Path

_LIMIT_MIB = 16
_LIMIT = _LIMIT_MIB << 20
# A file that starts with one says what it is. The first starts as the third does.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _decoded(data: bytes, source: str) -> str:
    """Without a byte order mark, and with "\\n" for every line end."""
    if len(data) > _LIMIT:
        raise ValueError(f"{source} is over the limit of {_LIMIT_MIB} MiB. Give a part of it.")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        # PowerShell can add a mark to text that has one.
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read().lstrip("\ufeff")
    except UnicodeError as error:
        raise ValueError(
            f"{source} is not text in {encoding.upper()}. Save it as UTF-8."
        ) from error
    if 4 * text.count("\0") > len(text):
        raise ValueError(
            f"{source} is full of null bytes, as UTF-16 without a byte order mark is. Save it as "
            "UTF-8."
        )
    return text


def read_text(path: Path) -> str:
    with path.expanduser().open("rb") as file:
        return _decoded(file.read(_LIMIT + 1), str(path))


def read_stdin() -> str:
    # Python has no stream for a closed one.
    return _decoded(sys.stdin.buffer.read(_LIMIT + 1) if sys.stdin else b"", "The standard input")


def typed(text: str, source: str) -> str:
    """Python keeps bytes that the locale cannot decode as surrogates, which tokenizers refuse."""
    # "$(cat FILE)" drops only half of a last line end of Windows.
    return _decoded(text.rstrip("\r").encode(errors="surrogateescape"), source)
