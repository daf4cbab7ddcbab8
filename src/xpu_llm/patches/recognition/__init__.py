"""Describes a decoder that no family does, from what its modules are seen to compute."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ...families.llama import multiplied_embeddings
from ...families.registry import remember_family
from ...families.spec import Family, NotFusable
from .. import building
from ..arguments import takes_cache
from ..decoder import body_of
from ..guards import Guards
from . import recipes
from .blocks import MISREAD, BlockReader, norm_recipe
from .recipes import BlockRecipe, LayerRecipe
from .trace import Call, Trace


def _is_norm(call: Call) -> bool:
    return "Norm" in type(call.module).__name__


def _flows(first: Call, second: Call) -> bool:
    given, taken = first.output, second.input
    return given is not None and given.shape == taken.shape and torch.equal(given, taken)


def _layer_recipe(trace: Trace, layer: nn.Module, index: int, backend: str) -> LayerRecipe:
    calls = [
        call for call in trace.calls[layer] if not isinstance(call.module, nn.Dropout | nn.Identity)
    ]
    norms, last = list(filter(_is_norm, calls)), None
    groups: LayerRecipe = []
    for body in (call for call in calls if not _is_norm(call)):
        before = next((norm for norm in norms if _flows(norm, body)), None)
        after = next((norm for norm in norms if _flows(body, norm)), None)
        source = (before or body).input
        if last is None or not torch.equal(source, last):
            groups.append([])
        reader, last = BlockReader(trace, index, body, backend).reader(), source
        own_norms = (norm_recipe(layer, each) if each else None for each in (before, after))
        groups[-1].append(BlockRecipe(body.name, reader, *own_norms))
    parts = (
        part for group in groups for each in group for part in (each, each.norm, each.output_norm)
    )
    used = {part.name for part in parts if part}
    names = (name for name, _ in (*layer.named_parameters(), *layer.named_buffers()))
    if unused := {name.partition(".")[0] for name in names} - used:
        raise NotFusable(f"its layers have a {min(unused)}, which is in no block")
    return groups


def _describe(decoder: Any, model: Any, backend: str) -> Family:
    stacks = [
        (name, each) for name, each in decoder.named_children() if isinstance(each, nn.ModuleList)
    ]
    if len(stacks) != 1:
        raise NotFusable("its decoder does not have one list of layers")
    (name, layers), embedding = stacks[0], decoder.get_input_embeddings()
    others = {
        name: each for name, each in decoder.named_children() if each not in (layers, embedding)
    }
    weighted = [name for name, each in others.items() if any(True for _ in each.parameters())]
    norms = [name for name, each in others.items() if "Norm" in type(each).__name__]
    if (
        len(norms) != 1
        or set(weighted) - set(norms)
        or any(True for _ in decoder.parameters(False))
    ):
        raise NotFusable("its decoder is not an embedding, layers and a norm")

    trace = Trace(decoder, layers)
    found = [_layer_recipe(trace, layer, i, backend) for i, layer in enumerate(layers)]
    last = norm_recipe(
        decoder, [call for call in trace.calls[decoder] if call.name == norms[0]][-1]
    )
    config = model.config.get_text_config()
    finishes = hasattr(model, "logit_scale") or any(
        getattr(config, each, None) for each in ("logits_scaling", "final_logit_softcapping")
    )
    return Family(
        partial(recipes.read_layer, found),
        name,
        last.name,
        last.weight_offset,
        first_states=multiplied_embeddings if hasattr(decoder, "embedding_multiplier") else None,
        finish_logits=recipes.finish_logits if finishes else None,
    )


def recognize(model: Any, backend: str) -> str | None:
    """Give the model's decoder a family, if a plan from it passes every check. Or else say why not.

    Code from outside Transformers may depend on anything, so only `register_family` fuses that.
    """
    if not isinstance(model, GenerationMixin) or model.config.is_encoder_decoder:
        return "it is not a causal language model"
    decoder = model.get_decoder()
    if decoder is model:
        decoder = body_of(model)
    if not isinstance(decoder, PreTrainedModel) or not takes_cache(type(decoder)):
        return "it has no decoder with a cache"
    if not all(map(building.is_trusted, decoder.modules())):
        return "it has code from outside Transformers"
    inner = [each for each in model.modules() if each is not model]
    if any(each.is_meta for each in model.parameters()) or Guards(inner).has_hooks():
        return "it has hooks, or its weights are offloaded"
    try:
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            family = _describe(decoder, model, backend)
        remember_family(decoder, family)
        building.whole(decoder, model if decoder is body_of(model) else None, backend)
    except MISREAD as error:
        remember_family(decoder, None)
        return str(error) if isinstance(error, NotFusable) else "its modules have unknown parts"
    return None
