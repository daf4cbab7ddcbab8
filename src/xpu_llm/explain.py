"""Tells what `optimize_model` did to a model, and what it left alone."""

import html
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin
from transformers.modeling_layers import GradientCheckpointingLayer

from . import internals
from .backends import get_backend
from .families.spec import NotFusable
from .kv import cache_name
from .patches import fused_decoders
from .patches.stacks import stack_holders
from .quant import PackedWeight
from .quant.held_formats import held_recipe
from .quant.recipe import LowBit
from .settings import record_of


@dataclass(frozen=True, repr=False)
class Explanation:
    backend: str | None
    """None if the model has not been optimized."""
    fused: bool
    """Whether inference runs on the fused tier."""
    low_bit: LowBit
    """As it was given, with any changes since. For imported weights, their commonest format."""
    kv_cache: str | None
    """The cache that a single sequence gets. None if it is Transformers' own."""
    weight_bytes: int
    notes: list[str]
    runs_on: str = ""
    formats: dict[str, int] = field(default_factory=dict)
    """The bytes of packed weights in each format, the most first."""
    fused_layers: int = 0
    """How many layers run fused, which can be some even where `fused` is false."""

    def _rows(self) -> list[tuple[str, str]]:
        shares = ", ".join(f"{name} {size / 1e6:,.1f}" for name, size in self.formats.items())
        return [
            ("backend", f"{self.backend} ({self.runs_on})" if self.backend else "none"),
            ("fused", "yes" if self.fused else "partly" if self.fused_layers else "no"),
            ("low_bit", str(self.low_bit or "none: float weights")),
            ("kv_cache", self.kv_cache or "Transformers' own"),
            ("weights", f"{self.weight_bytes / 1e6:,.1f} MB" + (f" ({shares})" if shares else "")),
            *(("note", note) for note in self.notes),
        ]

    def __repr__(self) -> str:
        return "\n".join(f"{name:<10}{value}" for name, value in self._rows())

    def _repr_html_(self) -> str:
        row = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
        rows = (row.format(name, html.escape(value)) for name, value in self._rows())
        return f"<table>{''.join(rows)}</table>"


def _weight_bytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters())


def _formats(model: nn.Module) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for each in model.parameters():
        if isinstance(each, PackedWeight):
            sizes[each.matrix.format.name] += each.packed.nbytes
    return dict(sizes.most_common())


def _explain_stacks(model: nn.Module, notes: list[str]) -> tuple[bool, int]:
    """Whether they are all of the model's layers and all fused, and how many of them are.

    The towers of a model that generates with another decoder get a note, and count for neither.
    """
    holders, fused, inside = stack_holders(model), {}, set()
    for holder in holders:
        stack, reason = holder.layer_stack, None
        inside |= {*getattr(holder, stack.child)}
        try:
            with torch.no_grad():
                fused[stack.name] = len(stack.ready(holder)[0].layers)
        except NotFusable as error:
            reason = str(error)
            notes.append(f"{stack.name} are not fused, because {reason}")
        earlier = (each for each in stack.reasons if each != reason)
        notes += [f"a call ran {stack.name} on the eager path, because {each}" for each in earlier]
    others = {
        type(module).__name__
        for module in model.modules()
        if isinstance(module, GradientCheckpointingLayer) and module not in inside
    }
    has_decoder = bool(fused_decoders(model))
    if holders and others and not has_decoder:
        notes.append(f"eager path only for its layers of class {', '.join(sorted(others))}")
    generates = any(
        isinstance(module, GenerationMixin) and not module.config.is_encoder_decoder
        for module in model.modules()
    )
    if has_decoder or (others and generates):
        notes += [f"the {count} layers of {name} run fused" for name, count in fused.items()]
        return False, 0
    return bool(holders) and len(fused) == len(holders) and not others, sum(fused.values())


def explain(model: nn.Module) -> Explanation:
    """Describe `model` as it is now. The result prints as a table."""
    found: Any = next((module for module in model.modules() if record_of(module)), None)
    record = None if found is None else record_of(found)
    if record is None:
        notes = ["not optimized: call optimize_model(model)"]
        return Explanation(None, False, None, None, _weight_bytes(model), notes)

    settings, notes = record.settings, list(record.notes)
    decoders = fused_decoders(model)
    fused, fused_layers = _explain_stacks(model, notes)
    fused |= bool(decoders)
    for decoder, owner in decoders:
        with torch.no_grad():
            state = decoder.ready(owner)
        reason = state if isinstance(state, str) else state.reason
        if isinstance(state, str):
            fused = False
            notes.append(f"not fused, because {reason or 'the kernels have no such layers'}")
        elif state.whole is None:
            count = len(decoder.fusion.layers(decoder, state).runners)
            fused, fused_layers = False, fused_layers + count
            why = f"because {reason}" if reason else "inside the decoder's own forward"
            notes.append(f"{count} layers run fused one at a time, {why}")
        else:
            fused_layers += len(state.whole.runner.layers)
        earlier = (each for each in decoder.fusion.reasons if each != reason)
        notes += [f"a call ran on the eager path, because {reason}" for reason in earlier]

    devices = [parameter.device for parameter in model.parameters() if not parameter.is_meta]
    hooks = filter(None, map(internals.offload_hook_of, model.modules()))
    devices += [torch.device(hook.execution_device) for hook in hooks]
    device = devices[-1] if devices else torch.device("cpu")
    backend = get_backend(settings.backend, device)
    kv_cache = cache_name(settings.kv_cache, device, 1) if settings.optimize_llm else None
    formats, size = _formats(model), _weight_bytes(model)
    low_bit = held_recipe(model, settings.recipe).low_bit or next(iter(formats), None)
    return Explanation(
        backend.name, fused, low_bit, kv_cache, size, notes, backend.detail, formats, fused_layers
    )
