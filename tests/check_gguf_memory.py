"""A made-up Q4_K_M mixture of 500 MB must take little more memory than its file. For Linux."""

import re
import sys
import tempfile
import time
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Type

from support import DATA, run_python
from support.gguf_writer import Contents, encoded

LAYERS, WIDTH, EXPERTS, INNER = 4, 1024, 128, 512
MOST_WEIGHTS, MOST_PEAK = 1.05, 1.25


def write(path):
    keys = {"block_count": LAYERS, "context_length": 4096, "embedding_length": WIDTH}
    keys |= {"attention.head_count": 8, "attention.layer_norm_rms_epsilon": 1e-6}
    keys |= {"expert_count": EXPERTS, "expert_used_count": 8}
    contents = Contents("qwen3moe", {}, {}).update({f"*.{key}": each for key, each in keys.items()})

    def add(name, kind, *shape):
        data = encoded(torch.empty(shape, device="meta").flatten(0, -2), kind)
        contents.tensors[f"{name}.weight"] = data.reshape(*shape[:-1], -1), kind

    add("token_embd", Type.Q4_K, 32000, WIDTH)
    add("output", Type.Q6_K, 32000, WIDTH)
    contents.add_floats("output_norm.weight", torch.ones(WIDTH))
    for layer in (f"blk.{index}" for index in range(LAYERS)):
        for part in ("q", "k", "v", "output"):
            add(f"{layer}.attn_{part}", Type.Q4_K, WIDTH, WIDTH)
        for part in ("gate", "up"):
            add(f"{layer}.ffn_{part}_exps", Type.Q4_K, EXPERTS, INNER, WIDTH)
        add(f"{layer}.ffn_down_exps", Type.Q6_K, EXPERTS, WIDTH, INNER)
        contents.add_floats(f"{layer}.ffn_gate_inp.weight", torch.randn(EXPERTS, WIDTH))
        for norm, size in {"attn": WIDTH, "ffn": WIDTH, "attn_q": 128, "attn_k": 128}.items():
            contents.add_floats(f"{layer}.{norm}_norm.weight", torch.ones(size))
    return contents.write(path)


def memory(kind):
    return 1024 * int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path):
    from xpu_llm import AutoModelForCausalLM, explain

    # What the first load imports is no cost of the weights.
    AutoModelForCausalLM.from_gguf(DATA / "gguf" / "mixtral.gguf")
    before, start, size = memory("VmRSS"), time.process_time(), path.stat().st_size
    model, _ = AutoModelForCausalLM.from_gguf(path)
    peak = (memory("VmHWM") - before) / size
    weights = sum(each.nbytes for each in model.state_dict().values()) / size
    seconds = time.process_time() - start
    print(f"{size / 1e6:.0f} MB in {seconds:.1f} CPU s: weights {weights:.3f}x, peak {peak:.3f}x")
    assert explain(model).fused and weights < MOST_WEIGHTS and peak < MOST_PEAK


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(run_python(__file__, write(Path(folder, "model.gguf"))), end="")
