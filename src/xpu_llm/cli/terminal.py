"""How the commands print. Results go to stdout, and all else to stderr."""

import os
import sys
from typing import Any, TextIO

from transformers.utils import logging

from ..explain import explain


def takes_escapes(stream: TextIO) -> bool:
    return stream.isatty() and sys.platform != "win32" and os.getenv("TERM") != "dumb"


def say(message: str) -> None:
    """Dimmed on a terminal, to set it apart from what the model writes."""
    is_styled = takes_escapes(sys.stderr) and not os.getenv("NO_COLOR")
    print(f"\033[2m{message}\033[0m" if is_styled else message, file=sys.stderr, flush=True)


def progress(steps: Any, title: str) -> Any:
    return logging.tqdm(steps, desc=title, leave=False)


def size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.2f} GB"
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.1f} MB"


def show_rows(rows: dict[str, str]) -> None:
    width = max(map(len, rows)) + 2
    print("\n".join(name.ljust(width) + value for name, value in rows.items()))


def introduce(name: str, model: Any) -> None:
    """This also builds the plan, whose time would otherwise count against the first prompt."""
    found = explain(model)
    say(
        f"{name}: {found.low_bit or 'float weights'}, {size(found.weight_bytes)}, "
        f"{'fused' if found.fused else 'not wholly fused'}, backend {found.backend} "
        f"({found.runs_on})"
    )
    for note in () if found.fused else found.notes:
        say(f"note: {note}")
