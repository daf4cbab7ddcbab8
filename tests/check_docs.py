"""Runs the README, and the pages of the manual that have commands, on a real model.

python tests/check_docs.py [docs/serving.md]

Larger models have tiny stand-ins. test_docs.py runs the other pages. It needs the `serve` and
`train` extras, and Debian's flite to speak.
"""

import os

# On a busy machine, threads would wait for each other. This must precede `import torch`.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import re
import sys
import tempfile
import time
from pathlib import Path

from support.docs_pages import PAGES
from support.docs_runner import SMALL, is_long, run_page, to_run

# A page that is not here has to print something.
PRINTS = {
    "README.md": "Paris",
    "docs/chat.md": r"(?s)Paris.*Nile",
    "docs/choosing.md": "q6_k",
    "docs/encoders.md": r"(?is)\[ ?0\.[4-9]\d+, +-?0\.[01].*Assistant:.*red.*weather is nice",
    "docs/lora.md": "21:15",
    "docs/structured-output.md": r"name='.+' continent='\w+'",
    "docs/command-line.md": r"(?is)Paris.*sym_int4.*Paris.*decode.*perplexity",
    "docs/serving.md": "Paris",
    # The same tokens on each of four ranks.
    "docs/parallelism.md": r"(?s)(tensor\(\[\[[\d,\s]+\]\]\))(.*?\1){3}",
}


def main(pages):
    for page in pages or [each for each in PAGES if each in PRINTS or is_long(each)]:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            printed = run_page(page, Path(folder), real=[SMALL])
        if not re.search(expected := PRINTS.get(page, r"\S"), printed):
            sys.exit(f"{page} does not print {expected}, but:\n{printed}")
        print(f"{page}: {len(to_run(page))} ran, in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
