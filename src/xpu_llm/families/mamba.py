"""Mamba-2, and the families that mix it with attention: Granite 4, Nemotron-H, Falcon-H1, Bamba."""

from dataclasses import replace
from typing import Any

from torch import nn

from .gguf import (
    PAIRED,
    SIGMOID,
    Architecture,
    Keys,
    Names,
    Options,
    experts_names,
    log_decay,
    mlp_names,
)
from .llama import GRANITE, LlamaLayer
from .mixtures import granite_mlp, sigmoid_experts
from .reading import attention_of, first_of, mlp_of, norm_of, rope_of
from .recurrent import mamba_of
from .spec import Block, BlockList, Family, Mixer, NotFusable, SumSpec


def _mamba(layer: Any, decoder: Any, index: int) -> Mixer | None:
    module = first_of(layer, "mamba")
    return None if module is None else mamba_of(module)


def _single_block(layer: Any, decoder: Any, index: int) -> BlockList:
    module = layer.mixer
    body: Any = None
    if hasattr(module, "conv1d"):
        body = mamba_of(module)
    elif hasattr(module, "q_proj"):
        body = attention_of(module)
    elif hasattr(module, "experts"):
        latent = module.fc1_latent_proj, module.fc2_latent_proj
        body = replace(
            sigmoid_experts(module), latent=None if isinstance(latent[0], nn.Identity) else latent
        )
    return BlockList((Block(body or mlp_of(module), norm_of(layer.norm)),))


def _falcon_layer(layer: Any, decoder: Any, index: int) -> BlockList:
    module, scale, norm = (
        layer.self_attn,
        layer.attention_in_multiplier,
        norm_of(layer.input_layernorm),
    )
    if scale != 1 and module.config.attention_bias:
        raise NotFusable("its attention has both biases and an attention_in_multiplier")
    scales = scale, scale * module.key_multiplier, scale
    attention = attention_of(module, rope=rope_of(decoder, index), qkv_scales=scales)
    mixers = (
        Block(attention, norm, scale=layer.attn_out_multiplier),
        Block(mamba_of(layer.mamba), norm, scale=layer.ssm_out_multiplier),
    )
    mlp = replace(mlp_of(layer.feed_forward), gate_scale=layer.feed_forward.gate_multiplier)
    last = Block(mlp, norm_of(layer.pre_ff_layernorm), scale=layer.feed_forward.down_multiplier)
    return BlockList((Block(SumSpec(mixers)), last))


_BAMBA = LlamaLayer(
    ("input_layernorm", "pre_ff_layernorm"),
    read_mlp=lambda layer: mlp_of(layer.feed_forward),
    read_mixer=_mamba,
)

FAMILIES = {
    **dict.fromkeys(
        ["mamba2", "nemotron_h"],
        Family(_single_block, final_norm="norm_f", owner_steps_plainly=True),
    ),
    "bamba": Family(_BAMBA, final_norm="final_layernorm", owner_steps_plainly=True),
    "falcon_h1": Family(
        _falcon_layer,
        final_norm="final_layernorm",
        owner_steps_plainly=True,
        scale_embeddings=lambda decoder, embeddings: embeddings * decoder.embedding_multiplier,
        finish_logits=lambda model, logits: logits.mul_(model.model.lm_head_multiplier),
    ),
    "granitemoehybrid": replace(
        GRANITE, read_layer=LlamaLayer(read_mlp=granite_mlp, read_mixer=_mamba)
    ),
}


def _scan(keys: Keys, words: str) -> Options:
    """`words` are the config's for the heads, their width, the groups, the state and the kernel."""
    heads, groups = keys.size("ssm.time_step_rank"), keys.size("ssm.group_count")
    if heads % groups:
        keys.doubt(f"it claims {heads} heads in {groups} groups")
    sizes = keys.size("ssm.inner_size") // heads, groups, keys.size("ssm.state_size")
    return dict(zip(words.split(), (heads, *sizes, keys.size("ssm.conv_kernel")), strict=True))


def _mamba_options(keys: Keys) -> Options:
    words = "mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state mamba_d_conv"
    return _scan(keys, words) | {"mamba_expand": keys.size("ssm.inner_size") // keys.width}


def _gguf_mamba2(keys: Keys) -> Options:
    return _scan(keys, "num_heads head_dim n_groups state_size conv_kernel") | {
        "hidden_size": keys.width,
        "num_hidden_layers": keys.layers,
        "expand": keys.size("ssm.inner_size") // keys.width,
        "layer_norm_epsilon": keys.epsilon,
    }


def _gguf_nemotron(keys: Keys) -> Options:
    has_experts = keys.count("expert_count") > 0
    layers = zip(
        keys.by_layer("feed_forward_length"), keys.by_layer("attention.head_count_kv"), strict=True
    )
    mlp = "moe" if has_experts else "mlp"
    kinds = [
        mlp if inner else "full_attention" if heads else "linear_attention"
        for inner, heads in layers
    ]
    options = keys.sizes() | {
        **_scan(keys, "mamba_num_heads mamba_head_dim n_groups ssm_state_size conv_kernel"),
        "layers_block_type": kinds,
        "intermediate_size": keys.in_all_layers("feed_forward_length", 1),
        "layer_norm_epsilon": keys.epsilon,
        "mlp_bias": keys.has("ffn_down.bias"),
    }
    if not has_experts:
        return options
    latent = keys.last("ffn_latent_down.weight")
    return options | {
        **keys.experts("n_routed_experts"),
        **keys.routing(SIGMOID),
        "moe_shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "moe_latent_size": latent and latent.rows,
    }


def _gguf_falcon(keys: Keys) -> Options:
    """The converter has put all of its multipliers into the weights."""
    return keys.decoder() | {
        **_mamba_options(keys),
        "mamba_d_ssm": keys.size("ssm.inner_size"),
        "mamba_rms_norm": keys.has("ssm_norm.weight"),
        "mamba_norm_before_gate": False,
    }


def _granite_multipliers(keys: Keys) -> Options:
    return {
        "attention_multiplier": keys.real("attention.scale", 1e6, 0.0) or keys.head_dim**-0.5,
        "embedding_multiplier": keys.real("embedding_scale", 1e6, 0.0) or 1.0,
        "residual_multiplier": keys.real("residual_scale", 1e6, 0.0) or 1.0,
        "logits_scaling": keys.real("logit_scale", 1e6, 0.0) or 1.0,
    }


def _granite_experts(keys: Keys) -> Options:
    options = (
        keys.experts("num_local_experts", "intermediate_size") if keys.count("expert_count") else {}
    )
    shared = keys.last("ffn_down_shexp.weight" if options else "ffn_down.weight")
    return options | {"shared_intermediate_size": shared.shape[-1] if shared else 0}


def _gguf_granite(keys: Keys) -> Options:
    """Any of its architectures can stand for a type with or without experts, scans and rope."""
    has_rope, has_scans = keys.flag("rope.scaling.finetuned", True), keys.has("ssm_in.weight")
    attends = keys.by_layer("attention.head_count_kv", keys.heads)
    if has_scans and has_rope and not keys.sets("logit_scale"):
        options = keys.decoder(is_partial=True, model_type="bamba") | _mamba_options(keys)
        # Transformers' Bamba always rotates half of a head.
        options["rope_parameters"]["partial_rotary_factor"] = 0.5
        return options | {"attn_layer_indices": [i for i, heads in enumerate(attends) if heads]}
    options = keys.decoder() | _granite_multipliers(keys) | _granite_experts(keys)
    if has_scans or not has_rope:
        return (
            {"num_local_experts": 0}
            | options
            | {
                **(_mamba_options(keys) if has_scans else {"mamba_n_heads": 1}),
                "model_type": "granitemoehybrid",
                "position_embedding_type": "rope" if has_rope else "nope",
                "layer_types": [
                    "full_attention" if each else "linear_attention" for each in attends
                ],
            }
        )
    if not keys.count("expert_count"):
        return options | {"model_type": "granite", "mlp_bias": keys.has("ffn_down.bias")}
    is_shared = options["shared_intermediate_size"] > 0
    return options | {"model_type": "granitemoeshared" if is_shared else "granitemoe"}


def _gguf_granite_swa(keys: Keys) -> Options:
    options = keys.decoder(**keys.windows(4)) | _granite_multipliers(keys)
    thetas = [keys.theta * each for each in keys.pattern("attention.rope_pattern", 0)]
    if keys.count("expert_count"):
        options |= _granite_experts(keys) | {"model_type": "granitemoe_swa"}
    return options | {"layer_rope_theta": thetas}


def _scan_names(module: str) -> Names:
    return {
        f"{module}.in_proj": "ssm_in",
        f"{module}.conv1d": "ssm_conv1d",
        f"{module}.dt_bias": "ssm_dt.bias",
        f"{module}.A_log": lambda place: log_decay(place("ssm_a")),
        f"{module}.D": "ssm_d",
        f"{module}.norm": "ssm_norm",
        f"{module}.out_proj": "ssm_out",
    }


_MIXER_NAMES: Names = {
    "norm": "attn_norm",
    **_scan_names("mixer"),
    **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
    "mixer.o_proj": "attn_output",
    **mlp_names("mixer"),
    **mlp_names("mixer.shared_experts", "_shexp"),
    **experts_names("mixer.experts"),
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
}
_GRANITE_NAMES: Names = {
    **PAIRED,
    **_scan_names("mamba"),
    **experts_names("block_sparse_moe.experts"),
    "block_sparse_moe.router": "ffn_gate_inp",
    "shared_mlp.input_linear": "ffn_gate_shexp+ffn_up_shexp|ffn_up_shexp|ffn_gate+ffn_up",
    "shared_mlp.output_linear": "ffn_down_shexp|ffn_down",
}

GGUF = {
    **dict.fromkeys(
        ["granite", "granitemoe", "granitehybrid"],
        Architecture("granite", _gguf_granite, _GRANITE_NAMES),
    ),
    **dict.fromkeys(
        ["nemotron_h", "nemotron_h_moe"], Architecture("nemotron_h", _gguf_nemotron, _MIXER_NAMES)
    ),
    "falcon-h1": Architecture("falcon_h1", _gguf_falcon, _scan_names("mamba")),
    "granite_swa": Architecture("granite_swa", _gguf_granite_swa, _GRANITE_NAMES),
    "mamba2": Architecture("mamba2", _gguf_mamba2, _MIXER_NAMES),
}
