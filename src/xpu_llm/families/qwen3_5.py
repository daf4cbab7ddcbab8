"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .gguf import Architecture, Keys, Names, Options, Place, dealt, log_decay
from .llama import LlamaLayer, with_axes
from .mixtures import either_mlp, qwen_experts, softmax_experts
from .reading import attention_of, rope_of
from .recurrent import delta_net_of
from .spec import Family, Mixer


def _mixer(layer: Any, decoder: Any, index: int, multimodal: bool) -> Mixer:
    if hasattr(layer, "linear_attn"):
        return delta_net_of(layer.linear_attn)
    rope = rope_of(decoder, index, multimodal=multimodal)
    return attention_of(layer.self_attn, weight_offset=1, rope=rope, gated=True)


def _family(multimodal: bool) -> Family:
    read_mixer = partial(_mixer, multimodal=multimodal)
    layer = LlamaLayer(weight_offset=1, read_mlp=either_mlp(softmax_experts), read_mixer=read_mixer)
    return Family(layer, norm_weight_offset=1, owner_adds_nothing=multimodal)


FAMILIES = {
    "qwen3_next": _family(multimodal=False),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], _family(multimodal=True)),
}


def delta_net_options(keys: Keys) -> Options:
    """Of a whole decoder."""
    keys.require("ssm.v_head_reordered", True)
    if keys.sets("attention.recurrent_layers"):
        recurs = keys.by_layer("attention.recurrent_layers")
    else:
        recurs = keys.pattern("full_attention_interval", 4)
    key_heads, heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    if heads % key_heads:
        keys.doubt(f"it claims {heads} heads for values, and {key_heads} for keys")
    options = keys.decoder(is_partial=True) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
    }
    if keys.prefix != "qwen35":
        options |= qwen_experts(keys)
    return options if keys.prefix == "qwen3next" else with_axes(keys, options, True)


def _by_key_head(config: Any, indices: Any, start: int = 0) -> Any:
    """From `start` on, the file has each key head's first value head, then each one's second."""
    groups, tail = config.linear_num_key_heads, indices[start:]
    tail = tail.reshape(config.linear_num_value_heads // groups, groups, -1).swapaxes(0, 1)
    return np.concatenate([indices[:start], tail.ravel()])


def _values(name: str, follow_keys: bool = False) -> Callable[[Place], Any]:
    def read(place: Place) -> Any:
        config = place.config
        start = follow_keys * 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return place(name).reordered(partial(_by_key_head, config, start=start))

    return read


def _qkvz(place: Place) -> Any:
    if place.has("ssm_in"):
        return place("ssm_in")
    config = place.config
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    sizes = keys, keys, config.linear_num_value_heads * config.linear_value_head_dim
    both = place("attn_qkv+attn_gate")
    return both.reordered(lambda rows: dealt(rows, config.linear_num_key_heads, sizes))


_NEXT_NAMES: Names = {
    "linear_attn.in_proj_qkvz": _qkvz,
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": lambda place: log_decay(place("ssm_a")),
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
DELTA_NET_NAMES: Names = {
    "linear_attn.in_proj_qkv": _values("attn_qkv", follow_keys=True),
    "linear_attn.in_proj_z": _values("attn_gate"),
    "linear_attn.in_proj_b": _values("ssm_beta"),
    "linear_attn.in_proj_a": _values("ssm_alpha"),
    "linear_attn.conv1d": _values("ssm_conv1d", follow_keys=True),
    "linear_attn.dt_bias": _values("ssm_dt.bias"),
    "linear_attn.A_log": lambda place: log_decay(_values("ssm_a")(place)),
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": lambda place: place("ssm_out").with_columns(
        partial(_by_key_head, place.config)
    ),
}
RAISED_NORMS = r"(?<!linear_attn\.)norm(_key|_query|_conv)?\.weight$"

GGUF = {
    name: Architecture(model_type, delta_net_options, names, RAISED_NORMS, has_mtp=True)
    for name, model_type, names in [
        ("qwen3next", "qwen3_next", _NEXT_NAMES),
        ("qwen35", "qwen3_5_text", DELTA_NET_NAMES),
        ("qwen35moe", "qwen3_5_moe_text", DELTA_NET_NAMES),
    ]
}
