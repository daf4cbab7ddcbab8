"""Writes a Llama checkpoint as a quantized GGUF file, for llama.cpp to be timed on.

python benchmarks/to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct out.gguf --pre-tokenizer smollm
"""

import argparse
import tempfile
from functools import partial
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


def _add_tokenizer(writer, folder, size, pre_tokenizer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if type(tokenizer.backend_tokenizer.decoder).__name__ != "ByteLevel":
        raise SystemExit("Only a byte-level BPE tokenizer can be included.")
    tokens, types = [f"[PAD{index}]" for index in range(size)], [gguf.TokenType.UNUSED] * size
    for token, index in tokenizer.get_vocab().items():
        tokens[index], types[index] = token, gguf.TokenType.NORMAL
    for index, added in tokenizer.added_tokens_decoder.items():
        types[index] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def new_writer(path, architecture, config):
    """With the metadata that every architecture has."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config.head_dim * rope.get("partial_rotary_factor", 1)))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    return writer


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_f16(folder, pre_tokenizer, path):
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type != "llama":
        raise SystemExit(f"The comparison takes Llama models, and this is a {config.model_type}.")
    writer = new_writer(path, "llama", config)
    writer.add_feed_forward_length(config.intermediate_size)
    if pre_tokenizer:
        _add_tokenizer(writer, folder, config.vocab_size, pre_tokenizer)
    else:
        # The benchmark feeds ids. Loading a tokenizer would count against llama.cpp's load time.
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
    finish(writer)


def write_quantized(write_f16, path, kind):
    """Runs llama.cpp's own quantizer on the file that `write_f16(path)` makes."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        floats, packed = Path(scratch, "f16.gguf"), Path(scratch, "packed.gguf")
        write_f16(floats)
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(packed), options):
            raise SystemExit(f"llama.cpp could not quantize {path.name} to {kind}.")
        packed.replace(path)


def write_gguf(model, path, kind="Q4_0", pre_tokenizer=None):
    """`pre_tokenizer`, llama.cpp's name for the way that text is split, includes the tokenizer."""
    folder = Path(model)
    if not folder.is_dir():
        patterns = ["*.json", "*.jinja", "*.safetensors"]
        folder = Path(snapshot_download(model, allow_patterns=patterns))
    write_quantized(partial(_write_f16, folder, pre_tokenizer), path, kind)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("path", type=Path)
    parser.add_argument("--kind", default="Q4_0", help="such as Q4_K_M")
    parser.add_argument("--pre-tokenizer", help="include the tokenizer: smollm, llama-bpe, ...")
    write_gguf(**vars(parser.parse_args()))
