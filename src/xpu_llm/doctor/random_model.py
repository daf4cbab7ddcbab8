"""A low-bit Llama at real widths, made in seconds and without a download."""

from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from ..backends.ops import TILE_ROWS
from ..kv import free_bytes
from ..optimize import optimize_model
from ..quant.convert import empty_weight, packed_weights
from ..quant.formats import FORMATS
from ..quant.modules import install

_FORMAT = FORMATS["sym_int4"]
_SHARED = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
SHAPES = {
    "8B": _SHARED | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1B": _SHARED | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
}
# The 8B's weights take 4.5 GB.
_FREE_BYTES_FOR_8B = 7e9


def shape_for(device: torch.device) -> str:
    return "8B" if device.type == "xpu" and free_bytes(device) > _FREE_BYTES_FOR_8B else "1B"


def unfilled_llama(shape: str, device: torch.device, backend: str) -> Any:
    """Its packed weights have memory, which nothing has written."""
    config = transformers.LlamaConfig(**SHAPES[shape], max_position_embeddings=8192)
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            install(module, empty_weight(module, "weight", _FORMAT, backend, device))
        elif hasattr(module, "weight"):
            module.weight = nn.Parameter(torch.ones_like(module.weight, device=device))
    return model.to(device).eval()


def random_llama(shape: str, device: torch.device) -> Any:
    """Each weight repeats one row of tiles. That is as much to read, and far less to quantize."""
    model, generator = unfilled_llama(shape, device, "auto"), torch.Generator().manual_seed(0)
    for _, weight in packed_weights(model):
        columns = weight.shape[1]
        rows = torch.randn(TILE_ROWS, columns, generator=generator) / columns**0.5
        weight.packed.copy_(_FORMAT.encode(rows).to(device))
    return optimize_model(model, _FORMAT.name)
