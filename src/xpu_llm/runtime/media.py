"""The images in a prompt, as the decoder gets them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Span:
    """The tokens that stand for one image."""

    positions: range
    digest: bytes
    """Of the image."""
    states: Tensor | None = None
    """[1, token, width], in place of their embeddings."""
    layer_inputs: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Media:
    spans: list[Span]
    places: Tensor | None = None
    """[axis, 1, token] on the host: a multimodal rope's positions, up to the last image."""
    arguments: dict[str, Any] | None = None
    """For the model's own forward, where that has to run because the spans have no `states`."""

    def span_at(self, position: int) -> Span | None:
        return next((each for each in self.spans if position in each.positions), None)

    def next_border(self, position: int) -> float:
        """A step takes either ids or embeddings."""
        borders = (at for each in self.spans for at in (each.positions.start, each.positions.stop))
        return next((each for each in borders if each > position), torch.inf)


def places_of(known: Tensor, positions: range) -> Tensor:
    """After the `known` ones, text counts on from the largest."""
    length, own = known.shape[2], known[..., positions.start : positions.stop]
    later = torch.arange(positions.stop, device="cpu")[max(positions.start, length) :]
    return torch.cat([own, (later + (known.max() + 1 - length)).expand(len(known), 1, -1)], 2)
