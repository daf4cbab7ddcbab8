"""ipex-llm's names for QLoRA. PEFT works on our models as it is, so most are its own."""

from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments

try:
    import peft
    from peft import PeftModel, get_peft_model
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("QLoRA needs PEFT: pip install peft", name="peft") from error

__all__ = [
    "LoraConfig",
    "PeftModel",
    "TrainingArguments",
    "cast_lora_weight",
    "get_peft_model",
    "prepare_model_for_kbit_training",
]


class LoraConfig(peft.LoraConfig):
    """Also takes `training_mode`, which changes nothing: the model's weights decide it."""

    def __init__(self, *args: Any, training_mode: str = "qlora", **kwargs: Any) -> None:
        if training_mode not in ("qlora", "lora"):
            raise ValueError(
                f"training_mode={training_mode!r} is not supported. Use 'qlora' or 'lora'."
            )
        super().__init__(*args, **kwargs)


def prepare_model_for_kbit_training(
    model: Any,
    use_gradient_checkpointing: bool = True,
    gradient_checkpointing_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Freeze the model, make it compute in float32, and turn gradient checkpointing on.

    PEFT's function of this name leaves the last step out for a format that it doesn't know.
    """
    model.requires_grad_(False).float()
    if use_gradient_checkpointing:
        model.enable_input_require_grads()
        model.activation_checkpointing_enable(gradient_checkpointing_kwargs)
    return model


def cast_lora_weight(model: nn.Module, dtype: torch.dtype = torch.bfloat16) -> None:
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.to(dtype)
