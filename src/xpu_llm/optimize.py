from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from .errors import check_switch
from .loading.calibrating import calibrated
from .loading.filling import load_low_bit, low_memory_init
from .loading.in_place import optimize_in_place, optimized_meanwhile
from .loading.mtp import load_head
from .quant.calibration.text import check_calibration, check_fits
from .quant.convert import check_names, packed_weights
from .quant.recipe import AUTO, LowBit
from .settings import Settings

__all__ = ["load_low_bit", "low_memory_init", "optimize_model"]

M = TypeVar("M", bound=nn.Module)


def _dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    if given is None or given == "auto":
        return None
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"torch_dtype is float32, float16, bfloat16 or 'auto', not {given!r}.")
    return dtype


def optimize_model(
    model: M,
    low_bit: LowBit = AUTO,
    optimize_llm: bool = True,
    modules_to_not_convert: Sequence[str] | None = None,
    cpu_embedding: bool = False,
    *,
    kv_cache: str = "auto",
    backend: str = "auto",
    calibration: Any = None,
    mixed_precision: bool = False,
    torch_dtype: torch.dtype | str | None = None,
    replace_embedding: bool = False,
) -> M:
    """Make `model` low-bit and fused, in place, and return it. On failure it is left as it was.

    Args:
        low_bit: "auto", a format of docs/quantization.md, or None to keep the weights as they are.
            It may also map module names to those, such as {"*": "auto", "down_proj": "q6_k"}: the
            first name that matches counts, and "*" stands for all the other modules. A number,
            such as 3.5, is a budget of bits for each weight, which a calibration spends.
        optimize_llm: False only swaps the linear layers.
        modules_to_not_convert: names of modules that keep their weights, such as "lm_head" or
            "mlp.gate". A name matches whole parts of a module's path, and may hold `*`. One that
            matches nothing is an error, unless ipex-llm's scripts commonly pass it.
        cpu_embedding: keep the token embedding in host memory when the model moves to a GPU.
        kv_cache: "normal", "int8", "fp8", "fp8_e5m2", or "auto": normal, unless the prompts would
            not fit in a GPU that way.
        backend: "cpu", "sycl", "torch", or "auto", which goes by the tensors' device. A named
            backend runs or raises.
        calibration: token ids to fit the rounding to, as a tensor or as sequences of any lengths.
            "self" has the model sample its own text.
        mixed_precision: give the most sensitive weights more bits.
        torch_dtype: the dtype that the model then computes in, and keeps its other weights in.
            None and "auto" leave it.
        replace_embedding: ipex-llm's older name for `cpu_embedding`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"optimize_model takes a torch.nn.Module, not a {type(model).__name__}. To load a "
            "model by name, use AutoModelForCausalLM.from_pretrained."
        )
    check_switch("replace_embedding", replace_embedding)
    keep: Any = modules_to_not_convert
    dtype, cpu_embedding = _dtype(torch_dtype), replace_embedding or cpu_embedding
    settings = Settings(
        low_bit, optimize_llm, keep, cpu_embedding, kv_cache, backend, mixed_precision
    )
    check_names(model, settings.recipe, settings.modules_to_not_convert)
    calibration = check_calibration(calibration, settings.low_bit, any(packed_weights(model)))
    if calibration is None:
        optimize_in_place(model, settings)
    else:
        # Before the stand-in is made, which takes a while.
        check_fits(model, calibration)
        with calibrated(partial(optimized_meanwhile, model), settings, calibration) as statistics:
            optimize_in_place(model, settings, statistics)
    load_head(model)
    if dtype is not None:
        model.to(dtype)
    return model
