"""Splits a tiny model with llama.cpp's own tool, which conda-forge's `llama.cpp` has.

python tests/data/gguf_split/remake.py PATH/TO/llama-gguf-split
"""

import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from gguf import GGMLQuantizationType

from support import tiny
from support.gguf_writer import converted

HERE = Path(__file__).resolve().parent
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
model = tiny(**sizes, num_hidden_layers=1, num_key_value_heads=1)
whole = converted(model, GGMLQuantizationType.Q4_0).write(HERE / "whole.gguf")
for name, options in {"usual": [], "bare_first": ["--no-tensor-first-split"]}.items():
    command = [sys.argv[1], "--split", "--split-max-tensors", "7", *options, whole, HERE / name]
    subprocess.run(command, check=True)
