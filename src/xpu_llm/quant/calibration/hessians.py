"""Measures the inputs of every packed weight, one layer at a time.

The Hessians of all layers would not fit in memory. So each batch's forward runs in a greenlet that
stops before every layer, until all batches have come that far. The model's own code runs, and
whatever it hands from layer to layer stays where it is.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from greenlet import GreenletExit, getcurrent, greenlet
from torch import Tensor, nn
from transformers.utils import logging

from ...backends.ops import BLOCK
from ...backends.search import divided
from ..convert import packed_weights, vocabulary_modules, weight_name
from ..inputs import Inputs
from ..mixtures import first_projections, stacks_of
from ..modules import own_packed_weights
from .journal import Journal
from .text import run

WIDEST_SPAN = 2048
# An expert meets too few tokens to tell more.
_EXPERT_SPAN = 128
# Only panels on and below the diagonal are multiplied.
_PANEL = 256
# No token counts with more than this many times the typical norm.
_NORM_CAP = 3
# An expert's mean squares start from this many tokens with even inputs.
_PRIOR_TOKENS = 16


class _Sums:
    def __init__(self, columns: int, widest: int, device: torch.device) -> None:
        spans = -(-columns // widest)
        width = -(-columns // (spans * BLOCK)) * BLOCK
        self.squares = torch.zeros(columns, dtype=torch.float32, device=device)
        self.products = self.squares.new_zeros(spans, width, width)
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        if not len(rows):
            return
        self.squares += rows.square().sum(0)
        self.tokens += len(rows)
        norms = rows.norm(dim=1, keepdim=True)
        # Llama 4 gives an expert zeros for the tokens that did not choose it.
        cap = _NORM_CAP * torch.where(norms > 0, norms, torch.nan).nanmedian().nan_to_num(0)
        spans, width, _ = self.products.shape
        rows = F.pad(rows * divided(cap, norms).clamp_max(1), (0, spans * width - rows.shape[1]))
        for total, part in zip(self.products, rows.split(width, 1), strict=True):
            for at in range(0, width, _PANEL):
                total[at:, at : at + _PANEL].addmm_(part[:, at:].T, part[:, at : at + _PANEL])

    def finished(self, prior: int = 0) -> Inputs:
        diagonal = self.products.diagonal(dim1=1, dim2=2)
        factors = divided(torch.ones_like(diagonal), diagonal.sqrt())
        lower = self.products.tril().mul_(factors[..., None]).mul_(factors[:, None]).half()

        def mean(sums: Tensor) -> Tensor:
            even = sums.mean() / self.tokens if self.tokens else 1
            return (sums + prior * even) / max(1, self.tokens + prior)

        found = mean(self.squares), mean(diagonal).sqrt(), lower + lower.tril(-1).mT
        return Inputs(*(each.cpu() for each in (*found, torch.tensor(self.tokens))))


class _Recorder:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.sources: dict[str, str] = {}
        """For each weight, the first one that has the same input."""
        self._sums: dict[str, _Sums] = {}
        self._experts: dict[str, list[_Sums]] = {}
        self._last: tuple[Tensor, str] | None = None

    def of_module(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        if name not in self.sources:
            is_shared = self._last is not None and self._last[0] is x
            self.sources[name] = self._last[1] if self._last and is_shared else name
        self._last = x, self.sources[name]
        if self.sources[name] == name and name not in self._journal:
            if name not in self._sums:
                self._sums[name] = _Sums(x.shape[-1], WIDEST_SPAN, x.device)
            self._sums[name].add(x)

    def of_expert(self, name: str, count: int, index: int, multiply: Any, x: Tensor) -> Tensor:
        self.sources[name] = name
        if name not in self._journal:
            if name not in self._experts:
                new = partial(_Sums, x.shape[-1], _EXPERT_SPAN, x.device)
                self._experts[name] = [new() for _ in range(count)]
            self._experts[name][index].add(x)
        return multiply(x)

    def flush(self) -> None:
        self._last = None
        while self._sums:
            name, sums = self._sums.popitem()
            self._write(name, vars(sums.finished()))
        while self._experts:
            name, experts = self._experts.popitem()
            each = [vars(sums.finished(_PRIOR_TOKENS)) for sums in experts]
            self._write(name, {key: torch.stack([one[key] for one in each]) for key in each[0]})

    def _write(self, name: str, fields: dict[str, Tensor]) -> None:
        if not fields["squares"].isfinite().all():
            raise ValueError(
                f"On the calibration text, the input of {name} is not finite. Load the model in "
                "bfloat16 or float32."
            )
        self._journal.write(name, fields)

    def watch(self, path: str, module: nn.Module, undo: ExitStack) -> None:
        stacks, first = stacks_of(module), first_projections(module)
        for attribute, weight in own_packed_weights(module).items():
            name, stack = weight_name(path, attribute), weight.matrix
            if attribute in stacks and attribute not in first:
                self._watch_experts(name, stack, undo)
            elif not isinstance(module, nn.Embedding):
                # Here the experts share the inputs of all tokens, since each may see only a few.
                hook = partial(self.of_module, name)
                undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _watch_experts(self, name: str, stack: Any, undo: ExitStack) -> None:
        """Their down projections are no modules, so nothing there takes a hook."""
        for index in range(stack.count):
            expert = stack.expert(index)
            expert.multiply = partial(self.of_expert, name, stack.count, index, expert.multiply)
            undo.callback(delattr, expert, "multiply")


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not isinstance(module, nn.ModuleList | nn.Sequential):
            yield from _layers(child)
        elif any(packed_weights(child)):
            yield child


def _stop(*_: Any) -> None:
    raise GreenletExit


def _in_lockstep(
    forwards: Sequence[Callable[[], Any]], layers: Sequence[nn.Module], between: Callable[[], None]
) -> None:
    caller, running = getcurrent(), [greenlet(each) for each in forwards]

    def pause(*_: Any) -> None:
        caller.switch()

    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(pause))
        for each in running:
            each.gr_context = copy_context()
            undo.callback(each.throw)
        bar = logging.tqdm(total=len(layers) + 1, desc="Calibrating", unit="layer", delay=1)
        undo.callback(bar.close)
        while running := [each for each in running if not each.dead]:
            for each in running:
                each.switch()
            between()
            bar.update()


def measure_inputs(model: nn.Module, batches: Sequence[Tensor], journal: Journal) -> dict[str, str]:
    """Returns, for each weight that the text reached, the step of `journal` with its `Inputs`."""
    recorder = _Recorder(journal)

    def measure() -> dict[str, Tensor]:
        with ExitStack() as undo:
            for path, module in model.named_modules():
                recorder.watch(path, module, undo)
            for head in vocabulary_modules(model, "get_output_embeddings")[:1]:
                undo.enter_context(head.register_forward_pre_hook(_stop))
            forwards = [partial(_discarding, model, ids) for ids in batches]
            _in_lockstep(forwards, list(_layers(model)), recorder.flush)
        return {json.dumps(pair): torch.empty(0) for pair in recorder.sources.items()}

    return dict(map(json.loads, journal.once("all inputs", measure)))


def _discarding(model: nn.Module, ids: Tensor) -> None:
    run(model, ids)
