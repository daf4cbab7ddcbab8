"""ipex-llm's ways to draft tokens, as arguments for Transformers' assisted decoding."""

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ... import internals
from ...errors import warn_slow_path
from ...mixins import Mixin

# These tune only the speed of ipex-llm's own loop.
_UNUSED = ("auto_th_stop_draft", "auto_parameters", "hf_adjust", "min_step_draft", "th_batch_num")
_DRAFT_STEPS, _DRAFT_CONFIDENCE = 8, 0.8
_POSITIONAL = ("inputs", "generation_config")


class _Tally:
    """A streamer that leaves ipex-llm's figures on the model."""

    def __init__(self, model: nn.Module, streamer: Any) -> None:
        self._model, self._streamer = model, streamer
        self._start, self._first, self._count = time.perf_counter(), 0.0, -1

    def put(self, tokens: Tensor) -> None:
        if self._count == 0:
            self._first = time.perf_counter() - self._start
        # The prompt comes first.
        self._count += 1 if self._count < 0 else tokens.numel()
        if self._streamer is not None:
            self._streamer.put(tokens)

    def end(self) -> None:
        vars(self._model).update(first_token_time=self._first, n_token_generated=self._count)
        if self._streamer is not None:
            self._streamer.end()


def _obstacle(model: Any, call: dict[str, Any]) -> str | None:
    configs = call.get("generation_config"), model.generation_config

    def setting(name: str) -> Any:
        values = (call.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    inputs = (call.get(name) for name in ("inputs", "input_ids", "inputs_embeds", "input_features"))
    if any(len(each) > 1 for each in inputs if isinstance(each, Tensor)):
        return "there is more than one sequence"
    for name in ("num_beams", "num_return_sequences"):
        if (setting(name) or 1) > 1:
            return f"{name} is above 1"
    if setting("use_cache") is False or setting("cache_implementation") not in (None, "dynamic"):
        return "there is no dynamic cache"
    return None


def _with_drafts(model: Any, args: tuple[Any, ...], given: dict[str, Any]) -> dict[str, Any]:
    kwargs = {name: value for name, value in given.items() if name not in _UNUSED}
    lookahead = kwargs.pop("lookahead", None)
    steps = kwargs.pop("max_step_draft", None) or _DRAFT_STEPS
    confidence = kwargs.pop("th_stop_draft", _DRAFT_CONFIDENCE)
    if lookahead is not None and (type(lookahead) is not int or lookahead < 0):
        raise ValueError(f"lookahead is a number of tokens, such as 3, not {lookahead!r}.")
    draft = getattr(model, "draft_model", None)
    has_own = kwargs.get("assistant_model") is not None or kwargs.get("prompt_lookup_num_tokens")
    if has_own or len(args) > len(_POSITIONAL) or not (lookahead or draft is not None):
        return kwargs
    if reason := _obstacle(model, dict(zip(_POSITIONAL, args, strict=False)) | kwargs):
        warn_slow_path(f"generating without drafts, because {reason}.")
        return kwargs
    kwargs["streamer"] = _Tally(model, kwargs.get("streamer"))
    if lookahead or draft is None:
        return kwargs | {"prompt_lookup_num_tokens": lookahead}
    # Transformers reads these from the draft alone. They change no token.
    draft.generation_config.num_assistant_tokens = steps
    draft.generation_config.assistant_confidence_threshold = confidence
    return kwargs | {"assistant_model": draft}


def attach_draft(model: nn.Module, draft: nn.Module) -> None:
    """Not as a child, which would be saved, trained and adapted with the model."""
    vars(model)["draft_model"] = draft


class DraftingModel(Mixin, nn.Module):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return super().generate(*args, **_with_drafts(self, args, kwargs))  # type: ignore[misc]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for name in ("draft_model", "mtp_head"):
            if recurse and (drafter := vars(self).get(name)) is not None:
                internals.apply_to_tensors(drafter, fn)
        return super()._apply(fn, recurse)
