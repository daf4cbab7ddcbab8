"""Tiny random Qwen-1 and Phi-3-small models. A few dozen tokens reach their long-context paths."""

import json

import transformers
from safetensors.torch import save_file

from support import VOCABULARY, randomized

QWEN = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 272,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "kv_channels": 16,
    "seq_length": 16,
    "rotary_emb_base": 10000,
    "rotary_pct": 1.0,
    "use_dynamic_ntk": True,
    "use_logn_attn": True,
    "no_bias": True,
    "layer_norm_epsilon": 1e-6,
    "pad_token_id": 0,
}
PHI3SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "ff_intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rope_embedding_base": 10000,
    "rope_position_scale": 1.0,
    "dense_attention_every_n_layers": 2,
    "blocksparse_block_size": 4,
    "blocksparse_num_local_blocks": 2,
    "blocksparse_vert_stride": 4,
    "blocksparse_homo_head_pattern": False,
    # Low enough to clamp, and high enough to make attention uneven.
    "gegelu_limit": 1.5,
    "mup_attn_multiplier": 6.0,
    "mup_use_scaling": True,
    "mup_embedding_multiplier": 3.0,
    "mup_width_multiplier": 8.0,
    "layer_norm_epsilon": 1e-5,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
LONGROPE = {
    "type": "su",
    "original_max_position_embeddings": 16,
    "short_factor": [1 + index / 20 for index in range(8)],
    "long_factor": [1.5 + index for index in range(8)],
    "short_mscale": 1.05,
    "long_mscale": 1.2,
}


def _tiny(model_type, values):
    config = transformers.AutoConfig.for_model(model_type, **values)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def tiny_qwen(**overrides):
    return _tiny("qwen", QWEN | overrides)


def tiny_phi3small(**overrides):
    """No token is a dummy, with a logit of minus infinity, unless `dummy_token_indices` says so."""
    return _tiny("phi3small", PHI3SMALL | overrides)


def write_json(path, values):
    path.write_text(json.dumps(values))


def write_traps(folder, *references):
    """The remote code that `references` name, which fails the test if it ever runs."""
    for reference in references:
        path = folder / f"{reference.partition('.')[0]}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text("raise SystemExit('remote code ran')\n")


def publish(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    tensors = {name: each.detach().clone() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_traps(folder, *config["auto_map"].values(), "custom_generate/generate")
    return folder
