"""Writes models as GGUF files, by the conventions of llama.cpp's converter."""

import json
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type

# The gguf package cannot encode most types, but any bytes are a block if its scales are sane. These
# are the offsets of a block's float16 scales, and a size that keeps the weights near 0.05.
_SCALES = {
    Type.IQ4_NL: ([0], 1e-3),
    Type.IQ4_XS: ([0], 1e-4),
    Type.IQ2_XXS: ([0], 2e-3),
    Type.Q2_K: ([80, 82], 5e-3),
    Type.Q3_K: ([108], 2e-3),
    Type.Q4_K: ([0, 2], 2e-4),
    Type.Q5_K: ([0, 2], 1e-4),
    Type.Q6_K: ([208], 5e-5),
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "norm_epsilon",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}


def encoded(weight, kind):
    """Rows of `kind`: `weight` rounded where the package can do that, and otherwise random."""
    if kind not in _SCALES:
        return gguf.quantize(weight.contiguous().numpy(), kind)
    (offsets, size), (weights, length) = _SCALES[kind], gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (weight.numel() // weights, length), dtype=torch.uint8).numpy()
    for offset in offsets:
        scales = (1 + torch.rand(len(blocks), 1)) * size / 2
        blocks[:, offset : offset + 2] = scales.half().view(torch.uint8).numpy()
    return blocks.reshape(len(weight), -1)


@dataclass
class Contents:
    architecture: str
    values: dict
    tensors: dict
    """Each one's data and type."""

    def update(self, values):
        """`*` in a key stands for the architecture, and None removes the key."""
        self.values |= {key.replace("*", self.architecture): v for key, v in values.items()}
        return self

    def add_floats(self, name, values):
        self.tensors[name] = np.asarray(values, np.float32), Type.F32
        return self

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.values.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _metadata(config):
    values = {f"*.{key}": getattr(config, name, None) for key, name in _KEYS.items()}
    if config.model_type == "gpt2":
        values["*.feed_forward_length"] = config.n_inner
        values["*.attention.layer_norm_epsilon"] = config.layer_norm_epsilon
    else:
        rope = config.rope_parameters
        values["*.rope.freq_base"] = float(rope.get("full_attention", rope)["rope_theta"])
    return values | {"tokenizer.ggml.model": "none"}


def converted(model, kind=Type.F32, **kinds):
    """`kinds` override by part, as `attn_v`. `model` is left with the file's values."""
    config = model.config
    architecture = config.model_type.removesuffix("_text")
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    tensors = {}
    for name, parameter in model.named_parameters():
        theirs = names.get_name(name.removeprefix("transformer."), (".weight", ".bias"))
        part = theirs.split(".")[-2]
        # A view of the parameter, with its rows in the file's order.
        view = parameter.detach()
        if architecture == "gpt2" and view.ndim == 2 and theirs.startswith("blk"):
            view = view.T
        shape = view.shape
        if architecture == "llama" and part in ("attn_q", "attn_k"):
            view = view.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
        offset = int(architecture.startswith("gemma") and "norm" in part)
        chosen = kinds.get(part, kind) if len(shape) == 2 else Type.F32
        data = encoded(view.reshape(shape) + offset, chosen)
        view.copy_(torch.from_numpy(gguf.dequantize(data, chosen)).view(view.shape) - offset)
        tensors[theirs] = data, chosen
    return Contents(architecture, {}, tensors).update(_metadata(config))


def real_model(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    """In Q8_0, with its tokenizer and chat template."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids, added, kinds = range(len(tokenizer)), tokenizer.added_tokens_decoder, gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    vocabulary = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokenizer.convert_ids_to_tokens(ids),
        "token_type": [int(kinds.CONTROL if each in added else kinds.NORMAL) for each in ids],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    values = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    values["tokenizer.chat_template"] = tokenizer.chat_template
    return converted(model, Type.Q8_0).update(values)
