"""Makes a Transformers config of a GGUF file's metadata, or refuses a key that it cannot honour.

Transformers' own table skips what it does not know, such as rope scaling, which changes the model.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf
import torch
import transformers

from .header import Header, damaged, unsupported
from .rope import LONGEST_CONTEXT, rope_parameters, theta_of

Options = dict[str, Any]

_WIDEST = 1 << 20
_LAYER = re.compile(r"blk\.(\d+)\.")
# Keys that change nothing, or nothing at these values.
_IDLE = {
    "rope.scaling.finetuned",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
}
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "rope.scaling.yarn_truncate": True,
    "tensor_data_layout": "Meta AI original pth",
}
# The prefixes of keys that describe no arithmetic, or that of another model.
_OTHER_OWNERS = {"general", "tokenizer", "split", "quantize", "imatrix", "training", "adapter"}
_OTHER_OWNERS |= set(gguf.MODEL_ARCH_NAMES.values())


class _Metadata:
    """An architecture's keys, and the sizes that all architectures have."""

    def __init__(self, header: Header, name: str) -> None:
        self.header, self.name = header, name
        self.layers = self.size("block_count")
        held = {found[1] for each in header.tensors if (found := _LAYER.match(each))}
        if self.layers != len(held):
            raise damaged(header.path, f"its block_count is {self.layers}, not {len(held)}")
        self.context = header.number(f"{name}.context_length", int, 1, LONGEST_CONTEXT)
        self.width = self.size("embedding_length")
        self.inner = self.size("feed_forward_length")
        self.heads = self.size("attention.head_count")
        self.kv_heads = self.size("attention.head_count_kv", self.heads)
        self.head_dim = self.size("attention.key_length", self.width // self.heads)
        if not self.head_dim or self.heads % self.kv_heads or self.heads > self.width:
            sizes = f"{self.heads} heads of {self.head_dim} channels, and {self.kv_heads} for keys"
            raise damaged(header.path, f"it claims {sizes}")
        self.require("attention.value_length", self.head_dim)

    def size(self, key: str, *default: int) -> int:
        return self.header.number(f"{self.name}.{key}", int, 1, _WIDEST, *default)

    def real(self, key: str, high: float, *default: float) -> float:
        return self.header.number(f"{self.name}.{key}", float, 0, high, *default)

    def require(self, key: str, value: int) -> None:
        if (given := self.size(key, value)) != value:
            raise unsupported(self.header.path, f"its {self.name}.{key} is {given}, not {value}")

    def window(self, default: int = 0) -> int | None:
        key = f"{self.name}.attention.sliding_window"
        return self.header.number(key, int, 0, LONGEST_CONTEXT, default) or None

    def has_biases(self, *parts: str) -> bool:
        found = [f"blk.0.{part}.bias" in self.header.tensors for part in parts]
        if any(found) != all(found):
            raise unsupported(self.header.path, f"only some of {', '.join(parts)} have a bias")
        return all(found)

    def check_nothing_is_left(self) -> None:
        for key in sorted(self.header.unread):
            owner, _, short = key.partition(".")
            value = self.header.values[key]
            if owner == self.name:
                is_idle = short in _IDLE or value == _NEUTRAL.get(short)
            else:
                # Uploaders add notes in text. Numbers come from forks, which rotate weights, say.
                is_idle = owner in _OTHER_OWNERS or isinstance(value, str)
            if not is_idle:
                raise unsupported(self.header.path, f"it sets {key!r} to {value!r:.40}")


_ATTENTION = "attn_q", "attn_k", "attn_v", "attn_output"


def _rotary(m: _Metadata, rotated: int | None = None) -> Options:
    rotated = rotated or m.head_dim
    m.require("rope.dimension_count", rotated)
    if rotated % 2 or rotated > m.head_dim:
        raise damaged(m.header.path, f"it rotates {rotated} of a head's {m.head_dim} channels")
    return {
        "hidden_size": m.width,
        "intermediate_size": m.inner,
        "num_hidden_layers": m.layers,
        "num_attention_heads": m.heads,
        "num_key_value_heads": m.kv_heads,
        "head_dim": m.head_dim,
        "max_position_embeddings": m.context,
        "rope_parameters": rope_parameters(m.header, m.name, rotated, m.context),
    }


def _with_rms_norm(m: _Metadata, rotated: int | None = None) -> Options:
    return _rotary(m, rotated) | {"rms_norm_eps": m.real("attention.layer_norm_rms_epsilon", 1)}


def _qwen3(m: _Metadata) -> Options:
    return _with_rms_norm(m) | {"attention_bias": m.has_biases(*_ATTENTION)}


def _llama(m: _Metadata) -> Options:
    return _qwen3(m) | {"mlp_bias": m.has_biases("ffn_gate", "ffn_up", "ffn_down")}


def _starcoder2(m: _Metadata) -> Options:
    return _rotary(m) | {
        "norm_epsilon": m.real("attention.layer_norm_epsilon", 1),
        "use_bias": m.has_biases(*_ATTENTION, "ffn_up", "ffn_down"),
        "sliding_window": m.window(),
    }


def _gpt2(m: _Metadata) -> Options:
    m.require("attention.key_length", m.width // m.heads)
    return {
        "n_embd": m.width,
        "n_inner": m.inner,
        "n_layer": m.layers,
        "n_head": m.heads,
        "n_positions": m.context,
        "layer_norm_epsilon": m.real("attention.layer_norm_epsilon", 1),
    }


def _phi3(m: _Metadata) -> Options:
    rotated = m.size("rope.dimension_count", m.head_dim)
    options = _with_rms_norm(m, rotated)
    rope = options["rope_parameters"]
    if rope["rope_type"] not in ("default", "longrope"):
        raise unsupported(m.header.path, f"it is a phi3 with {rope['rope_type']} rope scaling")
    rope["partial_rotary_factor"] = rotated / m.head_dim
    original = rope.get("original_max_position_embeddings", m.context)
    return options | {"original_max_position_embeddings": original, "sliding_window": m.window()}


def _later_gemma(m: _Metadata, window: int | None, period: int, layers_of_27b: int) -> Options:
    period = m.size("attention.sliding_window_pattern", period) if window else 1
    kinds = ["sliding_attention"] * (min(period, m.layers + 1) - 1) + ["full_attention"]
    # No key holds the scale of attention. As in llama.cpp, the depth tells the one exception.
    scalar = m.width // m.heads if m.layers == layers_of_27b else m.head_dim
    return _with_rms_norm(m) | {
        "sliding_window": window or m.context,
        "layer_types": [kinds[index % len(kinds)] for index in range(m.layers)],
        "query_pre_attn_scalar": scalar,
    }


def _gemma2(m: _Metadata) -> Options:
    return _later_gemma(m, m.window(4096), period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": m.real("attn_logit_softcapping", 1e6, 50.0) or None,
        "final_logit_softcapping": m.real("final_logit_softcapping", 1e6, 30.0) or None,
    }


def _gemma3(m: _Metadata) -> Options:
    options = _later_gemma(m, m.window(), period=6, layers_of_27b=62)
    local = {"rope_type": "default", "rope_theta": theta_of(m.header, "gemma3.rope.freq_base_swa")}
    return options | {
        "rope_parameters": {
            "full_attention": options["rope_parameters"],
            "sliding_attention": local,
        },
        "final_logit_softcapping": m.real("final_logit_softcapping", 1e6, 0.0) or None,
    }


@dataclass(frozen=True)
class Architecture:
    model_type: str
    options: Callable[[_Metadata], Options]
    paired: tuple[str, ...] = ()
    """The modules whose rows llama.cpp's converter reorders."""
    norm_offset: float = 0
    """What the converter adds to the weights of norms."""


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, paired=("q_proj", "k_proj")),
    "qwen2": Architecture("qwen2", _with_rms_norm),
    "qwen3": Architecture("qwen3", _qwen3),
    "starcoder2": Architecture("starcoder2", _starcoder2),
    "gpt2": Architecture("gpt2", _gpt2),
    "phi3": Architecture("phi3", _phi3),
    "gemma": Architecture("gemma", _with_rms_norm, norm_offset=1),
    "gemma2": Architecture("gemma2", _gemma2, norm_offset=1),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1),
}


def architecture_of(header: Header) -> str:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise unsupported(header.path, f"its type is {kind!r:.40}", "Use the model's own file")
    name = header.get("general.architecture", str)
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise unsupported(header.path, f"its architecture {name!r:.40} is not one of {known}")
    return name


def read_config(header: Header, name: str) -> Any:
    """Without special tokens, which belong to the vocabulary."""
    if "token_embd.weight" not in header.tensors:
        raise damaged(header.path, "it lacks token_embd.weight")
    metadata, architecture = _Metadata(header, name), ARCHITECTURES[name]
    rows = header.tensors["token_embd.weight"].rows
    options = architecture.options(metadata) | {
        "vocab_size": header.number(f"{name}.vocab_size", int, rows, rows, rows),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        # Norms and biases are F32 in the file, and any narrower dtype would round them.
        "dtype": torch.float32,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    metadata.check_nothing_is_left()
    if metadata.width % metadata.heads and name in ("llama", "gpt2", "gemma2", "gemma3"):
        cause = f"its {metadata.heads} heads do not divide its width, {metadata.width}"
        raise unsupported(header.path, cause)
    config = transformers.AutoConfig.for_model(architecture.model_type, **options)
    if options.get("attn_logit_softcapping"):
        # SDPA would skip the cap. Under this name the choice is saved with the model.
        config.attn_implementation = "eager"
    return config
