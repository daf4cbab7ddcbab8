"""Greedy and sampled decoding, with little Python between one token and the next."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from ... import internals
from ...backends.base import check_ids
from ...compiler.exchanges import vocabulary_size
from ...kv import SteppedCache
from ...runtime.runner import Inputs
from ..arguments import CACHE_ARGUMENTS, GENERATION_EXTRAS, cache_argument, cache_of
from ..decoder import own_decoder
from .choice import Chooser

_KNOWN_ARGUMENTS = {
    *("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"),
    *CACHE_ARGUMENTS,
    *GENERATION_EXTRAS,
}


def is_served(model: Any, config: Any, arguments: dict[str, Any]) -> bool:
    """Whether each step would get only the new token, its position, the mask and the cache."""
    shapes = (
        getattr(arguments.get(name), "ndim", 2) for name in ("attention_mask", "position_ids")
    )
    return (
        own_decoder(model) is not None
        and isinstance(cache_of(arguments), SteppedCache)
        and bool(arguments.get("use_cache"))
        and all(name in _KNOWN_ARGUMENTS for name, value in arguments.items() if value is not None)
        and all(ndim == 2 for ndim in shapes)
        and not (config.output_attentions or config.output_hidden_states)
        and all(
            getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name)
            for name in internals.STEP_METHODS
        )
    )


class _Steps:
    """Feeds the model one token after another."""

    def __init__(self, model: Any, arguments: dict[str, Any], may_change: bool) -> None:
        """`may_change`: the caller's own code runs between steps, and could change the model."""
        self._model, self._may_change = model, may_change
        self._cache = cache_of(arguments)
        self._mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        self._positions = None if positions is None else positions[:, -1:]
        if positions is not None and positions.is_cpu:
            is_default = (self._positions == self._cache.get_seq_length() - 1).all()
            # Without positions, some families count the tokens that the mask shows.
            is_default = is_default and (self._mask is None or self._mask.all())
            self._positions = None if is_default else self._positions
        self._runner = None

    def logits(self, tokens: Tensor) -> Tensor:
        if self._mask is not None:
            self._mask = torch.cat([self._mask, self._mask.new_ones(len(tokens), 1)], 1)
        if self._positions is not None:
            self._positions = self._positions + 1
        if self._runner is not None:
            inputs = Inputs(tokens, self._cache, self._mask, self._positions)
            return self._runner(inputs, logits=True)

        call = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": self._positions}
        call |= {cache_argument(type(self._model)): self._cache, "use_cache": True}
        if not self._may_change:
            self._runner = self._model.direct_runner(call)
        return self._model(**call, return_dict=True).logits


def _is_stock(thing: Any) -> bool:
    return thing is None or type(thing).__module__.startswith("transformers.")


def decode(
    model: Any,
    ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    arguments: dict[str, Any],
) -> Any:
    as_dict = config.return_dict_in_generate
    scores: Any = () if as_dict and config.output_scores else None
    all_logits: Any = () if as_dict and config.output_logits else None
    choose = Chooser(
        processors, config.do_sample, keeps_scores=(scores, all_logits) != (None, None)
    )
    # A lone sequence ends the loop when it finishes, so it is never padded.
    pads = len(ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = internals.pad_token_of(config).to(ids.device) if pads else None
    finished = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    # A GPU would report a bad id in a one-token prompt only after sampling had met its NaN.
    check_ids(ids[:, -1:], vocabulary_size(model.get_input_embeddings()))
    output = internals.prefill(model, ids, config, arguments).logits
    steps = _Steps(model, arguments, not all(map(_is_stock, [*processors, *criteria, streamer])))
    while True:
        logits = output[:, -1].to(ids.device, torch.float32, copy=True)
        tokens, processed = choose(ids, logits)
        if scores is not None:
            scores += (processed,)
        if all_logits is not None:
            all_logits += (logits,)
        if pad is not None:
            tokens = torch.where(finished, pad, tokens)
        ids = torch.cat([ids, tokens[:, None]], 1)
        finished = finished | criteria(ids, scores)

        # The one wait for the device.
        if streamer is None:
            flags = finished.tolist()
        else:
            on_host = torch.stack([tokens, finished]).cpu()
            streamer.put(on_host[0])
            flags = on_host[1].tolist()
        if all(flags):
            break
        output = steps.logits(ids[:, -1:])

    if streamer is not None:
        streamer.end()
    if not as_dict:
        return ids
    cache = {cache_argument(type(model)): cache_of(arguments)}
    return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=all_logits, **cache)
