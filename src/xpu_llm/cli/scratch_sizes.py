"""An estimate of the memory that reading a prompt takes beside the weights and the cache."""

import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ..quant.mixtures import stacks_of
from ..quant.recipe import layer_index
from ..runtime.runner import CHUNK_TOKENS

# The modules, the plan and the freed blocks that the allocator keeps. Measured at 10 to 30 MB.
_OVERHEAD_BYTES = 25_000_000


def _layer_width(model: Any) -> int:
    """The outputs of one layer's projections, for a token. All layers share their buffers."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    widths: dict[str, int] = {}
    for name, module in model.named_modules():
        rows = sum(
            chosen * stacking.as_stack(getattr(module, attribute)).shape[1]
            for attribute, stacking in stacks_of(module).items()
        )
        if not rows and isinstance(module, torch.nn.Linear | Conv1D):
            rows = module.weight.shape[isinstance(module, Conv1D)]
        if layer_index(name) is not None:
            role = re.sub(r"\.\d+\b", "", name)
            widths[role] = max(rows, widths.get(role, 0))
    return sum(widths.values())


def scratch_bytes(empty: Any, tokens: int) -> int:
    buffers = min(tokens, CHUNK_TOKENS) * _layer_width(empty) * torch.float32.itemsize
    # The last hidden states are there twice while their chunks are joined.
    states = 2 * tokens * empty.config.get_text_config().hidden_size * empty.dtype.itemsize
    return buffers + states + _OVERHEAD_BYTES
