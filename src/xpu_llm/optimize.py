from collections.abc import Sequence
from typing import Any, TypeVar

from torch import nn

from .loading import optimize_in_place
from .settings import Settings, check_calibration

M = TypeVar("M", bound=nn.Module)


def optimize_model(
    model: M,
    low_bit: str | None = "sym_int4",
    optimize_llm: bool = True,
    modules_to_not_convert: Sequence[str] | None = None,
    cpu_embedding: bool = False,
    *,
    kv_cache: str = "auto",
    backend: str = "auto",
    calibration: Any = None,
) -> M:
    """Make `model` low-bit and fused, in place, and return it. On failure it is left as it was.

    Args:
        low_bit: "sym_int4", "sym_int8", "fp16" or "bf16". None keeps the weights as they are.
        optimize_llm: False only swaps the linear layers.
        modules_to_not_convert: names of modules that keep their weights, such as "lm_head" or
            "mlp.gate". A name matches whole parts of a module's path, and may hold `*`.
        cpu_embedding: keep the token embedding in host memory when the model moves to a GPU.
        kv_cache: "normal", "fp8", or "auto": FP8 for 8 or more sequences on an Intel GPU.
        backend: "cpu", "sycl", "torch", or "auto", which goes by the tensors' device. A named
            backend runs or raises.
        calibration: must be None.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"optimize_model takes a torch.nn.Module, not a {type(model).__name__}. To load a "
            "model by name, use AutoModelForCausalLM.from_pretrained."
        )
    check_calibration(calibration)
    keep: Any = modules_to_not_convert
    optimize_in_place(
        model, Settings(low_bit, optimize_llm, keep, cpu_embedding, kv_cache, backend)
    )
    return model
