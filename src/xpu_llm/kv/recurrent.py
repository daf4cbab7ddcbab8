"""A cache layer for a recurrent block, whose tensors both the kernels and Transformers update."""

import operator
import sys
from collections.abc import Callable
from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from .. import internals
from ..backends.step import RecurrentState
from .specs import RecurrentSpec


def with_own_state(layer: LinearAttentionLayer) -> LinearAttentionLayer:
    """A copy. `deepcopy` would refuse state that has gradients."""
    twin = copy(layer)
    vars(twin).update(internals.map_only(Tensor, Tensor.clone, vars(layer)))
    return twin


class RecurrentLayer(LinearAttentionLayer):
    """It offers the fused tier the same methods as `NormalLayer`."""

    length = 0
    pages: RecurrentState | None = None
    ancestry = None
    is_edited = wants_profile = False
    _taps = 0

    @classmethod
    def take_over(cls, layer: Any) -> bool:
        """Make a stock layer one of ours, in place. False if it is of another kind."""
        if type(layer) is LinearAttentionLayer and layer.number_of_states == 1:
            layer.length, layer.__class__ = int(layer.get_seq_length()), cls
        return type(layer) is cls

    def get_seq_length(self) -> int:
        return self.length

    def increase_count(self, state_idx: int) -> None:
        self.length += 1

    def update_conv_state(self, conv_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.length += conv_states.shape[-1]
        return super().update_conv_state(conv_states, *args, **kwargs)

    def reset(self) -> None:
        LinearAttentionLayer.__init__(self)
        self.length, self.pages = 0, None

    @property
    def _recorded(self) -> int:
        """How many tokens it can go back."""
        inputs = self.conv_states[0]
        if not self.record_past or inputs is None:
            return 0
        if self.recurrent_states[0] is not None:
            return len(self.recurrent_states_history[0])
        held = inputs.shape[2]
        return self.length if held >= self.length else max(held - self.conv_kernel_size[0], 0)

    def length_after_crop(self, tokens: int) -> int:
        length = min(int(tokens), self.length) if tokens > 0 else max(0, self.length + int(tokens))
        if length and self.length - length > self._recorded:
            raise RuntimeError(
                f"Cannot crop to {length} tokens: recurrent state cannot go back that far. Call "
                "activate_past_recording(recurrent_states_to_keep=n) before running them."
            )
        return length

    def crop(self, tokens_to_remove: int) -> None:
        length = self.length_after_crop(tokens_to_remove)
        if length == 0:
            keeps = self.recurrent_states_to_keep if self.record_past else None
            self.reset()
            if keeps is not None:
                self.activate_past_recording(keeps)
        elif self.record_past:
            super().crop(length - self.length)
            self.length = length

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.length:
            for states in (self.conv_states, self.recurrent_states):
                states[0] = None if states[0] is None else change(states[0])
            if self.record_past:
                history = self.recurrent_states_history[0]
                history[:] = map(change, history)
            self.pages = None

    def batch_select_indices(self, indices: Any) -> None:
        indices = indices.to(self.device) if isinstance(indices, Tensor) else indices
        self._change_batch(lambda tensor: tensor[indices])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batch(lambda tensor: tensor.repeat_interleave(repeats, 0))

    @property
    def nbytes(self) -> int:
        held = self.conv_states[0], self.recurrent_states[0]
        return sum(each.nbytes for each in held if each is not None)

    def initialize_for(self, spec: RecurrentSpec, sequences: int, like: Tensor) -> None:
        self._taps = spec.taps
        if not self.length:
            self.conv_states[0], self.recurrent_states[0] = spec.zeros(sequences, like).parts
            self.dtype, self.device, self.conv_kernel_size[0] = like.dtype, like.device, spec.taps
            self.is_conv_states_initialized[0] = True
            self.is_recurrent_states_initialized[0] = spec.matrices is not None

    @property
    def room(self) -> int:
        """How many tokens the kernels can take without `make_room`."""
        pages = self.pages
        is_current = pages is not None and self.length > 0 and not self.record_past
        held = self.conv_states[0], self.recurrent_states[0]
        return (
            sys.maxsize if is_current and pages and all(map(operator.is_, pages.parts, held)) else 0
        )

    def has_room(self, new_tokens: int) -> bool:
        return new_tokens <= self.room

    def make_room(self, new_tokens: int) -> RecurrentState:
        inputs, matrices, history = self.conv_states[0], self.recurrent_states[0], None
        with torch.inference_mode(False), torch.no_grad():
            width = self._taps
            if self.record_past and matrices is None:
                width += self._recorded + new_tokens
            elif self.record_past:
                kept = min(new_tokens, max(self.recurrent_states_to_keep, 1))
                history = matrices.new_empty(kept, *matrices.shape, dtype=torch.float32)
                if kept < new_tokens:
                    self.recurrent_states_history[0].clear()
                # The kernel shifts the inputs along, so those to go back to need room.
                width += len(self.recurrent_states_history[0]) + kept
            inputs = F.pad(inputs, (width - inputs.shape[2], 0)).contiguous()
            if matrices is not None:
                matrices = matrices.detach().float().contiguous()
                # A tensor from inference mode could not be updated outside it.
                matrices = matrices.clone() if matrices.is_inference() else matrices
        self.conv_states[0], self.recurrent_states[0] = inputs, matrices
        self.pages = RecurrentState(inputs, matrices, history)
        return self.pages

    def advance(self, new_tokens: int) -> None:
        self.length += new_tokens
        self.has_previous_state[0] = True
        if self.pages is not None and self.pages.history is not None:
            self.recurrent_states_history[0] += self.pages.history.unbind()
            self.pages = None


class Rewind:
    """A layer's state for a step that checks drafts, with all that it takes to go back.

    Every tensor keeps its address, so the step can be bound once.
    """

    def __init__(self, own: RecurrentState, drafts: int, memory: Tensor | None) -> None:
        """It uses the `memory` of an earlier one for the history, if that is large enough."""
        if own.matrices is not None and (memory is None or len(memory) < drafts):
            memory = own.matrices.new_empty(drafts, *own.matrices.shape)
        self._own, self.memory = own, memory
        # The kernel shifts the inputs along, so those to go back to need room.
        inputs, history = F.pad(own.inputs, (drafts, 0)), memory
        self._windows = inputs.unfold(2, own.inputs.shape[2], 1).unbind(2)[::-1]
        if history is not None:
            history = history[:drafts]
        self.state = RecurrentState(inputs, own.matrices, history)

    def begin(self) -> None:
        self._windows[0].copy_(self._own.inputs)

    def take_back(self, count: int) -> None:
        """Give the layer its state as it was before the step's last `count` tokens."""
        self._own.inputs.copy_(self._windows[count])
        if count and self.state.matrices is not None and self.state.history is not None:
            self.state.matrices.copy_(self.state.history[-count])
