"""Runs a step in several native calls, where Python has something to do between them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..backends import Plan, torch_attention, torch_latent
from ..backends.ops import Buffer, CausalConv, LatentAppend, RopeAppend
from ..backends.step import Step
from ..compiler.pauses import Pause

# From this many on, a CPU comes back to Python between layers, which lets Ctrl-C in.
_SLOW_STEP_TOKENS = 128
# A pause after every layer would cost a small model 4% of its prefill.
_SECONDS_BETWEEN_PAUSES = 0.1


class PausedPlan(Plan):
    """Python takes over some ops. Steps that are too short for that stay one native call."""

    def __init__(self, plan: Plan, pauses: Mapping[int, Pause]) -> None:
        super().__init__(plan.ops, plan.device)
        self._plan, self._pauses = plan, pauses
        self._fewest_keys = min(pause.fewest_keys for pause in pauses.values())

    def allocate(
        self, tokens: int, given: dict[Buffer, Tensor], start: int = 0, stop: int | None = None
    ) -> dict[Buffer, Tensor]:
        return self._plan.allocate(tokens, given, start, stop)

    def run(self, step: Step, start: int = 0, stop: int | None = None) -> None:
        asked, length = range(len(self.ops))[start:stop], max(step.batch.key_counts)
        for index, pause in self._pauses.items():
            if index in asked and length >= pause.fewest_keys and step.batch.tokens:
                self._plan.run(step, start, index)
                with torch.no_grad():
                    pause.function(step, partial(self._run_one, index))
                start = index + 1
        self._plan.run(step, start, stop)

    def _run_one(self, index: int, step: Step) -> None:
        self._plan.run(step, index, index + 1)

    def bind(self, step: Step, longest: int) -> Callable[[int], None]:
        paused = super().bind(step, longest)
        if step.batch.key_counts[0] >= self._fewest_keys:
            return paused
        native = self._plan.bind(step, longest)
        return lambda length: native(length) if length < self._fewest_keys else paused(length)


def _layers_for_next_call(layers: int, seconds: float) -> int:
    # At most twice as many, since the first call runs only a part of a layer.
    if 2 * seconds <= _SECONDS_BETWEEN_PAUSES:
        return 2 * layers
    return max(1, int(layers * _SECONDS_BETWEEN_PAUSES / seconds))


def _keys_to_append(op: RopeAppend | LatentAppend, step: Step) -> Tensor:
    if isinstance(op, LatentAppend):
        return torch_latent.keys_to_append(op, step)
    return torch_attention.keys_to_append(op, step)


def run_with_pauses(
    plan: Plan, step: Step, layers: Sequence[Any], start: int = 0, stop: int | None = None
) -> None:
    """On an empty 8-bit cache, pause before each append, for the layer to see its first keys."""
    is_slow = step.batch.tokens >= _SLOW_STEP_TOKENS and plan.device.type == "cpu"
    waiting, at_once, wants_profile = (
        0,
        1,
        any(getattr(each, "wants_profile", 0) for each in layers),
    )
    for index, op in enumerate(plan.ops[start:stop] if is_slow or wants_profile else (), start):
        if not isinstance(op, RopeAppend | LatentAppend | CausalConv):
            continue
        layer, waiting = layers[op.layer], waiting + 1
        if layer.wants_profile or (is_slow and waiting >= at_once):
            began = perf_counter()
            plan.run(step, start, index)
            at_once = _layers_for_next_call(waiting, perf_counter() - began)
            start, waiting = index, 0
        if not isinstance(op, CausalConv) and layer.wants_profile:
            keys = _keys_to_append(op, step).unflatten(0, (step.batch.sequences, -1))
            layer.make_profile(keys.transpose(1, 2))
    plan.run(step, start, stop)
