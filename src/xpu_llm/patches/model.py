"""What the outermost Transformers model gains: our caches, and decoding in one native call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from .. import internals
from ..errors import warn_slow_path
from ..families.registry import family_of
from ..kv import CACHES, cache_name, needs_stock_cache
from ..kv.layer import NormalLayer
from ..kv.memory import normal_bytes
from ..kv.rollback import undone_on_failure
from ..mixins import Mixin, is_our_forward
from ..runtime.runner import Runner
from ..settings import settings_of
from .arguments import UnbuiltMasks, by_name, cache_of, has_built_mask, takes_cache, tokens_of
from .decoder import FusedDecoder, body_of, own_decoder, stepped_decoder
from .guards import Guards, stamps_of
from .training import ready_for_training


def _special_attention_layers(cache: Cache) -> list[str]:
    with_keys = (layer for layer in cache.layers if isinstance(layer, DynamicLayer))
    return [type(layer).__name__ for layer in with_keys if not isinstance(layer, NormalLayer)]


def our_cache(model: Any, cache: Any, device: torch.device, sequences: int, tokens: int = 0) -> Any:
    """Convert a cache that Transformers has just made. Special kinds stay as they are.

    `tokens` is the length of the prompts, if they are still to come.
    """
    if type(cache) is EncoderDecoderCache:
        cache.self_attention_cache = our_cache(model, cache.self_attention_cache, device, sequences)
    if type(cache) is not DynamicCache or cache.offloading or needs_stock_cache(model.config):
        return cache
    settings = settings_of(model)
    name = cache_name(settings.kv_cache, device, sequences, normal_bytes(model, tokens))
    ours = CACHES[name].from_legacy_cache(cache)
    # A fused decoder replaces them when it first meets the cache.
    kinds = [] if stepped_decoder(model) else _special_attention_layers(ours)
    if settings.asks_for_8_bit_cache and kinds:
        warn_slow_path(f"the {name} cache holds floats in {len(kinds)} layers, such as {kinds[0]}.")
    return ours


def _is_wrapped(module: nn.Module) -> bool:
    is_replaced = "forward" in vars(module) or not is_our_forward(type(module).forward)
    return is_replaced or any(internals.forward_hooks_of(module))


class PatchedModel(Mixin, nn.Module):
    config: Any
    get_decoder: Callable[[], nn.Module]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        if (decoder := own_decoder(self)) is not None:
            output = None if decoder is self else self._decode(decoder, args, kwargs)
            return super().forward(*args, **kwargs) if output is None else output
        call = by_name(type(self), args, kwargs)
        if call is None or self.training:
            return super().forward(*args, **kwargs)
        tokens = tokens_of(call) if cache_of(call) is None and takes_cache(type(self)) else None
        if tokens is not None and (decoder := self._text_decoder()) is not None:
            # Some vision-language models would make a stock cache, and hand it to their decoder.
            decoder.add_cache(call, tokens, type(self))
            args, kwargs = (), call
        if self._leaves_masks_to_decoder(call):
            args, kwargs = (), call | {"attention_mask": UnbuiltMasks(call.get("attention_mask"))}
        with undone_on_failure(cache_of(call)):
            output = super().forward(*args, **kwargs)
        return self._with_our_cache(output, list(call.values()))

    def train(self, mode: bool = True) -> Any:
        if mode:
            ready_for_training(self)
        return super().train(mode)

    def _text_decoder(self) -> FusedDecoder | None:
        decoder = None if self.config.is_encoder_decoder else self.get_decoder()
        return decoder if isinstance(decoder, FusedDecoder) else None

    def _leaves_masks_to_decoder(self, call: dict[str, Any]) -> bool:
        """One plan serves a mask of padding, but built masks only one layer at a time."""
        decoder = self._text_decoder()
        if decoder is None or has_built_mask(call):
            return False
        if (family := family_of(decoder)) is None or family.owner_masks_are_causal is None:
            return False
        # The loss reads the mask, and a hook would see it.
        is_seen = call.get("labels") is not None or _is_wrapped(decoder)
        return not is_seen and family.owner_masks_are_causal(self, call)

    def _decode(self, decoder: FusedDecoder, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run from ids to logits in one call, if that is all that the stock forward would do."""
        call = by_name(type(self), args, kwargs)
        tokens = None if call is None else tokens_of(call)
        if call is None or tokens is None or decoder.fusion.is_bypassed:
            return None
        keep = call.pop("logits_to_keep", 0)
        if type(keep) is not int or not (keep == 0 or keep >= tokens.shape[1]):
            # The decoder would build a plan without the head, and the next token another.
            if not decoder.fusion.has_plan and not decoder.training:
                decoder.fusion.current(decoder, self)
            return None
        if _is_wrapped(decoder) or call.pop("labels", None) is not None:
            return None
        decoder.add_cache(call, tokens)
        whole = decoder.whole_with_head(call, tokens, self)
        return None if whole is None else decoder.run_whole(whole, call, tokens, self)

    def direct_runner(self, call: dict[str, Any]) -> Runner | None:
        """The runner, if running it is all that calling the model on one token would do."""
        decoder = stepped_decoder(self)
        if decoder is None or _is_wrapped(self) or _is_wrapped(decoder):
            return None
        between = body_of(self)
        if between is not decoder and (
            "forward" in vars(between) or any(internals.forward_hooks_of(between))
        ):
            return None
        whole = decoder.whole_with_head(call, call["input_ids"], self)
        return None if whole is None else whole.runner

    def direct_stamps(self) -> Callable[[], Any]:
        """While two calls give equal values, `direct_runner` would give the same one again."""
        decoder: Any = stepped_decoder(self)
        outer = Guards(dict.fromkeys([self, body_of(self), decoder]), [vars(self.config)])
        return stamps_of([outer, *decoder.fusion.guards])

    def _with_our_cache(self, output: Any, given: list[Any]) -> Any:
        """Models choose and build their caches in many ways, so ours takes over afterwards."""
        if not isinstance(output, dict | tuple):
            return output
        items = dict(output) if isinstance(output, dict) else dict(enumerate(output))
        first = next((value for value in items.values() if getattr(value, "ndim", 0)), None)
        for key, value in items.items():
            if isinstance(value, Cache) and first is not None and id(value) not in map(id, given):
                items[key] = our_cache(self, value, first.device, len(first))
                if isinstance(output, dict):
                    output[key] = items[key]
        return output if isinstance(output, dict) else tuple(items.values())
