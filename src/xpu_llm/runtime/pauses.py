"""Runs a step in several native calls, where Python has something to do between them."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from torch import Tensor

from ..backends import Plan, torch_attention, torch_latent
from ..backends.ops import CausalConv, LatentAppend, RopeAppend
from ..backends.step import Step

# From this many on, a CPU comes back to Python between layers, which lets Ctrl-C in.
_SLOW_STEP_TOKENS = 128
# A pause after every layer would cost a small model 4% of its prefill.
_SECONDS_BETWEEN_PAUSES = 0.1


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
