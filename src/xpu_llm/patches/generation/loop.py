"""Greedy and sampled decoding, with little Python between one token and the next."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from ... import internals
from ...backends.base import check_ids
from ...compiler.exchanges import vocabulary_size
from ...families.registry import family_of
from ...kv import SteppedCache
from ...runtime.speculation import Speculation
from ...settings import settings_of
from ..arguments import CACHE_ARGUMENTS, GENERATION_EXTRAS, cache_argument, cache_of
from ..decoder import own_decoder, stepped_decoder
from .candidates import Candidates
from .mtp import tapping
from .processors import Processors, checked
from .steps import Steps

_KNOWN_ARGUMENTS = {
    *("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"),
    *CACHE_ARGUMENTS,
    *GENERATION_EXTRAS,
}
# These describe a prompt's pictures and sounds, and only the prefill reads them.
_PICTURES = {
    *("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw"),
    *("mm_token_type_ids", "mm_encoder_outputs", "image_position_ids", "video_position_ids"),
    *("input_features", "input_features_mask"),
}


def _is_plain(model: Any, name: str) -> bool:
    function, decoder = getattr(getattr(model, name), "__func__", None), stepped_decoder(model)
    family = None if decoder is None else family_of(decoder)
    is_stock = getattr(function, "__module__", "").startswith("transformers.models.")
    is_harmless = is_stock and family is not None and family.owner_steps_plainly
    return is_harmless or function is getattr(GenerationMixin, name)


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
        and all(_is_plain(model, name) for name in internals.STEP_METHODS)
    )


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
    return not str(getattr(thing, "__module__", "")).startswith("transformers.")


def _host_rows(width: int) -> Iterator[tuple[Tensor, Any]]:
    """Tensors for a streamer, each with an array that writes to it.

    Many are made at once: after a step, the processor's caches hold none of PyTorch's code.
    """
    kept = []
    while True:
        block = torch.empty(64, width, dtype=torch.int64, device="cpu")
        kept.append(block.unbind())
        yield from zip(kept[-1], (row.data for row in block.numpy()), strict=True)


def decode(
    model: Any,
    ids: Tensor,
    stock_processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    arguments: dict[str, Any],
    candidates: Candidates | None = None,
    uses_head: bool = False,
) -> Any:
    as_dict, samples = config.return_dict_in_generate, bool(config.do_sample)
    scores: Any = () if as_dict and config.output_scores else None
    all_logits: Any = () if as_dict and config.output_logits else None
    rejects = samples and candidates is not None and candidates.are_sampled
    # Rejection sampling needs the very scores that each side draws from, ties included.
    backend, in_op = settings_of(model).backend, not (rejects or (samples and config.is_assistant))
    processors = Processors(stock_processors, samples, backend, ids.shape[1], in_op)
    stopping = _Stopping(criteria)
    reads_logits = rejects or bool(processors.in_python) or (scores, all_logits) != (None, None)
    reads_ids = reads_logits or bool(stopping.in_python) or candidates is not None
    # A lone sequence ends the loop when it finishes, so it is never padded.
    pads = len(ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = int(internals.pad_token_of(config)) if pads else None

    # A GPU would report a bad id in a one-token prompt only after sampling had met its NaN.
    check_ids(ids[:, -1:], vocabulary_size(model.get_input_embeddings()))
    states: list[Tensor] = []
    with tapping(states if uses_head else None):
        logits = internals.prefill(model, ids, config, arguments).logits[:, -1]
    dtype, device, logits = logits.dtype, logits.device, logits.to(torch.float32, copy=True)
    sampler = processors.sampler_for(ids, logits, torch.float32 if rejects else dtype)
    may_change = any(map(_is_callers, [*stock_processors, *criteria]))
    watches = may_change or (streamer is not None and _is_callers(streamer))
    steps = Steps(model, arguments, sampler.ids, watches)
    head = (
        steps.head_drafter(ids[0], states, stopping.longest - ids.shape[1]) if uses_head else None
    )
    drafter = head or candidates
    speculation = None if drafter is None else Speculation(steps, drafter)
    # The step after the last is wasted, and must not stay in a cache that the caller can see.
    static = steps.static if device.type != "cpu" and not reads_ids else None
    looks_ahead = static is not None and (not steps.is_seen or (static.is_undoable and not pads))

    rows, length, is_ahead = _host_rows(len(ids)), ids.shape[1], False
    new: list[list[int]] = []
    finished: set[int] = set()
    try:
        while True:
            if reads_logits:
                logits = logits.to(dtype).to(ids.device, torch.float32, copy=True)
                all_logits = None if all_logits is None else (*all_logits, logits)
                logits, kept = processors.apply(ids, logits, scores is not None)
                scores, logits = None if scores is None else (*scores, kept), logits.to(device)
                logits = speculation.favouring_draft(logits) if speculation and rejects else logits
            if may_change:
                processors.pass_on_changes(sampler)
            sampler.draw(logits)
            length += 1
            if is_ahead := looks_ahead and length < stopping.longest and (not head or head.rests):
                logits = steps.logits()

            # The one wait for the device.
            tokens, (streamed, cells) = sampler.read(), next(rows)
            for row, token in enumerate(tokens):
                if pad is not None and row in finished:
                    tokens[row] = token = pad
                elif token < 0:
                    tokens[row] = token = checked(token, samples)
                if token in stopping.endings:
                    finished.add(row)
                cells[row] = token
            if head:
                head.saw(token)
            if pad is not None and finished and not looks_ahead:
                sampler.ids.copy_(streamed)
            if reads_ids:
                ids = torch.cat([ids, streamed[:, None].to(ids)], 1)
                if stopping.in_python:
                    stops = stopping.in_python(ids, scores).tolist()
                    finished.update(row for row, is_done in enumerate(stops) if is_done)
                if may_change:
                    sampler.ids.copy_(ids[:, -1])
                    token = int(ids[0, -1]) if speculation else token
            else:
                new.append(tokens)
            if streamer is not None:
                streamer.put(streamed)
            if len(finished) == len(tokens) or length >= stopping.longest:
                break
            if watches and steps.has_changed():
                is_ahead, looks_ahead = is_ahead and not steps.undo(), False
                if speculation:
                    speculation.close()
            if not is_ahead:
                logits = speculation.logits(ids, token) if speculation else steps.logits()
    finally:
        if speculation:
            speculation.close()

    if is_ahead:
        steps.undo()
    if new:
        ids = torch.cat([ids, ids.new_tensor(new).T], 1)
    if streamer is not None:
        streamer.end()
    if not as_dict:
        return ids
    cache = {cache_argument(type(model)): cache_of(arguments)}
    return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=all_logits, **cache)
