"""`xpu-llm convert --fit`: the bits a weight that leave room for a context."""

import math
from dataclasses import replace

import torch

from ..quant.recipe import LEAST_BITS, MOST_BITS, Recipe
from .cache_sizes import CacheSizes
from .expert_places import usual_context, working_bytes
from .model import ModelOptions, context_of
from .terminal import say, size
from .weight_sizes import weight_sizes


def bits_that_fit(memory: int, working: int, weights: int) -> float:
    """The bytes of all weights x 8 / their number, rounded down to hundredths."""
    bits = (memory - working) * 800 // weights / 100
    if bits < LEAST_BITS:
        least = working + math.ceil(weights * LEAST_BITS / 8)
        raise ValueError(
            f"The model does not fit in {size(memory)}. At {LEAST_BITS} bits a weight it needs "
            f"{size(least)}, of which the context takes {size(working)}. Raise --fit, lower "
            "--context, or add --kv-cache int8."
        )
    return min(bits, MOST_BITS)


def fitted(chosen: ModelOptions, memory: int, context: int | None) -> ModelOptions:
    if chosen.low_bit is not None:
        raise ValueError("--fit chooses the bits, so it does not go with --low-bit.")
    if not chosen.is_quantized_on_load():
        raise ValueError(f"--fit needs float weights, and {chosen.model} is low-bit already.")
    sizes = weight_sizes(chosen, {"": Recipe(None)})
    empty, device = sizes.empty, torch.device(chosen.best_device())
    tokens = context_of(empty.config, context, "--context")
    tokens = context or usual_context(tokens)
    cache = CacheSizes(empty, sizes.cache_name(chosen.kv_cache, device))
    working, tied = working_bytes(empty, cache, tokens), empty.all_tied_weights_keys
    parameters = empty.named_parameters(remove_duplicate=False)
    bits = bits_that_fit(memory, working, sum(p.numel() for n, p in parameters if n not in tied))
    say(f"{bits:g} bits a weight leave {size(working)} of {size(memory)} for {tokens:,} tokens.")
    return replace(chosen, low_bit=bits)
