"""Divides Transformers' logits processors between the sampling op and Python."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ...backends.ops import NOT_A_NUMBER
from ...runtime.sampler import History, Sampler, Sampling

# In the order in which the op applies them.
_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def _is_plain(processor: Any, kind: type) -> bool:
    return (
        type(processor) is kind
        and getattr(processor, "filter_value", -torch.inf) == -torch.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
    )


def _fits_the_op(penalty: Any, prompt_length: int) -> bool:
    """The op counts every token that it draws, and only under a penalty."""
    if not _is_plain(penalty, transformers.RepetitionPenaltyLogitsProcessor):
        return False
    ignored = penalty.prompt_ignore_length
    most = ignored.max() if isinstance(ignored, Tensor) else ignored or 0
    return bool(penalty.penalty != 1 and most <= prompt_length)


def _histories(ids: Tensor, ignored: Any) -> list[History]:
    rows = ids.tolist()
    starts = ignored.tolist() if isinstance(ignored, Tensor) else [ignored or 0] * len(rows)
    return [(row[start:], len(row[start:])) for row, start in zip(rows, starts, strict=True)]


class Processors:
    """A seed gives the same tokens whether or not scores are kept."""

    def __init__(
        self,
        processors: Sequence[Any],
        samples: bool,
        backend: str,
        prompt_length: int = 0,
        in_op: bool = True,
    ) -> None:
        self._all, self._backend = transformers.LogitsProcessorList(processors), backend
        first = list(processors)
        self._settings: dict[str, Any] = {"temperature": float(samples)}
        self._sources: dict[str, tuple[Any, str]] = {}
        for kind, name in reversed(_WARPERS.items()):
            if in_op and samples and first and _is_plain(first[-1], kind):
                self._sources[name] = first.pop(), name
        self._penalty = None
        if in_op and len(first) == 1 and _fits_the_op(first[0], prompt_length):
            self._penalty = first.pop()
            self._sources["repetition_penalty"] = self._penalty, "penalty"
        self._settings |= {name: getattr(*source) for name, source in self._sources.items()}
        self.in_python = transformers.LogitsProcessorList(first)

    def sampler_for(self, ids: Tensor, logits: Tensor, dtype: torch.dtype) -> Sampler:
        """`dtype` is the model's, to which a forward would have rounded the logits."""
        rows = len(ids)
        seeds = [0] * rows
        if self._settings["temperature"]:
            seeds = torch.randint(2**48, (rows,), device="cpu").tolist()
        settings = [Sampling(**self._settings, seed=seed) for seed in seeds]
        histories: list[History] = [((), 0)] * rows
        if self._penalty is not None:
            histories = _histories(ids, self._penalty.prompt_ignore_length)
        dtype = torch.float32 if self.in_python else dtype
        return Sampler(self._backend, logits, settings, histories, dtype)

    def pass_on_changes(self, sampler: Sampler) -> None:
        """The caller's own code may have changed a processor, such as its temperature."""
        for name, source in self._sources.items():
            if (value := getattr(*source)) != self._settings[name]:
                self._settings[name] = value
                sampler.change(name, value)

    def apply(self, ids: Tensor, logits: Tensor, keeps: bool) -> tuple[Tensor, Tensor | None]:
        """What the op should get, as a new tensor, and if it `keeps` them the final scores."""
        scores = self.in_python(ids, logits)
        for_op = scores.clone()
        if not keeps:
            return for_op, None
        for processor in self._all[len(self.in_python) :]:
            scores = processor(ids, scores)
        return for_op, scores


def checked(token: int, samples: bool) -> int:
    """Where nothing is allowed, greedy search takes token 0, as in Transformers."""
    if token == NOT_A_NUMBER:
        raise RuntimeError(
            "The logits hold NaN, so no token can be chosen. If the model is in float16, try "
            "bfloat16 or float32."
        )
    if token < 0 and samples:
        raise RuntimeError("The logits processors leave no token to sample. Allow at least one.")
    return max(token, 0)


class ForcedChoice:
    """The only processor of Transformers' loop, which then draws what ours would have."""

    def __init__(self, processors: Processors, keeps_scores: bool) -> None:
        self._processors, self._keeps_scores = processors, keeps_scores
        self._sampler: Sampler | None = None
        self.scores: tuple[Any, ...] = ()

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        self._sampler = self._sampler or self._processors.sampler_for(ids, logits, torch.float32)
        for_op, scores = self._processors.apply(ids, logits, self._keeps_scores)
        self.scores += (scores,) * self._keeps_scores
        self._processors.pass_on_changes(self._sampler)
        self._sampler.draw(for_op)
        for token in self._sampler.read():
            checked(token, samples=True)
        return torch.full_like(logits, -torch.inf).scatter_(1, self._sampler.ids[:, None], 0)
