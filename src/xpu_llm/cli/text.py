"""Reads the text that a command is given."""

import io
import sys
from pathlib import Path

_LIMIT_MIB = 16
_LIMIT = _LIMIT_MIB << 20


def _decoded(data: bytes, source: str) -> str:
    """Without a byte order mark, and with "\\n" for every line end."""
    if len(data) > _LIMIT:
        raise ValueError(f"{source} is over the limit of {_LIMIT_MIB} MiB. Give a part of it.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not text in UTF-8. Save it as UTF-8.") from error


def read_text(path: Path) -> str:
    with path.expanduser().open("rb") as file:
        return _decoded(file.read(_LIMIT + 1), str(path))


def read_stdin() -> str:
    # Python has no stream for a closed one.
    return _decoded(sys.stdin.buffer.read(_LIMIT + 1) if sys.stdin else b"", "The standard input")


def typed(text: str, source: str) -> str:
    """Python keeps bytes that the locale cannot decode as surrogates, which tokenizers refuse."""
    return _decoded(text.encode(errors="surrogateescape"), source)
