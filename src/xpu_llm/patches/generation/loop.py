"""Greedy and sampled decoding, with little Python between one token and the next."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from ... import internals
from ...backends.base import check_ids
from ...compiler.exchanges import vocabulary_size
from ...kv import SteppedCache
from ...runtime.runner import Inputs, Runner
from ...runtime.static_step import StaticStep
from ...settings import settings_of
from ..arguments import CACHE_ARGUMENTS, GENERATION_EXTRAS, cache_argument, cache_of
from ..decoder import own_decoder, stepped_decoder
from .processors import Processors, checked

_KNOWN_ARGUMENTS = {
    *("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"),
    *CACHE_ARGUMENTS,
    *GENERATION_EXTRAS,
}
# These describe a prompt's pictures, and only the prefill reads them.
_PICTURES = {
    *("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw"),
    *("mm_token_type_ids", "mm_encoder_outputs"),
}


def is_served(model: Any, config: Any, arguments: dict[str, Any]) -> bool:
    """Whether each step would get only the new token, its position, the mask and the cache."""
    given = {name for name, value in arguments.items() if value is not None}
    is_text_only = own_decoder(model) is not None
    return (
        stepped_decoder(model) is not None
        and isinstance(cache_of(arguments), SteppedCache)
        and bool(arguments.get("use_cache"))
        and given <= (_KNOWN_ARGUMENTS if is_text_only else _KNOWN_ARGUMENTS | _PICTURES)
        and (is_text_only or "position_ids" in given)
        and getattr(arguments.get("attention_mask"), "ndim", 2) == 2
        and not (config.output_attentions or config.output_hidden_states)
        and all(
            getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name)
            for name in internals.STEP_METHODS
        )
    )


class _Steps:
    """Feeds the model the tokens in `ids`, by the most direct way that gives its own result."""

    def __init__(
        self, model: Any, arguments: dict[str, Any], ids: Tensor, may_change: bool
    ) -> None:
        """`may_change`: the caller's own code runs between steps, and could change the model."""
        self._model, self._ids, self._cache = model, ids[:, None], cache_of(arguments)
        self._mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        self._positions = None if positions is None else positions[..., -1:]
        length = self._cache.get_seq_length()
        self._runner: Runner | None = None
        if not may_change:
            self._runner = model.direct_runner(self._call(self._extended(self._mask)))
        if self._runner is not None and positions is not None and positions.is_cpu:
            # Without positions, some families count the tokens that the mask shows.
            is_plain = self._mask is None or self._mask.all()
            if is_plain and (self._positions == length - 1).all():
                self._mask = self._positions = None
        self._bare_call = self._call(None) | {"position_ids": None}
        self.static = None
        runner = self._runner
        records = any(getattr(layer, "record_past", False) for layer in self._cache.layers)
        if runner and runner.has_static_step and ids.device == runner.like.device and not records:
            self.static = StaticStep(runner, self._cache, ids, self._mask, self._positions)

    def _extended(self, mask: Tensor | None) -> Tensor | None:
        return None if mask is None else torch.cat([mask, mask.new_ones(len(mask), 1)], 1)

    def _call(self, mask: Tensor | None) -> dict[str, Any]:
        call = {"input_ids": self._ids, "attention_mask": mask, "position_ids": self._positions}
        return call | {cache_argument(type(self._model)): self._cache, "use_cache": True}

    def notice_changes(self, is_ahead: bool) -> bool:
        """Go through the model's forward from now on, if the runner no longer stands for it.

        Returns whether a step that was queued ahead still stands.
        """
        runner, static = self._runner, self.static
        if runner is None or self._model.direct_runner(self._bare_call) is runner:
            return is_ahead
        self._runner = self.static = None
        if static is None:
            return False
        if is_ahead:
            static.undo()
        self._mask, self._positions = static.so_far()
        return is_ahead and not static.is_undoable

    def logits(self) -> Tensor:
        """The caller may overwrite them."""
        if self.static is not None:
            return self.static()
        self._mask = self._extended(self._mask)
        if self._positions is not None:
            self._positions = self._positions + 1
        if self._runner is not None:
            inputs = Inputs(self._ids, self._cache, self._mask, self._positions)
            return self._runner(inputs, logits=True)[:, -1]
        # A hook may keep its inputs and outputs.
        call = self._call(self._mask) | {"input_ids": self._ids.to(self._model.device, copy=True)}
        return self._model(**call, return_dict=True).logits[:, -1].to(torch.float32, copy=True)


class _Stopping:
    """The usual criteria need only the token and the length, and so no tensors."""

    def __init__(self, criteria: Any) -> None:
        self.endings: set[int] = set()
        self.longest = float("inf")
        self.in_python = transformers.StoppingCriteriaList()
        for each in criteria:
            if type(each) is transformers.EosTokenCriteria:
                self.endings.update(each.eos_token_id.flatten().tolist())
            elif type(each) is transformers.MaxLengthCriteria:
                self.longest = min(self.longest, each.max_length)
            else:
                self.in_python.append(each)
        if type(criteria) is not transformers.StoppingCriteriaList:
            # The list itself has a say, as when parallel ranks agree on stopping.
            self.in_python = criteria


def _is_callers(thing: Any) -> bool:
    return not str(getattr(thing, "__module__", "")).startswith(("transformers.", "xpu_llm."))


def decode(
    model: Any,
    ids: Tensor,
    stock_processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    arguments: dict[str, Any],
) -> Any:
    as_dict, samples = config.return_dict_in_generate, bool(config.do_sample)
    scores: Any = () if as_dict and config.output_scores else None
    all_logits: Any = () if as_dict and config.output_logits else None
    processors = Processors(stock_processors, samples, settings_of(model).backend, ids.shape[1])
    stopping = _Stopping(criteria)
    reads_logits = bool(processors.in_python) or (scores, all_logits) != (None, None)
    reads_ids = reads_logits or bool(stopping.in_python)
    # A lone sequence ends the loop when it finishes, so it is never padded.
    pads = len(ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = int(internals.pad_token_of(config)) if pads else None

    # A GPU would report a bad id in a one-token prompt only after sampling had met its NaN.
    check_ids(ids[:, -1:], vocabulary_size(model.get_input_embeddings()))
    logits = internals.prefill(model, ids, config, arguments).logits[:, -1]
    dtype, device, logits = logits.dtype, logits.device, logits.to(torch.float32, copy=True)
    sampler = processors.sampler_for(ids, logits, dtype)
    may_change = any(map(_is_callers, [*stock_processors, *criteria]))
    streams_to_caller = streamer is not None and _is_callers(streamer)
    steps = _Steps(model, arguments, sampler.ids, may_change)
    # The step after the last is wasted, and must not stay in a cache that the caller can see.
    is_seen = not getattr(cache_of(arguments), "is_temporary", False)
    static = steps.static if device.type != "cpu" and not reads_ids else None
    looks_ahead = static is not None and (not is_seen or (static.is_undoable and not pads))

    finished, new, length = [False] * len(ids), [], ids.shape[1]
    while True:
        if reads_logits:
            logits = logits.to(dtype).to(ids.device, torch.float32, copy=True)
            all_logits = None if all_logits is None else (*all_logits, logits)
            logits, kept = processors.apply(ids, logits, scores is not None)
            scores, logits = None if scores is None else (*scores, kept), logits.to(device)
        if may_change:
            processors.pass_on_changes(sampler)
        sampler.draw(logits)
        length += 1
        is_ahead = looks_ahead and length < stopping.longest
        if is_ahead:
            logits = steps.logits()

        # The one wait for the device.
        drawn = sampler.read()
        tokens = [
            pad if is_done and pad is not None else checked(token, samples)
            for token, is_done in zip(drawn, finished, strict=True)
        ]
        if tokens != drawn and not looks_ahead:
            sampler.ids.copy_(torch.tensor(tokens))
        stops = [token in stopping.endings or length >= stopping.longest for token in tokens]
        if reads_ids:
            ids = torch.cat([ids, ids.new_tensor(tokens)[:, None]], 1)
            if stopping.in_python:
                stops = list(map(max, stops, stopping.in_python(ids, scores).tolist()))
            if may_change:
                sampler.ids.copy_(ids[:, -1])
        else:
            new.append(tokens)
        finished = list(map(max, finished, stops))
        if streamer is not None:
            streamer.put(torch.from_numpy(np.array(tokens, np.int64)))
        if all(finished):
            break
        if streams_to_caller:
            is_ahead = steps.notice_changes(is_ahead)
            looks_ahead = looks_ahead and steps.static is not None
        if not is_ahead:
            logits = steps.logits()

    if is_ahead and static is not None:
        static.undo()
    if new:
        ids = torch.cat([ids, ids.new_tensor(new).T], 1)
    if streamer is not None:
        streamer.end()
    if not as_dict:
        return ids
    cache = {cache_argument(type(model)): cache_of(arguments)}
    return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=all_logits, **cache)
