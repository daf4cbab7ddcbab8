"""Keeps the GGUF files that the benchmarks make, since a large one takes minutes."""

import re
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / ".cache"


def gguf_of(model, kind):
    path = FOLDER / (re.sub(r"\W+", "-", model) + f"-{kind}.gguf")
    if not path.exists():
        from to_gguf import write_gguf

        FOLDER.mkdir(exist_ok=True)
        write_gguf(model, path, kind)
    return path
