"""Models with random weights, the widths of a real one, and fewer layers. They are kept on disk."""

import inspect
import tempfile
import zlib
from functools import cache, partial
from pathlib import Path

from gguf_files import FOLDER

_NAMES = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_QWEN4 = {"head_dim": 256, "rope_parameters": _ROPE}
# Each type's sizes, in the order above, are those of the model that its comment names.
SIZES = {
    "llama": ((2048, 8192, 32, 8, 128256), {"head_dim": 64}),  # Llama 3.2 1B
    "starcoder2": ((3072, 12288, 24, 2, 49152), {"sliding_window": 4096}),  # 3B
    "opt": ((2048, 8192, 32, 32, 50272), {"ffn_dim": 8192, "word_embed_proj_dim": 2048}),  # 1.3B
    "qwen3": ((2048, 6144, 16, 8, 151936), {"head_dim": 128}),  # 1.7B
    "gemma3_text": ((1152, 6912, 4, 1, 262144), {"head_dim": 256, "sliding_window": 512}),  # 1B
    "qwen3_moe": (  # 30B-A3B, with a quarter of its experts
        (2048, 6144, 32, 4, 151936),
        {
            "head_dim": 128,
            "num_experts": 32,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
    ),
    "qwen3_5_text": (  # 0.8B
        (1024, 3584, 8, 2, 248320),
        {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    ),
    "qwen3_5_moe_text": (  # 35B-A3B, with an eighth of its experts
        (2048, 512, 16, 2, 248320),
        {
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "num_experts": 32,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
    ),
    "gemma4_text": (  # E2B, with a quarter of its vocabulary
        (1536, 6144, 8, 1, 65536),
        {
            "head_dim": 256,
            "vocab_size_per_layer_input": 65536,
            "hidden_size_per_layer_input": 256,
            "sliding_window": 512,
        },
    ),
    "glm4_moe_lite": (  # GLM-4.7-Flash, with an eighth of its experts
        (2048, 10240, 20, 20, 154880),
        {"n_routed_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
    ),
    "deepseek_v2": (  # Lite, with a quarter of its experts
        (2048, 10944, 16, 16, 102400),
        {
            "q_lora_rank": None,
            "n_routed_experts": 16,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1408,
        },
    ),
    "kimi_linear": (  # 48B-A3B, with a sixteenth of its experts
        (2304, 9216, 32, 32, 163840),
        {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 1024},
    ),
    "nemotron_h": (  # Nemotron 3 Nano, with an eighth of its experts
        (2688, 1856, 32, 2, 131072),
        {
            "mamba_num_heads": 64,
            "mamba_head_dim": 64,
            "ssm_state_size": 128,
            "n_groups": 8,
            "n_routed_experts": 16,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
        },
    ),
    "granitemoehybrid": (  # Granite 4.0 H Micro
        (2048, 8192, 32, 8, 100352),
        {
            "shared_intermediate_size": 8192,
            "num_local_experts": 0,
            "mamba_n_heads": 64,
            "mamba_d_state": 128,
        },
    ),
    "falcon_h1": (  # 1.5B
        (2048, 4608, 8, 2, 65537),
        {
            "head_dim": 128,
            "mamba_d_ssm": 3072,
            "mamba_n_heads": 48,
            "mamba_d_state": 256,
            "mamba_rms_norm": True,
        },
    ),
    "lfm2": ((2048, 12288, 32, 8, 65536), {}),  # 1.2B
    "gemma3n_text": (  # E2B, with a quarter of its vocabulary
        (2048, 8192, 8, 2, 65536),
        {"vocab_size_per_layer_input": 32768, "num_kv_shared_layers": 0},
    ),
    "qwen4_text": (
        (2048, 12288, 16, 2, 65536),
        _QWEN4,
    ),  # the config's own, with a smaller vocabulary
    "qwen4_moe_text": (  # the config's own, with a sixteenth of its experts
        (2048, 512, 16, 2, 248320),
        _QWEN4
        | {
            "num_experts": 32,
            "ple_layer_ids": [2],
            "ngram_vocab_size_base": 20000,
            "eos_token_id": 1,
        },
    ),
    "llama4_text": (  # Scout, with an eighth of its experts and a quarter of its vocabulary
        (5120, 8192, 40, 8, 50512),
        {"num_local_experts": 2, "num_experts_per_tok": 1},
    ),
}
# What depends on the number of layers: the shortest pattern that has each kind in about its share.
_PATTERNS = {
    "gemma3n_text": ("activation_sparsity_pattern", [0.95, 0.0, 0.0]),
    "gemma4_text": ("layer_types", ["sliding_attention"] * 3 + ["full_attention"]),
    "granitemoehybrid": ("layer_types", ["linear_attention"] * 3 + ["full_attention"]),
    "kimi_linear": ("layer_types", ["linear_attention"] * 3 + ["full_attention"]),
    "lfm2": ("layer_types", ["conv", "conv", "full_attention"]),
    "nemotron_h": (
        "layers_block_type",
        ["linear_attention", "moe", "linear_attention", "full_attention", "moe"],
    ),
}
WITH_GGUF = "qwen3_5_text", "qwen3_5_moe_text"


def random_model(model_type, layers):
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    sizes, others = SIZES[model_type]
    entries = dict(zip(_NAMES.split(), sizes, strict=True)) | others
    if model_type in _PATTERNS:
        name, kinds = _PATTERNS[model_type]
        entries[name] = (kinds * layers)[:layers]
    # A head of its own would be no slower, and would take longer to build.
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=layers, tie_word_embeddings=True, **entries
    )
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    torch.manual_seed(0)
    # Drawing every weight afresh would take longer than all the rest. Each part starts at its own
    # place in the noise, or else all layers would be alike, and queries would equal keys.
    size = 1_000_003
    noise = (0.02 * torch.randn(2 * size)).bfloat16()
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter.uniform_(0, 1)
            continue
        for part in parameter.view(-1).split(size):
            part.copy_(noise[torch.randint(size, ()) :][: len(part)])
    return model.eval()


def files_of(model_type, layers, with_gguf=False):
    """The model as our sym_int4 checkpoint, and if wanted, as a Q4_0 file."""
    # Both must come from the same weights, whenever each was made.
    digest = zlib.crc32(f"{SIZES[model_type]}{inspect.getsource(random_model)}".encode())
    checkpoint = FOLDER / f"random-{model_type}-{layers}-{digest:08x}"
    gguf = Path(f"{checkpoint}-Q4_0.gguf") if with_gguf else None
    model = cache(partial(random_model, model_type, layers))
    FOLDER.mkdir(exist_ok=True)
    if gguf and not gguf.exists():
        from qwen35_gguf import write_f16
        from to_gguf import write_quantized

        write_quantized(partial(write_f16, model()), gguf, "Q4_0")
    if not checkpoint.exists():
        import xpu_llm

        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            xpu_llm.optimize_model(model(), "sym_int4").save_low_bit(Path(scratch, "model"))
            Path(scratch, "model").replace(checkpoint)
    return checkpoint, gguf
