"""How the commands print. Results go to stdout, and all else to stderr."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich.align import Align
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers.utils import logging

from ..explain import Explanation

_ERASE_LINE = "\r\033[K"
_DIM = "\033[2m{}\033[0m"


def terminal_of(stream: TextIO) -> Console | None:
    """None if the stream is redirected, or takes no escape codes."""
    console = Console(file=stream, force_jupyter=False)
    is_capable = console.is_terminal and not (console.is_dumb_terminal or console.legacy_windows)
    return console if stream.isatty() and is_capable else None


def say(message: str) -> None:
    """Dimmed on a terminal, to set it apart from what the model writes."""
    if (terminal := terminal_of(sys.stderr)) and not terminal.no_color:
        terminal.out(message, style="dim", highlight=False)
    else:
        print(message, file=sys.stderr, flush=True)


def table(rows: Iterable[Sequence[str]], text_columns: int = 2) -> str:
    """Only a terminal's width wraps the cells. Figures follow the `text_columns`."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        cells = [Text(cell, overflow="fold") for cell in row]
        grid.add_row(*cells[:text_columns], *map(Align.right, cells[text_columns:]))
    console = terminal_of(sys.stdout) or Console(width=sys.maxsize, force_jupyter=False)
    lines = console.render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


class Wrapper:
    """For streamed text. Each piece shows at once, and a line that overflows is drawn again."""

    def __init__(self, terminal: Console) -> None:
        self._terminal, self._line = terminal, ""

    def __call__(self, piece: str) -> str:
        # Terminals differ in where the cursor is after their last column.
        width, text = self._terminal.width - 1, self._line + piece
        if piece.isprintable() and cell_len(text) <= width:
            self._line = text
            return piece
        lines = [line.plain for line in Text(text).wrap(self._terminal, width)]
        # A space past the edge is not drawn, and still ends its word.
        self._line = lines[-1] + " " * (text[-1:].isspace() and bool(lines[-1][-1:].strip()))
        return _ERASE_LINE + "\n".join(lines)


class Aside:
    """`say`, for streamed text."""

    def __init__(self) -> None:
        terminal = terminal_of(sys.stderr)
        self._wrap = Wrapper(terminal) if terminal else str
        self._style = _DIM if terminal and not terminal.no_color else "{}"

    def write(self, piece: str) -> None:
        print(self._style.format(self._wrap(piece)), end="", file=sys.stderr, flush=True)


def progress(steps: Any, title: str) -> Any:
    return logging.tqdm(steps, desc=title, leave=False)


def size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.1f} MB"


def report_loaded(name: str, format: str, found: Explanation) -> None:
    say(
        f"{name}: {format}, {size(found.weight_bytes)}, "
        f"{'fused' if found.fused else 'not wholly fused'}, backend {found.backend} "
        f"({found.runs_on})"
    )
    for note in () if found.fused else found.notes:
        say(f"note: {note}")
