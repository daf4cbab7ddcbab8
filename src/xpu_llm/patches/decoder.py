"""The forward of a fused family's decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import ModelOutput

from .. import internals
from ..errors import warn_slow_path
from ..families.registry import family_of
from ..kv import CACHES, DynamicNormalCache, SteppedCache, cache_name
from ..kv.memory import normal_bytes
from ..kv.rollback import refuse_torn, undone_on_failure
from ..mixins import Mixin
from ..runtime.runner import Inputs
from .arguments import (
    UnbuiltMasks,
    by_name,
    cache_argument,
    cache_of,
    has_built_mask,
    obstacle,
    setting,
    tokens_of,
    whole_obstacle,
)
from .building import Whole, is_trusted
from .fusion import Built, Fusion
from .layerwise import LayerCalls, serving
from .stock_cache import take_over


@torch.compiler.assume_constant_result
def warn_of_compiling() -> None:
    """The decorator has this run while the graph is traced, and stay out of it."""
    warn_slow_path(
        "running on the slower eager path, because torch.compile is tracing the model. It is "
        "faster without."
    )


class FusedDecoder(Mixin, nn.Module):
    config: Any
    fusion: Fusion

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # The plan would keep the old tensors alive beside the new ones.
        self.fusion.forget()
        return super()._apply(fn, recurse)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            warn_of_compiling()
            return super().forward(*args, **kwargs)
        if isinstance(mask := kwargs.get("attention_mask"), UnbuiltMasks):
            kwargs["attention_mask"] = mask.padding
        call = by_name(type(self), args, kwargs)
        tokens = None if call is None else tokens_of(call)
        if call is None or tokens is None or self.fusion.is_bypassed:
            return super().forward(*args, **kwargs)
        self.add_cache(call, tokens)
        with undone_on_failure(cache_of(call)):
            return self._serve(call, tokens)

    def _serve(self, call: dict[str, Any], tokens: Tensor) -> Any:
        built = self._built_for(call, tokens)
        if built is None:
            return super().forward(**call)
        if built.whole is not None and not has_built_mask(call):
            whole = self._whole_for(built, call, tokens)
            return super().forward(**call) if whole is None else self.run_whole(whole, call, tokens)
        layers = self.fusion.layers(self, built)
        self.fusion.fall_back(built.reason or layers.reason, "some layers " * bool(layers.runners))
        trusts_masks = is_trusted(self) and not has_built_mask(call)
        calls = LayerCalls(layers.runners, trusts_masks, widens=layers.widens)
        with serving(calls):
            output = super().forward(**call)
        for reason in calls.reasons:
            self.fusion.fall_back(reason)
        return calls.narrowed(output)

    def new_cache(self, tokens: Tensor) -> SteppedCache:
        size = normal_bytes(self, tokens.shape[1])
        name = cache_name(self.fusion.kv_cache, tokens.device, len(tokens), size)
        return CACHES[name](config=self.config)

    def add_cache(self, call: dict[str, Any], tokens: Tensor, caller: type | None = None) -> None:
        """Put our cache where Transformers would have made its own, here or in a `caller`."""
        if cache_of(call) is None and setting(call, self.config, "use_cache") and not self.training:
            call.pop("past_key_values", None)
            call[cache_argument(caller or type(self))] = self.new_cache(tokens)

    def ready(self, owner: nn.Module | None = None, inputs_need_grad: bool = False) -> Built | str:
        """The plans, or why the model's state rules them out: "" if no layer is of our kind."""
        if self.training:
            return "the model is in training mode; for inference, call model.eval()"
        built = self.fusion.current(self, owner)
        if built.by_layer is not None and not (built.whole or built.by_layer.runners):
            return built.reason
        if built.guards.has_hooks():
            return "an inner module has a forward hook"
        if torch.is_grad_enabled() and (inputs_need_grad or built.guards.needs_grad()):
            return "gradients are on; use torch.no_grad() for inference"
        return built

    def _built_for(
        self, call: dict[str, Any], tokens: Tensor, owner: nn.Module | None = None
    ) -> Built | None:
        # Training comes first: it is the reason that the caller cannot remove.
        reason = None if self.training else obstacle(call, tokens, self.config)
        built = reason or self.ready(owner, tokens.requires_grad)
        if not isinstance(built, str):
            built = take_over(cache_of(call), self.config) or built
        if isinstance(built, str):
            self.fusion.fall_back(built)
            return None
        return built

    def _whole_for(self, built: Built, call: dict[str, Any], tokens: Tensor) -> Whole | None:
        assert built.whole is not None
        runner, cache, reason = built.whole.runner, cache_of(call), None
        if cache is not None and not cache.fits(runner.layout):
            refuse_torn(cache.layers[: len(runner.layout)])
            reason = "the cache's layers differ from the model's, or in length"
        reason = whole_obstacle(call, tokens, runner, self.config) or reason
        self.fusion.fall_back(reason or "")
        return None if reason else built.whole

    def whole_with_head(
        self, call: dict[str, Any], tokens: Tensor, owner: nn.Module
    ) -> Whole | None:
        """What can serve the call up to `owner`'s logits. None if it has to go elsewhere."""
        built = self._built_for(call, tokens, owner)
        if built is None or not built.serves_head() or has_built_mask(call):
            return None
        return self._whole_for(built, call, tokens)

    def run_whole(
        self, whole: Whole, call: dict[str, Any], tokens: Tensor, owner: Any = None
    ) -> Any:
        """The decoder's output, or `owner`'s."""
        cache = cache_of(call)
        if cache is None:
            cache = DynamicNormalCache()
            cache.fits(whole.runner.layout)
        inputs = Inputs(tokens, cache, call.get("attention_mask"), call.get("position_ids"))
        inputs.skips_owner = owner is None
        inputs.layer_inputs = call.get(whole.runner.family.layer_inputs_argument)
        keep = call.get("logits_to_keep")
        states: list[Tensor] | None = (
            [] if setting(call, self.config, "output_hidden_states") else None
        )
        if whole.runner.family.keeps_last_states and type(keep) is int and states is None:
            inputs.keep = max(keep, 0)
        result = whole.runner(inputs, owner is not None, states)
        model, kind, name = (
            (self, whole.decoder_output, "last_hidden_state")
            if owner is None
            else (owner, whole.owner_output, "logits")
        )
        kind = kind if issubclass(kind, ModelOutput) else BaseModelOutputWithPast
        fields = {name: result, cache_argument(type(model)): cache_of(call)}
        if states is not None:
            # The last hidden states stand in for the last layer's output.
            fields["hidden_states"] = *states[:-2], states[-1]
        output = kind(**fields)
        return output if setting(call, model.config, "return_dict", True) else output.to_tuple()


def body_of(model: Any) -> Any:
    """`base_model`, which Llama 4's causal class names wrongly."""
    base = model.base_model
    return internals.children_of(model).get("model", base) if base is model else base


def own_decoder(model: Any) -> FusedDecoder | None:
    """The fused decoder that is all of `model` but for its head. OPT wraps it once more."""
    base = body_of(model)
    inner = base if isinstance(base, FusedDecoder) else internals.children_of(base).get("decoder")
    return inner if isinstance(inner, FusedDecoder) and inner.config is model.config else None


def stepped_decoder(model: Any) -> FusedDecoder | None:
    """The one that, with `model`'s head, is all that a text token at a given position meets."""
    if (own := own_decoder(model)) is not None:
        return own
    inner = internals.children_of(model.base_model).get("language_model")
    family = family_of(inner) if isinstance(inner, FusedDecoder) else None
    is_whole = family is not None and family.owner_adds_nothing and model.base_model is not model
    return inner if is_whole else None
