"""What runs a scheduler's steps: one packed plan, or else the model's own forward."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...errors import warn_slow_path
from ...kv import cache_name
from ...kv.memory import layer_width
from ...kv.paged import PagePool
from ...runtime.packed import Piece, run_packed, runner_of, sample_pages
from ...runtime.ropes import context_length, restart_length, steady_length
from ...runtime.runner import Runner
from ...runtime.sizing import affordable_pages, page_count, slot_count
from ...settings import settings_of
from ..arguments import CACHE_ARGUMENTS

_STATE_ARGUMENTS = (*CACHE_ARGUMENTS[::-1], "cache_params", "state")


def layout_of(runner: Runner | None) -> Any:
    """What pages have to be made again for."""
    return runner and (runner.states, [(like.dtype, like.device) for like in runner.likes])


def _agreed(model: Any, pages: int) -> int:
    """Every rank schedules for itself, and must come to the same batches."""
    ranks = getattr(model, "ranks", None)
    return pages if ranks is None else min(ranks.everyones(pages, in_background=True))


class _Executor:
    layout: Any = None
    shareable_length = 0

    def __init__(self, model: Any) -> None:
        self._model, self.backend = model, settings_of(model).backend
        self.vocabulary = model.config.get_text_config().vocab_size
        self.positions, self.restart_length = context_length(model), restart_length(model)


class PackedExecutor(_Executor):
    packs = True

    def __init__(self, model: Any, runner: Runner, config: Any) -> None:
        super().__init__(model)
        name = cache_name(settings_of(model).kv_cache, runner.like.device, 1)
        samples = sample_pages(runner, name, self.vocabulary, self.positions)
        count = _agreed(model, page_count(samples, config))
        slots = _agreed(model, slot_count(samples, config))
        self.pool = PagePool(samples, count, config.page_size, slots)
        self.pool.has_recurrent_state = not _agreed(model, not self.pool.has_recurrent_state)
        self.layout = layout_of(runner)
        self._adopt(runner)
        self.shareable_length = _agreed(model, self.shareable_length)

    def _adopt(self, runner: Runner) -> None:
        self._runner = runner
        lengths = [
            steady_length(each.module, each.layer_type) for each in runner.program.called_ropes
        ]
        self.shareable_length = min(lengths, default=self.pool.count * self.pool.page_size)

    def refresh(self) -> bool:
        runner = runner_of(self._model)
        if runner is self._runner:
            return False
        if runner is None or layout_of(runner) != self.layout:
            raise RuntimeError(
                "Since this manager was made, the model has changed its dtype or device, or left "
                "the fused tier, as explain(model) shows. Undo that, or make a new manager."
            )
        self._adopt(runner)
        return True

    def __call__(self, ids: list[int], pieces: list[Piece]) -> Tensor:
        return run_packed(self._runner, ids, pieces, self.pool.table)


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)
    cached: int = 0
    state: dict[str, Any] = field(default_factory=dict)


class _Caches:
    """Stands in for a `PagePool`. A slot has a cache, and pages only bound the tokens in all."""

    has_recurrent_state = True

    def __init__(self, count: int, page_size: int, slots: int) -> None:
        self.count, self.page_size, self.slots = count, page_size, slots
        self.sequences: dict[int, _Sequence] = {}

    def clear_slot(self, slot: int) -> None:
        self.sequences[slot] = _Sequence()

    def copy_slot(self, source: int, target: int) -> None:
        self.sequences[target] = _Sequence(self.sequences[source].ids[:])

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """No page holds anything."""

    def move_to_host(self) -> int:
        return 0

    def move_back(self) -> None:
        """The caches never leave their device."""


class ForwardExecutor(_Executor):
    """Makes the calls that `generate` would: one for the whole prompt, and then one a token.

    A rope may follow the prompt's length, and not every recurrent layer can go on from a chunk.
    """

    packs = False

    def __init__(self, model: Any, config: Any) -> None:
        if model.config.is_encoder_decoder:
            raise ValueError(
                "Continuous batching is for decoders. Use generate() on a padded batch."
            )
        warn_slow_path(
            "batching with a forward for each request, and no shared prefixes, because the model "
            "is not wholly fused. explain(model) says why."
        )
        super().__init__(model)
        text = model.config.get_text_config()
        width = (
            text.num_hidden_layers * layer_width(text)
            if hasattr(text, "num_attention_heads")
            else 1
        )
        sizes = {model.device: width * model.dtype.itemsize}
        count = config.num_sectors or config.num_blocks or affordable_pages(sizes, config)
        slots = slot_count([], config)
        self.pool = _Caches(_agreed(model, count), config.page_size, slots)
        self._parameters = inspect.signature(model.forward).parameters
        # Only one, since an output answers to all of them.
        self._cache_names = [name for name in _STATE_ARGUMENTS if name in self._parameters][:1]

    def refresh(self) -> bool:
        return False

    def __call__(self, ids: list[int], pieces: list[Piece]) -> Tensor:
        (piece,) = pieces
        sequence, logits = self.pool.sequences[piece.slot], torch.empty(0)
        sequence.ids += ids
        if piece.wants_logits:
            first = sequence.cached + 1 if sequence.cached else piece.prompt_length
            for stop in range(min(first, len(sequence.ids)), len(sequence.ids) + 1):
                logits = self._forward(sequence, stop)
        return logits

    def _forward(self, sequence: _Sequence, stop: int) -> Tensor:
        start, device = sequence.cached if sequence.state else 0, self._model.device
        positions = torch.arange(start, stop, device=device)[None]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        output = self._model(
            input_ids=torch.tensor([sequence.ids[start:stop]], device=device),
            use_cache=True,
            return_dict=True,
            **sequence.state,
            **{name: value for name, value in optional.items() if name in self._parameters},
        )
        sequence.state = {name: output[name] for name in self._cache_names if name in output}
        sequence.cached = stop
        return output.logits[:, -1].to(torch.float32, copy=True)


def executor_for(model: Any, config: Any) -> PackedExecutor | ForwardExecutor:
    runner = runner_of(model)
    return (
        ForwardExecutor(model, config) if runner is None else PackedExecutor(model, runner, config)
    )
