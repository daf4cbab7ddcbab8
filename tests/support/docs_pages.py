"""Reads the manual: its pages, and their code blocks, headings and links."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    "README.md",
    *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md")),
]
FOR_CONTRIBUTORS = [
    *(f"docs/{name}.md" for name in ("architecture", "checkpoint-format", "contributing")),
    *(each for each in PAGES if each.startswith("docs/development/")),
]
_SHELLS = ("bash", "sh", "shell")
_FENCED = re.compile(r"^ *(```+|~~~+)(.*)\n((?:.*\n)*?) *\1 *$", re.M)
_PROMPT = "$ "


@dataclass(frozen=True)
class Snippet:
    """One command of a shell block, or the whole of any other block."""

    page: str
    line: int
    kind: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}: {self.code.partition(chr(10))[0]}"

    @property
    def words(self):
        return shlex.split(self.code, comments=True)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(text):
    return _FENCED.sub("", text)


def snippets_in(text, page):
    for block in _FENCED.finditer(text):
        line = text.count("\n", 0, block.start()) + 2
        language, code = block[2].strip(), textwrap.dedent(block[3])
        if language not in (*_SHELLS, "console"):
            yield Snippet(page, line, language, code)
            continue
        for found in re.finditer(r"(?:\\\n|.)+", code):
            command = re.sub(r"\s*\\\n\s*", " ", found[0]).strip()
            is_output = language == "console" and not command.startswith(_PROMPT)
            if command and not command.startswith("#") and not is_output:
                offset = code.count("\n", 0, found.start())
                yield Snippet(page, line + offset, "shell", command.removeprefix(_PROMPT))


def snippets_of(page):
    return list(snippets_in(text_of(page), page))


def anchors_in(text):
    """As GitHub makes them."""
    anchors = []
    for heading in re.findall(r"^#+ (.*)", prose_of(text), re.M):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        names = (anchor, *(f"{anchor}-{count}" for count in range(1, len(anchors) + 1)))
        anchors.append(next(name for name in names if name not in anchors))
    return anchors


def relative_links_in(text):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(text))
    links = re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r"^\[.+\]: *(\S+)", prose, re.M)
    return [link for link in links if not re.match(r"\w+:", link)]
