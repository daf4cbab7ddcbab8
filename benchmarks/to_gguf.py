"""Writes a Llama checkpoint as a quantized GGUF file, for llama.cpp to be timed on."""

import tempfile
from pathlib import Path

import gguf
import llama_cpp
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open


def _paired(weight, heads):
    """llama.cpp rotates neighbouring channels, where Transformers rotates a head's two halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _write_f16(folder, path):
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type != "llama":
        raise SystemExit(f"The comparison takes Llama models, and this is a {config.model_type}.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    # The benchmark feeds ids. Loading a tokenizer would also count against llama.cpp's load time.
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    rotated = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for shard in sorted(folder.glob("*.safetensors")):
        with safe_open(shard, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - it is not a dict
                weight = file.get_tensor(name)
                if heads := rotated.get(name.split(".")[-2]):
                    weight = _paired(weight, heads)
                stored = weight.to(torch.float32 if weight.ndim == 1 else torch.float16)
                writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(model, path, kind="Q4_0"):
    folder = Path(model)
    if not folder.is_dir():
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        floats, packed = Path(scratch, "f16.gguf"), Path(scratch, "packed.gguf")
        _write_f16(folder, floats)
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(packed), options):
            raise SystemExit(f"llama.cpp could not quantize {model} to {kind}.")
        packed.replace(path)
