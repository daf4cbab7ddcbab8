"""Inputs for the self-check that show what four ordinary tokens cannot."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..backends.ops import Heads
from ..families.spec import AttentionSpec, BlockList, LatentAttentionSpec, Mixer, bodies_of
from ..kv import DynamicNormalCache
from ..kv.layer import NormalLayer
from ..kv.specs import KvSpec, LayerState, RecurrentSpec, StateSpec

# Room for the self-check's own tokens, at their uneven positions.
_MARGIN = 16
_LONGEST_WINDOW = 2**15
_SPAN_WORDS = ("window", "chunk", "local")
# Far above any soft cap, and finite in float16.
_HUGE = 2000


@dataclass(frozen=True)
class Probe:
    name: str = ""
    first_position: int = 0
    pasts: Mapping[int, NormalLayer] = field(default_factory=dict)
    """What each layer's cache holds at the start."""

    def layer(self, index: int) -> NormalLayer:
        layer = NormalLayer()
        if index in self.pasts:
            # Layers run in turn, so they can all append to one storage.
            layer.__dict__.update(vars(self.pasts[index]))
        return layer

    def cache(self, layout: Sequence[LayerState], config: Any = None) -> DynamicNormalCache:
        """With a `config`, it has that model's kinds of layer. None of ours keeps only a window."""
        made = DynamicNormalCache(config=config)
        made.fits([tuple(map(_without_window, state)) for state in layout])
        for index in self.pasts:
            made.layers += [NormalLayer() for _ in range(len(made.layers), index + 1)]
            made.layers[index] = self.layer(index)
        for layer, state in zip(made.layers, layout, strict=False):
            if self.pasts and state and isinstance(state[0], RecurrentSpec):
                past = next(iter(self.pasts.values()))
                layer.initialize_for(state[0], 1, past.keys)
                layer.advance(past.length)
        return made


def _without_window(spec: StateSpec) -> StateSpec:
    return KvSpec(spec.heads) if isinstance(spec, KvSpec) else spec


PLAIN = Probe()


def _pasts(
    specs: Mapping[int, AttentionSpec], make: Callable[[Heads], tuple[Tensor, Tensor]]
) -> dict[int, NormalLayer]:
    @cache
    def filled(heads: Heads, dtype: torch.dtype, device: torch.device) -> NormalLayer:
        keys, values = (each[None].to(device, dtype) for each in make(heads))
        layer = NormalLayer()
        layer.fill(keys, values, keys.shape[2])
        layer.make_room(_MARGIN)
        return layer

    weights: Any = {index: spec.output.weight for index, spec in specs.items()}
    return {
        index: filled(specs[index].heads, weight.dtype, weight.device)
        for index, weight in weights.items()
        if specs[index].shared_from is None
    }


def _noise(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _huge_scores(heads: Heads) -> tuple[Tensor, Tensor]:
    """Without a cap, the largest key takes all. Opposite keys share a value, so signs can flip."""
    sizes = _HUGE * torch.tensor([1, 2, 3, 4, -1, -2, -3, -4.0], device="cpu")[:, None]
    values = 8 * _noise(heads.keys, 4, heads.dim).repeat(1, 2, 1)
    return sizes * _noise(heads.keys, 1, heads.dim), values


def _window_edges(heads: Heads, windows: set[int]) -> tuple[Tensor, Tensor]:
    """Only the keys near the edge of each window have a value, and it is large."""
    length = max(windows) + 4
    keys = torch.zeros(heads.keys, length, heads.dim, dtype=torch.float32, device="cpu")
    values = keys.clone()
    for window in windows:
        edge = values[:, length - window - 4 : length - window + 8]
        edge.copy_(_noise(*edge.shape) * min(4 * length, 4 * _HUGE))
    return keys, values


def probes_for(layers: Mapping[int, BlockList], config: Any) -> Iterator[Probe]:
    """`layers` are by their index."""
    specs = {i: each for i, layer in layers.items() for each in bodies_of(layer, AttentionSpec)}
    longest = getattr(config, "max_position_embeddings", None)
    if longest and longest > 2 * _MARGIN:
        yield Probe(" far into a text", longest - _MARGIN)

    mixers = [bodies_of(layer, Mixer) for layer in layers.values()]
    if not specs or any(len(each) > 1 or LatentAttentionSpec in map(type, each) for each in mixers):
        # A past is made only of plain keys and values.
        return
    named = (size for name, size in vars(config).items() if any(w in name for w in _SPAN_WORDS))
    sizes = [*named, *(spec.window for spec in specs.values())]
    limit = min(_LONGEST_WINDOW, longest - _MARGIN if longest else _LONGEST_WINDOW)
    if windows := {size for size in sizes if type(size) is int and 0 < size <= limit}:
        pasts = _pasts(specs, lambda heads: _window_edges(heads, windows))
        yield Probe(" past a window", 0, pasts)
    # Last, since its keys outrun a short window, and a wrong one would be blamed on a cap.
    yield Probe(" under huge scores, as with a soft cap", 0, _pasts(specs, _huge_scores))
