"""Puts a Transformers model on the eager path and, where its family allows, the fused tier."""

import copy
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedConfig

from ..families.registry import family_of
from ..mixins import extend
from ..settings import Settings
from . import attention
from .decoder import FusedDecoder, stepped_decoder
from .dynamic_rope import make_stateless
from .fusion import Fusion
from .generation import GeneratingModel
from .merged import merge_linears
from .model import PatchedModel
from .recognition import recognize
from .stacks import fuse_stacks

attention.register()


def give_own_config(model: nn.Module) -> None:
    """Models built from one config share it, so a change to it would reach them all."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def fused_decoders(model: Any) -> list[tuple[FusedDecoder, nn.Module | None]]:
    """Each decoder of a fused family, with the model that adds a head to it."""
    # The outermost comes last, and so wins.
    patched = [module for module in model.modules() if isinstance(module, PatchedModel)][::-1]
    owners = {stepped_decoder(each): each for each in patched if stepped_decoder(each) is not each}
    return [(each, owners.get(each)) for each in model.modules() if isinstance(each, FusedDecoder)]


def patch(model: Any, settings: Settings) -> list[str]:
    """Patch one `PreTrainedModel`, and return notes on what was left alone."""
    notes = []
    if not attention.use_our_attention(model, settings.backend):
        cost = ", which reads the 8-bit cache as floats" * settings.asks_for_8_bit_cache
        notes.append(f"the eager path keeps this model's own attention{cost}")
    for module in list(model.modules()):
        make_stateless(module)
    unknown = None if any(map(family_of, model.modules())) else recognize(model, settings.backend)
    for module in list(model.modules()):
        if family_of(module) is not None:
            merge_linears(module)
            extend(module, FusedDecoder)
            module.fusion = Fusion(settings.backend, settings.kv_cache)
    stacks = fuse_stacks(model, settings.backend)
    extend(model, PatchedModel)
    if isinstance(model, GenerationMixin):
        extend(model, GeneratingModel)

    decoders = fused_decoders(model)
    if not decoders and not stacks:
        notes.append(
            f"eager path only: {model.config.model_type} is not among the fused families, "
            f"which register_family() adds to, and {unknown}"
        )
    for decoder, owner in decoders:
        built = decoder.fusion.current(decoder, owner)
        is_partial = built.by_layer is not None and bool(built.by_layer.runners)
        decoder.fusion.fall_back(built.reason, "some layers " * is_partial)
    return notes
