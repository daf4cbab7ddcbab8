"""The memory and time that importing takes, on made-up mixtures with Qwen3-30B-A3B's widths.

Linux only. Each checkpoint is loaded by a new process, whose peak counts from after its imports.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import xpu_llm

_INTEGERS = {"bits": 4, "group_size": 128}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
CONFIGS = {
    "auto-round": {"quant_method": "auto-round", "sym": True, **_INTEGERS},
    "awq": {"quant_method": "awq", **_INTEGERS},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": {"targets": ["Linear"], "weights": _NVFP4}},
    },
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True},
}


def noise(dtype, *shape):
    words = torch.empty(math.prod(shape) * dtype.itemsize // 8, dtype=torch.int64)
    return words.random_().view(dtype).view(shape)


def parts_of(method, rows, columns):
    scales = torch.full((columns // 128, rows), 0.002).half()
    if method == "auto-round":
        zeros = torch.full((columns // 128, rows // 8), 0x77777777, dtype=torch.int32)
        return {
            "qweight": noise(torch.int32, columns // 8, rows),
            "qzeros": zeros,
            "scales": scales,
        }
    if method == "awq":
        words, zeros = (noise(torch.int32, each, rows // 8) for each in (columns, columns // 128))
        return {"qweight": words, "qzeros": zeros, "scales": scales}
    if method == "fp8":
        codes = (noise(torch.uint8, rows, columns) & 0xBF).view(torch.float8_e4m3fn)
        return {
            "weight": codes,
            "weight_scale_inv": torch.full((rows // 128, columns // 128), 0.02),
        }
    pairs = noise(torch.uint8, rows, columns // 2)
    if method == "nvfp4":
        return {
            "weight_packed": pairs,
            "weight_scale": torch.ones(rows, columns // 16).to(torch.float8_e4m3fn),
            "weight_global_scale": 200 + torch.rand(1),
        }
    state = {"blocksize": 64, "shape": [rows, columns], "nested_blocksize": 256}
    text, blocks = json.dumps(state | {"nested_offset": 0.02}).encode(), rows * columns // 64
    return {
        "weight": pairs.view(-1, 1),
        "weight.absmax": noise(torch.uint8, blocks),
        "weight.quant_map": torch.tensor(xpu_llm.quant.formats.FORMATS["nf4_g64"].levels.values),
        "weight.nested_absmax": torch.full((blocks // 256,), 0.01),
        "weight.nested_quant_map": torch.linspace(-1, 1, 256),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(text), dtype=torch.uint8),
    }


def write(folder, method, layers, experts):
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers, num_experts=experts, vocab_size=2048, dtype="bfloat16"
    )
    with torch.device("meta"):
        shapes = transformers.Qwen3MoeForCausalLM(config).state_dict()
    tensors = {}
    for key, outline in shapes.items():
        path, _, attribute = key.rpartition(".")
        matrices = {path: outline.shape} if path.endswith("_proj") else {}
        if outline.ndim == 3:
            names = ["gate_proj", "up_proj"] if attribute == "gate_up_proj" else [attribute]
            shape = outline.shape[1] // len(names), outline.shape[2]
            matrices = {f"{path}.{i}.{name}": shape for i in range(experts) for name in names}
        for name, shape in matrices.items():
            tensors |= {f"{name}.{k}": each for k, each in parts_of(method, *shape).items()}
        if not matrices:
            tensors[key] = (torch.randn(outline.shape) / 50 + (outline.ndim == 1)).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    config.quantization_config = CONFIGS[method]
    config.save_pretrained(folder)


def memory(entry):
    return 1024 * int(re.search(rf"{entry}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder, backend):
    # The model's code is no part of its weights.
    assert transformers.Qwen3MoeForCausalLM
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.process_time()
    model = xpu_llm.AutoModelForCausalLM.from_pretrained(folder, backend=backend)
    seconds, peak = time.process_time() - start, memory("VmHWM") - before
    found, size = xpu_llm.explain(model), (folder / "model.safetensors").stat().st_size
    assert found.fused
    ratios = f"{found.weight_bytes / size:.3f}x | {peak / size:.2f}x"
    print(f"| {folder.name} | {size / 1e6:.0f} MB | {ratios} | {seconds:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(CONFIGS))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--experts", type=int, default=48)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if options.measure:
        return measure(options.measure, options.backend)
    print("| Method | File | Weights | Peak | CPU seconds |\n|---|--:|--:|--:|--:|", flush=True)
    for method in options.methods:
        with tempfile.TemporaryDirectory() as temporary:
            (folder := Path(temporary, method)).mkdir()
            write(folder, method, options.layers, options.experts)
            again = [sys.executable, __file__, "--measure", folder, "--backend", options.backend]
            subprocess.run(again, check=True)


if __name__ == "__main__":
    main()
