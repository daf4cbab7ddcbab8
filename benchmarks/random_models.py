"""Models with random weights, the widths of a real one, and fewer layers. They are kept on disk."""

import inspect
import tempfile
import zlib
from functools import cache, partial
from pathlib import Path

from gguf_files import FOLDER

_NAMES = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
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
            xpu_llm.optimize_model(model()).save_low_bit(Path(scratch, "model"))
            Path(scratch, "model").replace(checkpoint)
    return checkpoint, gguf
