"""Turns what a GGUF file says about rotary embeddings into Transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from torch import Tensor

from .header import Header, damaged, unsupported
from .tensors import check_type, read_floats

_FIXED, _SHORT, _LONG = FACTOR_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
LONGEST_CONTEXT = 1 << 28
_LLAMA3_CONTEXT, _LLAMA3_LOW, _LLAMA3_HIGH = 8192, 1.0, 4.0


def theta_of(header: Header, key: str) -> float:
    return header.number(key, float, 1, 1e15, 10000.0)


def _divisors(header: Header, name: str, rotated: int) -> Tensor:
    """What each frequency is divided by."""
    stored = header.tensors.get(name)
    if stored is None or stored.shape != (rotated // 2,):
        raise damaged(header.path, f"it lacks a {name} of {rotated // 2} values")
    check_type(stored)
    if (divisors := read_floats(stored)).min() <= 0:
        raise damaged(header.path, f"{name} holds {float(divisors.min())}")
    return divisors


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
    kept = ((turns - _LLAMA3_LOW) / (_LLAMA3_HIGH - _LLAMA3_LOW)).clamp(0, 1)
    if not torch.allclose(1 / (kept + (1 - kept) / factor), divisors.double(), rtol=1e-5, atol=0):
        # LongRoPE with the same list twice can express any divisors.
        return _longrope(divisors, divisors, context, context, 1.0)
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": _LLAMA3_LOW,
        "high_freq_factor": _LLAMA3_HIGH,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }


def rope_parameters(
    header: Header, architecture: str, rotated: int, context: int
) -> dict[str, Any]:
    """`rotated` is the number of a head's channels that turn."""
    rope = f"{architecture}.rope"
    theta = theta_of(header, f"{rope}.freq_base")
    kind = header.get(f"{rope}.scaling.type", str, "linear")
    old_factor = header.number(f"{rope}.scale_linear", float, 0, 1e6, 0.0)
    factor = header.number(f"{rope}.scaling.factor", float, 0, 1e6, old_factor)
    factor = 1.0 if kind == "none" or not factor else factor
    gain = header.number(f"{rope}.scaling.attn_factor", float, 0.01, 100, 1.0)
    key = f"{rope}.scaling.original_context_length"
    original = header.number(key, int, 0, LONGEST_CONTEXT, 0) or context
    tensors = [name for name in FACTOR_TENSORS if name in header.tensors]
    is_plain = kind in ("none", "linear") and gain == 1

    scaling: dict[str, Any]
    if is_plain and not tensors:
        scaling = {} if factor == 1 else {"rope_type": "linear", "factor": factor}
    elif is_plain and tensors == [_FIXED] and architecture == "llama":
        scaling = _fixed(_divisors(header, _FIXED, rotated) * factor, theta, context)
    elif kind == "yarn" and factor >= 1 and not tensors:
        scaling = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": gain * (1 + math.log(factor) / 10),
            "beta_fast": header.number(f"{rope}.scaling.yarn_beta_fast", float, 1e-3, 1e6, 32.0),
            "beta_slow": header.number(f"{rope}.scaling.yarn_beta_slow", float, 1e-3, 1e6, 1.0),
        }
    elif tensors == [_SHORT, _LONG] and kind in ("linear", "longrope") and factor == 1:
        short, long = (_divisors(header, name, rotated) for name in tensors)
        scaling = _longrope(short, long, context, original, gain)
    else:
        raise unsupported(
            header.path,
            f"its rope scaling is {kind!r}, with factor {factor:g}, attention factor {gain:g} and "
            f"the tensors {tensors}",
        )
    return {"rope_type": "default", "rope_theta": theta} | scaling
