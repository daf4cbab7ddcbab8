"""Feeds a model the tokens that were drawn, by the most direct way that gives its own result."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import warn_slow_path
from ...runtime.mtp import HeadDrafter
from ...runtime.runner import Inputs
from ...runtime.static_step import StaticStep
from ..arguments import cache_argument, cache_of
from .mtp import head_of

# Each number of drafts has a static step of its own, with its own buffers.
_MOST_STATIC_DRAFTS = 8


class Steps:
    def __init__(self, model: Any, arguments: dict[str, Any], ids: Tensor, watches: bool) -> None:
        """`ids` gets each draw. `watches`: the caller's code, which may change things, runs too."""
        self._model, self._ids, self._cache = model, ids, cache_of(arguments)
        self._mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        self._positions = None if positions is None else positions[..., -1:]
        self._fed = 0
        self._runner = model.direct_runner(self._call(ids[:, None]))
        if watches and self._runner:
            self._watch()
        self.is_seen = not getattr(self._cache, "is_temporary", False)
        """Whether the caller has the cache, or will get it."""
        # Without positions, some families count the tokens that the mask shows.
        self._is_plain = (
            positions is not None
            and positions.is_cpu
            and (self._mask is None or bool(self._mask.all()))
            and bool((self._positions == self._cache.get_seq_length() - 1).all())
        )
        self._records = [getattr(layer, "record_past", False) for layer in self._cache.layers]
        self.static = self._static_step()
        self._states: list[Tensor] | None = None

    def head_drafter(self, prompt: Tensor, states: list[Tensor], room: float) -> HeadDrafter | None:
        """For the model's MTP head. From now on, each step gives it the hidden states."""
        head = head_of(self._model)
        if head is None or self.static is None:
            warn_slow_path("generating without drafts, because the model's step is not static.")
            return None
        drafter = HeadDrafter(head.runner(self._model, self._runner), prompt, states, room)
        self._states = drafter.states
        return drafter

    def _watch(self) -> None:
        self._read_stamp = self._model.direct_stamps()
        self._stamp = self._read_stamp()

    def _static_step(self) -> StaticStep | None:
        runner = self._runner
        if not runner or not runner.has_static_step or any(self._records):
            return None
        if self._ids.device != runner.like.device:
            return None
        mask, positions = (None, None) if self._is_plain else self._context(0, 0)
        return StaticStep(runner, self._cache, self._ids, mask, positions)

    def _context(self, first: int, last: int) -> tuple[Tensor | None, Tensor | None]:
        """The mask and the positions of the next tokens, where 0 is the last one that was fed."""
        mask, positions = self._mask, self._positions
        if positions is not None:
            offsets = torch.arange(first, last + 1, device=positions.device)
            positions = positions + (offsets + self._fed)
        return None if mask is None else F.pad(mask, (0, self._fed + last), value=1), positions

    def _call(self, tokens: Tensor) -> dict[str, Any]:
        mask, positions = self._context(1, tokens.shape[1])
        call = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        return call | {cache_argument(type(self._model)): self._cache, "use_cache": True}

    def _forward(self, tokens: Tensor) -> Tensor:
        call = self._call(tokens)
        self._fed += tokens.shape[1]
        if self._runner is not None:
            context = () if self._is_plain else (call["attention_mask"], call["position_ids"])
            return self._runner(Inputs(tokens, self._cache, *context), logits=True)
        # A hook may keep its inputs and outputs.
        call["input_ids"] = tokens.to(self._model.device, copy=True)
        return self._model(**call, return_dict=True).logits.to(torch.float32, copy=True)

    def has_changed(self) -> bool:
        """If so, `undo` any step that was run ahead. All later ones are the model's forward."""
        if self._runner is None:
            return False
        static = self.static
        if not self.is_seen or static is None or static.is_current():
            is_cache_known = not self.is_seen or static is not None
            if is_cache_known and self._read_stamp() == self._stamp:
                return False
            if self._model.direct_runner(self._call(self._ids[:, None])) is self._runner:
                self._watch()
                return False
        if self._states is not None:
            # The head drafts no more without them.
            self._states.clear()
        self._runner = self._states = None
        return True

    def undo(self) -> bool:
        """False if the last step has updated recurrent state, and so stands."""
        assert self.static is not None
        self.static.undo()
        self._fed -= self.static.is_undoable
        return self.static.is_undoable

    def logits(self) -> Tensor:
        """The caller may overwrite them."""
        if self._runner is not None and (static := self.static or self._static_step()):
            self.static = static
            self._fed += 1
            logits = static()
            if self._states is not None:
                self._states.append(static.states.clone())
            return logits
        return self._forward(self._ids[:, None])[:, -1]

    def check(self, drafts: Tensor) -> Tensor:
        is_static = self._runner is not None and drafts.shape[1] <= _MOST_STATIC_DRAFTS
        self.static = (self.static or self._static_step()) if is_static else None
        if self.static is not None:
            self._fed += 1 + drafts.shape[1]
            return self.static(drafts.to(self._ids.device))[None]
        self._cache.activate_past_recording(recurrent_states_to_keep=drafts.shape[1])
        try:
            return self._forward(torch.cat([self._ids[:, None], drafts.to(self._ids.device)], 1))
        except BaseException:
            self._record_as_before()
            raise

    def take_back(self, count: int) -> None:
        self._fed -= count
        if self.static is None:
            self._cache.crop(-count)
            return self._record_as_before()
        self.static.take_back(count)
        if self._states is not None:
            self._states.append(self.static.states[: -count or None].clone())

    def _record_as_before(self) -> None:
        for layer, records in zip(self._cache.layers, self._records, strict=True):
            layer.record_past = records
