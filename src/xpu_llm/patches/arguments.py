"""Reads the arguments of a forward, and decides whether the fused tier can serve them exactly."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..runtime.runner import Runner

# Transformers renamed the first to the second, and takes both for now.
CACHE_ARGUMENTS = ("past_key_values", "cache")

_SERVED = {
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "use_cache",
    "return_dict",
    "output_hidden_states",
}
# `generate` hands these on to the forward, which ignores them.
GENERATION_EXTRAS = ("tokenizer", "assistant_tokenizer")
# The first two are for the head and the loss, and some models hand them on.
_IGNORED = {"logits_to_keep", "num_items_in_batch", *GENERATION_EXTRAS, *CACHE_ARGUMENTS}
RECORDED_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


@cache
def _positional_names(cls: Any) -> list[str]:
    parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def cache_argument(cls: type) -> str:
    return "cache" if "cache" in _positional_names(cls) else "past_key_values"


def takes_cache(cls: type) -> bool:
    return cache_argument(cls) in _positional_names(cls)


def by_name(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The call's arguments as keywords, or None if Python would reject the call."""
    named = dict(zip(_positional_names(cls), args, strict=False)) | kwargs
    return named if len(named) == len(args) + len(kwargs) else None


def cache_of(call: dict[str, Any]) -> Any:
    return next((call[name] for name in CACHE_ARGUMENTS[::-1] if call.get(name) is not None), None)


def setting(call: dict[str, Any], config: Any, name: str, default: Any = None) -> Any:
    """An argument, or the config's value for it."""
    value = call.get(name)
    return getattr(config, name, default) if value is None else value


def tokens_of(call: dict[str, Any]) -> Tensor | None:
    """The ids or the embeddings. None if they are malformed, which Transformers then reports."""
    ids, embeds = call.get("input_ids"), call.get("inputs_embeds")
    tokens = embeds if ids is None else ids
    if (ids is None) == (embeds is None) or not isinstance(tokens, Tensor) or not tokens.numel():
        return None
    if ids is None:
        return tokens if tokens.ndim == 3 and tokens.is_floating_point() else None
    return tokens if tokens.ndim == 2 and tokens.dtype in (torch.int64, torch.int32) else None


def obstacle(call: dict[str, Any], tokens: Tensor, config: Any) -> str | None:
    """Why the fused tier cannot serve these arguments, if it can't."""
    for name in RECORDED_OUTPUTS:
        if name != "output_hidden_states" and setting(call, config, name):
            return f"{name} is set"
    if not getattr(config, "is_causal", True):
        return "attention is not causal"
    if torch.is_autocast_enabled(tokens.device.type):
        return "autocast is on"
    if internals.is_transforming():
        return "a tracer, a torch.func transform or forward-mode AD is on"
    return None


def unknown_argument(call: dict[str, Any], served: set[str]) -> str | None:
    for name in call.keys() - served - _IGNORED:
        if call[name] is not None and (name not in RECORDED_OUTPUTS or call[name]):
            return f"the fused tier does not know the argument {name}"
    return None


class UnbuiltMasks(dict):
    """A vision-language model takes this for built masks, and so hands its decoder the padding."""

    def __init__(self, padding: Tensor | None) -> None:
        self.padding = padding


def has_built_mask(call: dict[str, Any]) -> bool:
    """Whether the mask is the one that attention gets, or one for each type of layer."""
    mask = call.get("attention_mask")
    return isinstance(mask, dict) or getattr(mask, "ndim", None) == 4


def whole_obstacle(call: dict[str, Any], tokens: Tensor, runner: Runner, config: Any) -> str | None:
    """What else keeps a plan from standing in for all of the decoder's forward."""
    own = {runner.family.layer_inputs_argument} if runner.family.layer_inputs else set()
    if reason := unknown_argument(call, _SERVED | own):
        return reason
    if states := setting(call, config, "output_hidden_states"):
        is_usual = states is True and getattr(config, "tie_last_hidden_states", None) in (
            None,
            True,
        )
        if not is_usual or runner.is_split:
            return "output_hidden_states is set"
    cache, (sequences, count) = cache_of(call), tokens.shape[:2]
    length = count + (0 if cache is None else cache.get_seq_length())
    mask, positions = call.get("attention_mask"), call.get("position_ids")
    if mask is not None and getattr(mask, "shape", None) != (sequences, length):
        return "attention_mask is not [batch, cached and new tokens]"
    may_pack = mask is None and cache is None
    if positions is not None:
        if runner.is_multimodal and positions.ndim == 3 and len(positions) in (1, 3, 4):
            # Only the first of four counts a text's tokens.
            may_pack, positions = may_pack and len(positions) == 4, positions[0]
        if positions.shape not in ((sequences, count), (1, count)) or positions.is_floating_point():
            return "position_ids is not [batch, new tokens] integers"
        # Without a mask or a cache, Transformers reads a jump as the start of a new sequence.
        if may_pack and bool((positions.diff() != 1).any()):
            return "position_ids packs several sequences into a row"
    return None
