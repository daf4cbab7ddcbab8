"""The vision towers of llama.cpp's projector files, by `clip.projector_type`."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from .gguf import Keys, Names, Options, Place, by_module, mlp_names, unpaired


@dataclass(frozen=True)
class Projector:
    model_types: Mapping[str, str]
    """The whole model's, by the language model's."""
    tokens: Mapping[str, str]
    """By the role that the config and the tokenizer give each."""
    options: Callable[[Keys, Options], Options]
    """The config's, given the tower's keys and the language model's options."""
    processor: Callable[[Keys, Any, Any], Any]
    """Given those keys, the config and the tokenizer."""
    names: Names
    """Those that `TOWER_NAMES` lacks, or has otherwise."""


TOWER_NAMES: Names = {
    **by_module(
        {
            "ln1": "norm1 layer_norm1 attention_norm input_layernorm",
            "ln2": "norm2 layer_norm2 ffn_norm pre_feedforward_layernorm",
            "attn_q": "self_attn.q_proj",
            "attn_k": "self_attn.k_proj",
            "attn_v": "self_attn.v_proj attention.v_proj",
            "attn_qkv|attn_q+attn_k+attn_v": "attn.qkv",
            "attn_out": "attn.proj self_attn.out_proj self_attn.o_proj attention.o_proj",
            "ffn_up": "mlp.fc1 mlp.linear_fc1",
            "ffn_down": "mlp.fc2 mlp.linear_fc2",
            "v.patch_embd": "embeddings.patch_embedding patch_conv",
            "v.position_embd": "embeddings.position_embedding pos_embed",
            "v.post_ln": "post_layernorm merger.norm merger.ln_q",
        }
    ),
    **mlp_names("mlp"),
    **mlp_names("feed_forward"),
}


def _tower(keys: Keys) -> Options:
    # The width of the MLP is wrong or missing in some files' keys.
    return {
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.rows("v.blk.0.ffn_up.weight"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": keys.size("attention.head_count"),
        "patch_size": keys.size("patch_size"),
    }


def _colours(keys: Keys) -> Options:
    found = {key: keys.listed(key, float, []) for key in ("image_mean", "image_std")}
    return {key: values for key, values in found.items() if values}


def _with_template(processor: Any, tokenizer: Any, **parts: Any) -> Any:
    return processor(tokenizer=tokenizer, chat_template=tokenizer.chat_template, **parts)


def _qwen_tower(keys: Keys, text: Options, generation: float) -> Options:
    tower = _tower(keys)
    tower["depth"], tower["num_heads"] = map(
        tower.pop, ("num_hidden_layers", "num_attention_heads")
    )
    tower["spatial_merge_size"] = keys.size("spatial_merge_size", 2)
    if generation == 2:
        width, inner = tower["hidden_size"], tower.pop("intermediate_size")
        tower |= {
            "embed_dim": width,
            "hidden_size": text["hidden_size"],
            "mlp_ratio": inner // width,
        }
        return {"vision_config": tower}
    tower["out_hidden_size"] = text["hidden_size"]
    if generation == 2.5:
        period = keys.size("n_wa_pattern", 8)
        whole = [*range(period - 1, tower["depth"], period)]
        tower["fullatt_block_indexes"] = keys.listed("fullatt_block_indexes", int, whole)
        tower["window_size"] = keys.size("window_size", 112)
        return {"vision_config": tower}
    tower["num_position_embeddings"] = keys.rows("v.position_embd.weight")
    if text["model_type"].startswith("qwen3_vl"):
        found = (re.match(r"v\.deepstack\.(\d+)\.", name) for name in keys.header.tensors)
        tower["deepstack_visual_indexes"] = sorted({int(each[1]) for each in found if each})
    return {"vision_config": tower}


def _qwen_patches(place: Place) -> Any:
    """llama.cpp has a tensor for each of two frames. Ollama joins outputs and colours instead."""
    first = place("v.patch_embd")
    if len(place.shape) == 1:
        return first
    if place.has("v.patch_embd.weight.1"):
        return first.map(lambda *frames: torch.stack(frames, 2), place("v.patch_embd.weight.1"))
    return first.map(lambda weight: weight.unflatten(0, (-1, 3)))


def _deepstack(part: str) -> Callable[[Place], Any]:
    return lambda at: at(f"v.deepstack.{at.config.deepstack_visual_indexes[at.index]}.{part}")


def _qwen_processor(keys: Keys, config: Any, tokenizer: Any, generation: float) -> Any:
    tower, is_new = config.vision_config, generation >= 3
    shared = {"patch_size": tower.patch_size, "merge_size": tower.spatial_merge_size}
    shared |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} if is_new else {}
    shared |= _colours(keys)
    # The limits that Qwen publishes, in pixels.
    least, most = (1 << 16, 1 << 24) if is_new else (56 * 56, 3584 * 3584)
    size = {
        "shortest_edge": keys.count("image_min_pixels", 0, 1 << 30) or least,
        "longest_edge": keys.count("image_max_pixels", 0, 1 << 30) or most,
    }
    name = {2: "Qwen2VL", 2.5: "Qwen2_5_VL", 3: "Qwen3VL"}[generation]
    video = transformers.Qwen3VLVideoProcessor if is_new else transformers.Qwen2VLVideoProcessor
    return _with_template(
        getattr(transformers, f"{name}Processor"),
        tokenizer,
        image_processor=transformers.Qwen2VLImageProcessor(size=size, **shared),
        video_processor=video(**shared),
    )


def _qwen(generation: float, *model_types: str) -> Projector:
    # Both older generations have one architecture for their language models.
    types = {"qwen2_vl_text" if generation < 3 else f"{each}_text": each for each in model_types}
    tokens = {role: f"<|{role}_pad|>" for role in ("image", "video")}
    tokens |= {role: f"<|{role}|>" for role in ("vision_start", "vision_end")}
    names: Names = {
        "patch_embed.proj": _qwen_patches,
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
        "merger.mlp.*": lambda place: place(f"mm.{place.index}"),
        "deepstack_merger_list.*.norm": _deepstack("norm"),
        "deepstack_merger_list.*.linear_fc1": _deepstack("fc1"),
        "deepstack_merger_list.*.linear_fc2": _deepstack("fc2"),
    }

    def options(keys: Keys, text: Options) -> Options:
        own = {"model_type": f"{types[text['model_type']]}_text"}
        return _qwen_tower(keys, text, generation) | {"text_config": text | own}

    return Projector(types, tokens, options, partial(_qwen_processor, generation=generation), names)


def _gemma3(keys: Keys, text: Options) -> Options:
    tower = _tower(keys) | {
        "image_size": keys.size("image_size"),
        "layer_norm_eps": keys.real("attention.layer_norm_epsilon", 1, 1e-6),
        "vision_use_head": False,
    }
    side = tower["image_size"] // tower["patch_size"] // keys.size("projector.scale_factor", 4)
    return {"vision_config": tower, "mm_tokens_per_image": side**2}


def _gemma3_processor(keys: Keys, config: Any, tokenizer: Any) -> Any:
    size = dict.fromkeys(("height", "width"), config.vision_config.image_size)
    return _with_template(
        transformers.Gemma3Processor,
        tokenizer,
        image_processor=transformers.Gemma3ImageProcessor(size=size, **_colours(keys)),
        image_seq_length=config.mm_tokens_per_image,
    )


def _gemma4(keys: Keys, text: Options) -> Options:
    tower = _tower(keys)
    heads = tower["num_attention_heads"]
    tower |= {
        "num_key_value_heads": heads,
        "head_dim": keys.rows("v.blk.0.attn_q.weight") // heads,
        "rms_norm_eps": keys.real("attention.layer_norm_epsilon", 1, 1e-6),
        "pooling_kernel_size": keys.size("projector.scale_factor", 3),
        "position_embedding_size": keys.rows("v.position_embd.weight") // 2,
        "use_clipped_linears": keys.has("attn_q.input_max"),
        "standardize": keys.has("v.std_bias"),
    }
    if tower["use_clipped_linears"]:
        # Ollama's files have the limits twice.
        keys.consumed.add("v.clamp_data")
    # No key says so, but a picture sees itself whole in the models without per-layer inputs.
    sight = None if text["hidden_size_per_layer_input"] else "vision"
    return {"vision_config": tower, "text_config": text | {"use_bidirectional_attention": sight}}


def _gemma4_processor(keys: Keys, config: Any, tokenizer: Any) -> Any:
    tower = config.vision_config
    sizes = {"patch_size": tower.patch_size, "pooling_kernel_size": tower.pooling_kernel_size}
    return _with_template(
        transformers.Gemma4Processor,
        tokenizer,
        image_processor=transformers.Gemma4ImageProcessor(**sizes),
        video_processor=transformers.Gemma4VideoProcessor(**sizes),
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
    )


def _gemma4_patches(place: Place) -> Any:
    return place("v.patch_embd").map(lambda weight: weight.permute(0, 2, 3, 1).flatten(1))


def _pixtral(keys: Keys, text: Options) -> Options:
    if not keys.has("mm.patch_merger.weight"):
        keys.refuse("it is the first Pixtral, which merges no patches")
    # Transformers takes this row from the language model's embedding.
    keys.consumed.add("v.token_embd.img_break")
    tower = _tower(keys) | {
        "model_type": "pixtral",
        "image_size": keys.size("image_size"),
        "hidden_act": "silu" if keys.header.get("clip.use_silu", bool, False) else "gelu",
    }
    merged = keys.stored("mm.patch_merger.weight").shape[-1] // tower["hidden_size"]
    return {
        "vision_config": tower,
        "spatial_merge_size": math.isqrt(merged),
        "multimodal_projector_bias": keys.has("mm.1.bias"),
    }


def _pixtral_rows(name: str, place: Place) -> Any:
    is_paired = place.keys.flag("has_paired_rows", True)
    return unpaired(place(name), place.config.head_dim) if is_paired else place(name)


def _pixtral_processor(keys: Keys, config: Any, tokenizer: Any) -> Any:
    tower = config.vision_config
    size = {"longest_edge": keys.size("preproc_image_size", tower.image_size)}
    images = transformers.PixtralImageProcessor(
        size=size, patch_size=tower.patch_size, **_colours(keys)
    )
    return _with_template(
        transformers.PixtralProcessor,
        tokenizer,
        image_processor=images,
        patch_size=tower.patch_size,
        spatial_merge_size=config.spatial_merge_size,
    )


PROJECTORS = {
    "gemma3": Projector(
        {"gemma3_text": "gemma3"},
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        _gemma3,
        _gemma3_processor,
        {
            "multi_modal_projector.mm_input_projection_weight": "mm.input_projection",
            "multi_modal_projector.mm_soft_emb_norm": lambda place: place("mm.soft_emb_norm").map(
                lambda weight: weight - 1
            ),
        },
    ),
    "gemma4v": Projector(
        {"gemma4_text": "gemma4"},
        {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
        | {"video": "<|video|>", "audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"},
        _gemma4,
        _gemma4_processor,
        {
            "patch_embedder.input_proj": _gemma4_patches,
            "patch_embedder.position_embedding_table": "v.position_embd",
            "self_attn.q_norm": "attn_q_norm",
            "self_attn.k_norm": "attn_k_norm",
            "post_attention_layernorm": "attn_post_norm",
            "post_feedforward_layernorm": "ffn_post_norm",
            "std_bias": "v.std_bias",
            "std_scale": "v.std_scale",
            "embed_vision.embedding_projection": "mm.input_projection",
        },
    ),
    "pixtral": Projector(
        dict.fromkeys(["llama", "mistral", "ministral3", "mistral4"], "mistral3"),
        {"image": "[IMG]"},
        _pixtral,
        _pixtral_processor,
        {
            "ln_pre": "v.pre_ln",
            "attention.q_proj": partial(_pixtral_rows, "attn_q"),
            "attention.k_proj": partial(_pixtral_rows, "attn_k"),
            "multi_modal_projector.norm": "mm.input_norm",
            "multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger",
            "multi_modal_projector.linear_1": "mm.1",
            "multi_modal_projector.linear_2": "mm.2",
        },
    ),
    "qwen2vl_merger": _qwen(2, "qwen2_vl"),
    "qwen2.5vl_merger": _qwen(2.5, "qwen2_5_vl"),
    "qwen3vl_merger": _qwen(3, "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"),
}
