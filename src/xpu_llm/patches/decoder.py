"""The forward of a fused family's decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..kv import CACHES, DynamicNormalCache, cache_name
from ..mixins import ForwardMixin
from .arguments import by_name, cache_argument, cache_of, obstacle, setting, tokens_of
from .fusion import Built, Fusion
from .runner import Inputs, Runner


class FusedDecoder(ForwardMixin, nn.Module):
    config: Any
    fusion: Fusion

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # The plan would keep the old tensors alive beside the new ones.
        self.fusion.forget()
        return super()._apply(fn, recurse)

    def around_forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = by_name(type(self), args, kwargs)
        tokens = None if call is None else tokens_of(call)
        if call is None or tokens is None or self.fusion.is_bypassed:
            return stock(self, *args, **kwargs)
        self.add_cache(call, tokens)
        hidden = self.run_fused(call, tokens)
        if hidden is None:
            return stock(self, **call)
        return as_output(self, BaseModelOutputWithPast, call, last_hidden_state=hidden)

    def add_cache(self, call: dict[str, Any], tokens: Tensor) -> None:
        """Put our cache where Transformers would have made its own."""
        if cache_of(call) is None and setting(call, self.config, "use_cache") and not self.training:
            name = cache_name(self.fusion.kv_cache, tokens.device, len(tokens))
            call.pop("past_key_values", None)
            call[cache_argument(type(self))] = CACHES[name](config=self.config)

    def ready(self, owner: nn.Module | None = None, inputs_need_grad: bool = False) -> Built | str:
        """The plan, or why the model's state rules it out."""
        if self.training:
            return "the model is in training mode; call model.eval()"
        built = self.fusion.current(self, owner)
        if built.runner is None:
            return built.reason
        if built.watch.has_hooks():
            return "an inner module has a forward hook"
        if torch.is_grad_enabled() and (inputs_need_grad or built.watch.needs_grad()):
            return "gradients are on; use torch.no_grad() for inference"
        return built

    def runner_for(
        self, call: dict[str, Any], tokens: Tensor, owner: nn.Module | None = None
    ) -> Runner | None:
        """What can serve the call, up to `owner`'s logits. None if it has to go elsewhere."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return None
        built = obstacle(call, tokens, self.config) or self.ready(owner, tokens.requires_grad)
        if isinstance(built, str):
            self.fusion.step_aside(built)
            return None
        runner = built.runner
        assert runner is not None
        if owner is not None and not built.serves_head():
            return None
        cache = cache_of(call)
        if cache is not None and not cache.fits(runner.windows):
            self.fusion.step_aside("the cache's layers differ from the model's, or in length")
            return None
        return runner

    def run_fused(
        self, call: dict[str, Any], tokens: Tensor, owner: nn.Module | None = None
    ) -> Tensor | None:
        """The last hidden states, or `owner`'s logits. None if the call has to go elsewhere."""
        runner = self.runner_for(call, tokens, owner)
        if runner is None:
            return None
        cache = cache_of(call)
        if cache is None:
            cache = DynamicNormalCache()
            cache.fits(runner.windows)
        inputs = Inputs(tokens, cache, call.get("attention_mask"), call.get("position_ids"))
        return runner(inputs, logits=owner is not None)


def as_output(model: Any, kind: Any, call: dict[str, Any], **fields: Tensor) -> Any:
    output = kind(**fields, **{cache_argument(type(model)): cache_of(call)})
    return output if setting(call, model.config, "return_dict", True) else output.to_tuple()
