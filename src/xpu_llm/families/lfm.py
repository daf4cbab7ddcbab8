"""LFM2 and its successors: short convolutions, with attention in every few layers."""

from typing import Any

from ..backends.ops import Routing
from .gguf import SIGMOID, Architecture, Keys, Names, Options
from .llama import LlamaLayer
from .mixtures import either_mlp
from .reading import experts_of
from .recurrent import short_conv_of
from .spec import ExpertsSpec, Family, Gating, Mixer


def _experts(block: Any) -> ExpertsSpec:
    router, bias = block.gate, block.expert_bias.detach() if block.use_expert_bias else None
    rule = bool(router.norm_topk_prob), router.routed_scaling_factor, bias
    return experts_of(block, Routing(router.top_k, "sigmoid", *rule), gating=Gating("silu"))


def _convolution(layer: Any, decoder: Any, index: int) -> Mixer | None:
    return short_conv_of(layer.conv) if hasattr(layer, "conv") else None


def _family(*norms_after: str) -> Family:
    norms, read_mlp = (
        ("operator_norm", "ffn_norm", *norms_after),
        either_mlp(_experts, "feed_forward"),
    )
    layer = LlamaLayer(norms, "by_type", read_mlp=read_mlp, read_mixer=_convolution)
    return Family(layer, final_norm="embedding_norm", owner_adds_nothing=True)


FAMILIES = {
    **dict.fromkeys(["lfm2", "lfm2_moe"], _family()),
    "lfm3": _family("post_operator_norm", "post_ffn_norm"),
}


def _gguf_options(keys: Keys) -> Options:
    keys.require("attention.sliding_window", 0)
    attends = keys.by_layer("attention.head_count_kv")
    options = keys.decoder("norm_eps") | {
        "layer_types": ["full_attention" if each else "conv" for each in attends],
        "conv_L_cache": keys.size("shortconv.l_cache"),
    }
    if dense := keys.last("ffn_down.weight"):
        # Some files' key has the width from before LFM2 adjusts it.
        options["intermediate_size"] = dense.shape[-1]
    if not keys.count("expert_count"):
        return options | {"block_auto_adjust_ff_dim": False}
    keys.require("expert_gating_func", SIGMOID)
    return (
        options
        | keys.experts()
        | {
            "num_dense_layers": keys.count("leading_dense_block_count"),
            "routed_scaling_factor": keys.real("expert_weights_scale", 1e6, 1.0) or 1.0,
        }
    )


def _gguf_lfm3(keys: Keys) -> Options:
    # First, because `decoder` would take the file's divisors for a scaling.
    ropes = {
        "full_attention": keys.proportional_rope(keys.head_dim),
        "sliding_attention": keys.local_rope(),
    }
    options = keys.decoder("norm_eps", rope_parameters=ropes, **keys.windows(0))
    kinds = zip(options["layer_types"], keys.by_layer("attention.head_count_kv"), strict=True)
    return options | {
        "layer_types": [kind if heads else "conv" for kind, heads in kinds],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "use_sandwich_norm": keys.has("post_ffw_norm.weight"),
    }


_NAMES: Names = {
    "embedding_norm": "output_norm|token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
}

GGUF = {
    "lfm2": Architecture("lfm2", _gguf_options, _NAMES),
    "lfm2moe": Architecture("lfm2_moe", _gguf_options, _NAMES),
    "lfm3": Architecture("lfm3", _gguf_lfm3, _NAMES),
}
