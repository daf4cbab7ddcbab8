"""Runs a request on the model's own forward, with a cache of its own."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...runtime.media import places_of
from ...runtime.packed import Output, Piece
from ...runtime.request import Request
from ..arguments import CACHE_ARGUMENTS
from .images import for_model, watching_decoder

_STATE_ARGUMENTS = (*CACHE_ARGUMENTS[::-1], "cache_params", "state")


@dataclass
class _Sequence:
    cached: int = 0
    state: dict[str, Any] = field(default_factory=dict)
    places: Tensor | None = None
    """Of its prompt, under a multimodal rope."""


class Forwards:
    """Makes the calls that `generate` would: one for the whole prompt, and then one a token.

    A rope may follow the prompt's length, and not every recurrent layer can go on from a chunk.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._sequences = model, dict[int, _Sequence]()
        self._parameters = inspect.signature(model.forward).parameters
        # Only one, since an output answers to all of them.
        self._cache_names = [name for name in _STATE_ARGUMENTS if name in self._parameters][:1]

    def release(self, slot: int) -> None:
        self._sequences.pop(slot, None)

    def __call__(self, piece: Piece) -> Output:
        request, stop = piece.request, piece.positions.stop
        if not piece.rows:
            return Output(torch.empty(0))
        sequence = self._sequences.setdefault(piece.slot, _Sequence())
        if request.unscored is not None:
            # All of the prompt each time, which takes long but keeps few logits.
            rows = torch.arange(stop - piece.rows, stop, device=self._model.device)
            sequence = sequence if stop == piece.prompt_length else _Sequence()
            logits = self._forward(request, sequence, piece.prompt_length, rows).logits[0]
            return Output((logits if len(logits) == len(rows) else logits[rows]).float())
        first = sequence.cached + 1 if sequence.cached else piece.prompt_length
        for end in range(min(first, stop), stop + 1):
            output = self._forward(request, sequence, end, 1)
        states = output.hidden_states[-1][0, -1:] if request.embeds else None
        return Output(output.logits[:, -1].float(), states)

    def _forward(self, request: Request, sequence: _Sequence, stop: int, kept: Any) -> Any:
        start, model = sequence.cached if sequence.state else 0, self._model
        positions = torch.arange(start, stop)[None]
        if sequence.places is not None:
            positions = places_of(sequence.places, range(start, stop))
        optional = {"position_ids": positions.to(model.device), "logits_to_keep": kept}
        call = {name: value for name, value in optional.items() if name in self._parameters}
        call["input_ids"] = torch.tensor([request.tokens[start:stop]], device=model.device)
        call |= {"output_hidden_states": True} if request.embeds else {}
        if request.media and request.media.arguments and not start:
            # The model places the images itself.
            call |= for_model(request.media.arguments, model, stop) | {"position_ids": None}

        def see(given: dict[str, Any]) -> None:
            if not start and getattr(given.get("position_ids"), "ndim", 0) == 3:
                sequence.places = given["position_ids"].cpu()

        with watching_decoder(see if request.media else None):
            output = model(**call, **sequence.state, use_cache=True, return_dict=True)
        sequence.state = {name: output[name] for name in self._cache_names if name in output}
        sequence.cached = stop
        return output
