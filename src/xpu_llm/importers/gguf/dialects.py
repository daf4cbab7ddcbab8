"""Restates the files of Ollama and of older converters in the terms of today's llama.cpp."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .header import Header, Stored, damaged
from .views import Scattered

_ARCHITECTURES = {
    "gptoss": "gpt-oss",
    "glm4moelite": "deepseek2",
    "olmo3": "olmo2",
    "qwen25vl": "qwen2vl",
}
_KEYS = {
    "head_dim": "attention.key_length",
    "rope.freq_base_local": "rope.freq_base_swa",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# What Ollama's own code knows of these architectures.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6},
    "gptoss": {"rope.scaling.type": "yarn"},
    "qwen3vl": {"rope.dimension_sections": [24, 20, 20]},
    "qwen3vlmoe": {"rope.dimension_sections": [24, 20, 20]},
}
_TENSORS = {
    r"^(blk\.\d+)\.attn_out\.": r"\1.attn_output.",
    r"ffn_latent_in\.": "ffn_latent_down.",
    r"ffn_latent_out\.": "ffn_latent_up.",
    r"ssm_dt$": "ssm_dt.bias",
}
_TOWER_TENSORS = {
    r"^v\.(patch_embedding|patch_embed|patch_conv|patch_embd_0)\.": "v.patch_embd.",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm|merger\.ln_q)\.": "v.post_ln.",
    r"^v\.encoder_norm\.": "v.pre_ln.",
    r"^v\.merger\.(linear_fc1|mlp\.0)\.": "mm.0.",
    r"^v\.merger\.(linear_fc2|mlp\.2)\.": "mm.2.",
    r"^mm\.(mm_|linear_)": "mm.",
    r"^mm\.norm\.": "mm.input_norm.",
    r"\.merging_layer\.": ".",
    r"\.(layer_norm1|norm1|attn_norm)\.": ".ln1.",
    r"\.(layer_norm2|norm2|ffn_norm)\.": ".ln2.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.linear_fc": ".fc",
}
_PROJECTORS = {
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    "mistral3": "pixtral",
    "qwen25vl": "qwen2.5vl_merger",
    **dict.fromkeys(["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"], "qwen3vl_merger"),
}
_TOWER_KEYS = {
    "spatial_merge_size": "vision.spatial_merge_size",
    "vision.shortest_edge": "vision.image_min_pixels",
    "vision.longest_edge": "vision.image_max_pixels",
}
_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d+)\.weight")


def is_of_a_tower(name: str) -> bool:
    return name.startswith(("v.", "a.", "mm.", "model.vision_tower."))


def _own_keys(header: Header, name: str, renamed: Mapping[str, str]) -> dict[str, Any]:
    """Without their prefix. One that has llama.cpp's name already wins."""
    own = {k[len(name) + 1 :]: v for k, v in header.values.items() if k.startswith(f"{name}.")}
    return {renamed[key]: value for key, value in own.items() if key in renamed} | own


def _renamed(header: Header, patterns: Mapping[str, str]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for name, stored in header.tensors.items():
        for pattern, replacement in patterns.items():
            name = re.sub(pattern, replacement, name)
        if name in found:
            raise damaged(header.path, f"it holds {name!r} twice")
        found[name] = replace(stored, name=name)
    return found


def _stack_experts(tensors: dict[str, Stored]) -> None:
    """The first files of Mixtral have a tensor for each expert."""
    groups: dict[str, dict[int, Stored]] = defaultdict(dict)
    for name, stored in tensors.items():
        if found := _ONE_EXPERT.fullmatch(name):
            groups[f"{found[1]}_exps.weight"][int(found[2])] = stored
    for name, group in groups.items():
        experts = tuple(group[index] for index in range(len(group)) if index in group)
        if len(experts) == len(group) and len({(each.type, each.shape) for each in experts}) == 1:
            first = experts[0]
            shape = len(experts), *first.shape
            tensors.setdefault(name, Scattered(first.path, name, first.type, shape, 0, experts))
            for each in experts:
                del tensors[each.name]


def in_llama_cpp_terms(header: Header) -> Header:
    given = header.get("general.architecture", str)
    name = _ARCHITECTURES.get(given, given)
    own, tensors = _own_keys(header, given, _KEYS), _renamed(header, _TENSORS)
    defaults = dict(_DEFAULTS.get(given, {}))
    is_ollamas = any(map(is_of_a_tower, tensors)) or own.keys() & _KEYS or defaults.keys() - own
    if given == "gemma3" and is_ollamas and own.get("context_length") == 1 << 17:
        defaults |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    if given == "glm4moelite":
        # Its plain lengths are a head's, and these the latent's.
        own = {key: value for key, value in own.items() if not key.endswith("_length_mla")}
    if own.get("rope.scaling.type") in ("", "default"):
        own["rope.scaling.type"] = "none"
    values = {key: value for key, value in header.values.items() if not key.startswith(f"{given}.")}
    values |= {f"{name}.{key}": value for key, value in (defaults | own).items()}
    values["general.architecture"] = name
    _stack_experts(tensors)
    return Header(header.path, values, tensors)


def _unswapped(header: Header) -> dict[str, Stored]:
    """Early converters gave a tower's `ffn_up` and `ffn_down` each other's names."""
    down = header.tensors.get("v.blk.0.ffn_down.weight")
    width = header.values.get("clip.vision.embedding_length")
    if down is None or down.shape[-1] != width or down.rows == width:
        return header.tensors
    return _renamed(header, {"ffn_up": "\0", "ffn_down": "ffn_up", "\0": "ffn_down"})


def as_projector(header: Header) -> Header:
    """A projector's own file, or the tower in one of Ollama's."""
    given = header.get("general.architecture", str)
    if given not in _PROJECTORS or not any(name.startswith("v.") for name in header.tensors):
        return Header(header.path, header.values, _unswapped(header))
    own = _own_keys(header, given, _TOWER_KEYS)
    values = {
        f"clip.{key}": each for key, each in own.items() if key.startswith("vision.") and each
    }
    values |= {"general.architecture": "clip", "clip.projector_type": _PROJECTORS[given]}
    # This converter leaves a tower's rows as Transformers has them.
    values["clip.vision.has_paired_rows"] = False
    values["clip.use_silu"] = given in ("mistral3", "qwen25vl")
    tower = {name: each for name, each in header.tensors.items() if is_of_a_tower(name)}
    layers = header.list_of(f"{given}.vision.deepstack_visual_indexes", int, [])
    mergers = {rf"deepstack_merger\.{i}\.": f"deepstack.{each}." for i, each in enumerate(layers)}
    tensors = _renamed(Header(header.path, {}, tower), _TOWER_TENSORS | mergers)
    return Header(header.path, values, tensors)
