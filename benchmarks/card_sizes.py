"""What `xpu-llm fit` gives for the shapes of some well-known models: the table of docs/choosing.md.

python benchmarks/card_sizes.py
"""

import contextlib
import io
import json
import tempfile

from transformers import AutoConfig

from xpu_llm import cli

FORMATS = ("auto", "q6_k", "sym_int8")
CONTEXTS = ("8192", "32768")


def qwen3(layers, hidden, heads, mlp, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}
    return AutoConfig.for_model("qwen3", dtype="bfloat16", **sizes, **others)


MODELS = {
    "Qwen3-4B": qwen3(36, 2560, 32, 9728, tie_word_embeddings=True),
    "Qwen3-8B": qwen3(36, 4096, 32, 12288),
    "Qwen3.5-9B": AutoConfig.for_model("qwen3_5_text", dtype="bfloat16"),
    "Qwen3-14B": qwen3(40, 5120, 40, 17408),
    "Qwen3-32B": qwen3(64, 5120, 64, 25600),
    "Qwen3.5-35B-A3B": AutoConfig.for_model("qwen3_5_moe_text", dtype="bfloat16"),
}


def forecast(config):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as text:
        config.save_pretrained(folder)
        cli.main(["fit", folder, "--json", "--gpu-memory", "24", "--context", *CONTEXTS])
    return json.loads(text.getvalue())


if __name__ == "__main__":
    print("| Model |", " | ".join([*FORMATS, *(f"{each} tokens" for each in CONTEXTS)]), "|")
    for name, config in MODELS.items():
        found = forecast(config)
        sizes = [found["weight_bytes"][each] for each in FORMATS]
        sizes += [found["cache_bytes"][each] + found["scratch_bytes"][each] for each in CONTEXTS]
        print(f"| {name} |", " | ".join(f"{each / 1e9:.1f}" for each in sizes), "|")
