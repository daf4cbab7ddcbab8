"""Runs the examples of a long context, of GGUF and of Whisper, and checks what they print.

python3 scripts/run.py tests/check_examples.py

It makes their input files, and needs Debian's flite to speak.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support.gguf_writer import real_model

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def output_of(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(f"-- {example}\n{output}", flush=True)
    return output


def check_long_context():
    output = output_of("long_context.py")
    assert int(re.search(r"([\d,]+) tokens", output)[1].replace(",", "")) > 4000
    normal, fp8 = map(int, re.findall(r"takes (\d+) MB, and the code is 7291", output))
    assert fp8 < 0.6 * normal


def check_gguf(folder):
    output = output_of("gguf_file.py", real_model().write(folder / "model.gguf"))
    assert re.search(r"fused +yes\nlow_bit +sym_int8", output) and "Paris" in output


def check_whisper(folder):
    # This voice has 8,000 samples a second, so the example must resample it.
    words, path = "the weather is nice today", folder / "speech.wav"
    subprocess.run(["flite", "-voice", "kal", "-t", words, "-o", path], check=True)
    output = output_of("transcribe.py", path)
    assert re.search(r"low_bit +sym_int8", output) and words in output.lower()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check_long_context()
        check_gguf(Path(scratch))
        check_whisper(Path(scratch))
