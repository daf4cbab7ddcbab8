"""Gathers the calls of neighbouring layers, inside the model's own loop, into one native call.

A layer returns a tensor that is not filled yet, and the next one takes it without looking. They run
when something else uses such a tensor, or when the model's forward ends. Those that are still held
by then are filled, so a model can collect hidden states or work between its layers.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import internals
from ...runtime.stack import StackInputs, StackRunner
from .arguments import Masks, inputs_of, past_of


class _Unfilled(Tensor):
    """Once it is filled, its class becomes `Tensor`."""

    flush: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in internals.leaves((args, kwargs)):
            if type(each) is cls:
                each.flush()
        return func(*args, **kwargs or {})


@dataclass
class _Run:
    inputs: StackInputs
    first: int
    arguments: dict[str, Any]
    past: int
    like: dict[str, Any]
    outputs: list[weakref.ref[Tensor]] = field(default_factory=list)


class Deferred:
    """The layers that have been called in one forward, and have not run yet."""

    def __init__(self, runner: StackRunner, skips_padding: bool) -> None:
        self._runner, self._skips_padding, self._masks = runner, skips_padding, Masks()
        self._run: _Run | None = None

    def _continues(self, run: _Run, index: int, call: dict[str, Any]) -> bool:
        causal, arguments = self._runner.causal, run.arguments
        return (
            index == run.first + len(run.outputs)
            and call.get("hidden_states") is run.outputs[-1]()
            and call.keys() - {"hidden_states"} == arguments.keys()
            and all(call[name] is value for name, value in arguments.items())
            and causal[index] == causal[run.first]
            and past_of(self._runner, index, call) == run.past
        )

    @staticmethod
    def needs_grad(call: dict[str, Any]) -> bool:
        tensors = (each for each in internals.leaves(call) if isinstance(each, Tensor))
        return any(type(each) is not _Unfilled and each.requires_grad for each in tensors)

    def add(self, index: int, call: dict[str, Any]) -> Tensor:
        """The layer's output. Raises `NotFusable` if its own forward has to compute that."""
        if (run := self._run) is None or not self._continues(run, index, call):
            self.flush()
            inputs = inputs_of(self._runner, index, call, self._masks)
            inputs = inputs.without_padding() if self._skips_padding else inputs
            arguments, past = dict(call), past_of(self._runner, index, call)
            states = arguments.pop("hidden_states")
            like = {"size": states.shape, "dtype": states.dtype, "device": states.device}
            run = self._run = _Run(inputs, index, arguments, past, like)
        output: Any = torch.empty(**run.like)
        run.outputs.append(weakref.ref(output))
        output.flush, output.__class__ = self.flush, _Unfilled
        return output

    def drop(self) -> list[Tensor | None]:
        """Forget the waiting layers, and give those of their outputs that someone holds."""
        run, self._run = self._run, None
        outputs = [each() for each in run.outputs] if run else []
        for output in outputs:
            if output is not None:
                output.__class__ = Tensor
                del vars(output)["flush"]
        return outputs

    def flush(self) -> None:
        if (run := self._run) is not None:
            self._runner(run.inputs, run.first, self.drop())
