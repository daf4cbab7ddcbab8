"""Turns what a GGUF file says about rotary embeddings into Transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from torch import Tensor

from .header import Header

_FIXED, _SHORT, _LONG = _FACTOR_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
LONGEST_CONTEXT = 1 << 28
_LLAMA3_CONTEXT = 8192
# Llama 3 blends between one turn in that context and four, and Llama 4 does not blend.
_LLAMA3_HIGHS = 4.0, 1.0


def theta_of(header: Header, key: str, default: float = 10000.0) -> float:
    return header.number(key, float, 1, 1e15, default)


def _longrope(
    short: Tensor, long: Tensor, context: int, original: int, gain: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "factor": max(1.0, context / original),
        "original_max_position_embeddings": original,
        "attention_factor": gain,
    }


def _fixed(divisors: Tensor, theta: float, context: int) -> dict[str, Any]:
    """The file keeps only the result of Llama 3's formula, so try that formula against it."""
    factor = float(divisors.max())
    frequencies = theta ** -(torch.arange(len(divisors), device="cpu").double() / len(divisors))
    turns = _LLAMA3_CONTEXT * frequencies / (2 * math.pi)
    for high in _LLAMA3_HIGHS:
        kept = ((turns - 1) / (high - 1)).clamp(0, 1)
        if torch.allclose(1 / (kept + (1 - kept) / factor), divisors.double(), rtol=1e-5, atol=0):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": high,
                "original_max_position_embeddings": _LLAMA3_CONTEXT,
            }
    # LongRoPE with the same list twice can express any divisors.
    return _longrope(divisors, divisors, context, context, 1.0)


def _yarn(keys: Any, factor: float, original: int, gain: float) -> dict[str, Any]:
    """llama.cpp ignores most of these keys. They tell how the model was trained."""
    usual = 1 + math.log(factor) / 10
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": gain * (keys.real("rope.scaling.yarn_attn_factor", 100, 0.0) or usual),
        "beta_fast": keys.real("rope.scaling.yarn_beta_fast", 1e6, 0.0) or 32.0,
        "beta_slow": keys.real("rope.scaling.yarn_beta_slow", 1e6, 0.0) or 1.0,
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
    }


def rope_parameters(keys: Any, rotated: int) -> dict[str, Any]:
    """`keys` are `ModelKeys`, and `rotated` is the number of a head's channels that turn."""
    header, rope, context = keys.header, f"{keys.prefix}.rope", keys.context
    kind = header.get(f"{rope}.scaling.type", str, "linear")
    factor = keys.real("rope.scaling.factor", 1e6, keys.real("rope.scale_linear", 1e6, 0.0))
    factor = 1.0 if kind == "none" or not factor else factor
    gain = header.number(f"{rope}.scaling.attn_factor", float, 0.01, 100, 1.0)
    original = keys.count("rope.scaling.original_context_length", 0, LONGEST_CONTEXT) or context
    tensors = [name for name in _FACTOR_TENSORS if keys.has(name) and name not in keys.consumed]
    is_plain = kind in ("none", "linear") and gain == 1

    scaling: dict[str, Any]
    if is_plain and not tensors:
        scaling = {} if factor == 1 else {"rope_type": "linear", "factor": factor}
    elif is_plain and tensors == [_FIXED]:
        scaling = _fixed(keys.factors(_FIXED, rotated // 2) * factor, keys.theta, context)
    elif kind == "yarn" and factor >= 1 and not tensors:
        scaling = _yarn(keys, factor, original, gain)
    elif tensors == [_SHORT, _LONG] and kind in ("linear", "longrope") and factor == 1:
        short, long = (keys.factors(name, rotated // 2) for name in tensors)
        scaling = _longrope(short, long, context, original, gain)
    else:
        keys.refuse(
            f"its rope scaling is {kind!r:.40}, with factor {factor:g}, attention factor {gain:g} "
            f"and the tensors {tensors}"
        )
    return {"rope_type": "default", "rope_theta": keys.theta} | scaling


def proportional_rope(keys: Any, head_dim: int) -> dict[str, Any]:
    """The file stops the frequencies that it leaves out, by dividing them by a huge number."""
    keys.require("rope.dimension_count", head_dim)
    divisors = keys.factors(_FIXED, head_dim // 2)
    turning, rope = int((divisors == 1).sum()), rope_parameters(keys, head_dim)
    if rope["rope_type"] != "default" or (divisors[turning:] < 1e20).any():
        keys.refuse("its rope is scaled")
    return rope | {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}
