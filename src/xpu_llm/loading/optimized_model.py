"""What every optimized model gains: saving, and for Transformers' casts that lose nothing."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import internals
from ..compiler.adapters import is_from_peft
from ..mixins import Mixin
from ..quant import state_dicts
from ..quant.convert import packed_weights
from ..quant.dequantized import DequantizedWeight
from ..quant.held_formats import vocabulary_weights
from .adapting import adopt
from .dequantizing import dequantize
from .saving import rope_buffers, save, save_module


class OptimizedModule(Mixin, nn.Module):
    """For a module of any kind."""

    def save_low_bit(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint for `xpu_llm.optimize.load_low_bit`."""
        save_module(self, folder)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        # PEFT tells a model nothing, but walks through it after adding layers and before merging.
        for name, module in super().named_modules(*args, **kwargs):
            if not torch.compiler.is_compiling() and is_from_peft(module):
                adopt(module)
            yield name, module

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dicts.check_all(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


class MeasuredModel(Mixin, nn.Module):
    """For every Transformers model, also one inside another."""

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """In bytes, with packed weights at their packed size."""
        buffers = self.buffers() if return_buffers else ()
        return sum(each.nbytes for each in (*self.parameters(), *buffers))


class OptimizedModel(OptimizedModule, MeasuredModel):
    """For the outermost Transformers model."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """PEFT copies the embedding and the head from here into adapters, so they are floats."""
        state = super().state_dict(*args, **kwargs)
        prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
        # Prompt tuning adds no module to the model, so only its name in a PeftModel tells.
        if prefix.endswith("base_model.") or any(map(is_from_peft, self.modules())):
            vocabulary = vocabulary_weights(self)
            for name, weight in packed_weights(self):
                if id(weight) in vocabulary and prefix + name in state and not weight.is_meta:
                    state[prefix + name] = DequantizedWeight(weight)
                    state.pop(prefix + name + state_dicts.LABEL, None)
        return state

    def save_low_bit(self, folder: str | os.PathLike[str], **options: Any) -> None:
        """Write a checkpoint for `load_low_bit`. The options are those of `save_pretrained`."""
        if internals.has_own_adapters(self) or any(map(is_from_peft, self.modules())):
            raise ValueError(
                "This model has adapters. Save those with the PEFT model's save_pretrained(), or "
                "call merge_and_unload() first."
            )
        if state := options.get("state_dict"):
            # The checkpoint's config describes this model, whatever the tensors are.
            state_dicts.check_all(self, state)
            options["state_dict"] = state_dicts.without_labels(state)
        save(self, super().save_pretrained, folder, options)  # type: ignore[misc]

    def save_pretrained(self, save_directory: Any, *args: Any, **options: Any) -> Any:
        """With packed weights this is `save_low_bit`. Float weights make an ordinary checkpoint."""
        if internals.has_own_adapters(self) or not any(packed_weights(self)):
            return super().save_pretrained(save_directory, *args, **options)  # type: ignore[misc]
        options |= dict(zip(("is_main_process", "state_dict"), args, strict=False))
        if len(args) > 2:
            raise TypeError("Pass the options of save_pretrained by name.")
        return self.save_low_bit(save_directory, **options)

    def dequantize(self, dtype: torch.dtype | None = None) -> Any:
        """Replace every packed weight with its values as floats, in place. It stays fused."""
        dequantize(self, dtype)
        return self

    @property
    def device(self) -> torch.device:
        """`generate` moves its inputs here, so an embedding kept on the host doesn't count."""
        for module in self.modules():
            if getattr(module, "stays_on_host", False):
                return module.output_anchor.device  # type: ignore[return-value]
            for parameter in module.parameters(recurse=False):
                return parameter.device
        raise AttributeError("A model without parameters has no device.")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # In 16 bits, rope frequencies are radians off within a few thousand positions.
        exact = {id(buffer): buffer for buffer in rope_buffers(self).values()}

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if id(tensor) in exact and result.dtype != tensor.dtype:
                return tensor.to(result.device, torch.float32)
            return result

        return super()._apply(convert, recurse)
