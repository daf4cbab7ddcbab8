"""Reads text as editors and shells save it."""

import codecs
import re
from pathlib import Path

from .terminal import say

# UTF-32's little-endian mark starts with that of UTF-16.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
_CONTROLS = re.compile("[\x00-\x08\x0e-\x19]")


def _encoding_of(data: bytes, source: str) -> str:
    for marks, encoding in _MARKS.items():
        if data.startswith(marks):
            return encoding
    if b"\0" in data:
        # Without a mark, the high bytes of spaces and line ends tell the order.
        return "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    # A file with more good UTF-8 than bad is damaged, and not in an older encoding.
    beyond_ascii = re.findall("[^\x00-\x7f]", data.decode(errors="replace"))
    if 2 * beyond_ascii.count("\ufffd") > len(beyond_ascii) and b"\xef\xbf\xbd" not in data:
        say(f"{source} is not UTF-8, so it is read as Windows-1252.")
        return "cp1252"
    return "utf-8"


def decoded(data: bytes, source: str) -> str:
    """Without a byte order mark, and with "\\n" for every line end."""
    problem = f"{source} is not text in UTF-8 or UTF-16. Save it as UTF-8."
    try:
        text = data.decode(_encoding_of(data, source))
    except UnicodeDecodeError as error:
        raise ValueError(problem) from error
    if _CONTROLS.search(text):
        raise ValueError(problem)
    return re.sub("\r\n?", "\n", text)


def read_text(path: Path) -> str:
    return decoded(path.expanduser().read_bytes(), str(path))


def typed(text: str, source: str) -> str:
    """Python keeps bytes that the locale cannot decode as surrogates, which tokenizers refuse."""
    return decoded(text.encode(errors="surrogateescape"), source)
