"""Makes a run of layers into a pipeline's stage."""

from typing import Any

import torch
from torch import nn

from ..compiler.exchanges import BorderLayer
from ..families.spec import Mixer, attention_in, bodies_of, rope_in
from .mixins import EagerCountingLayer, SplitDecoder, SplitLayerInputs, add
from .outline import Outline
from .ranks import Ranks
from .resizing import renumber_layers


def connect_stage(outline: Outline, own: range, ranks: Ranks) -> None:
    """The decoder has only its `own` layers by now."""
    decoder, stack, layers = outline.decoder, outline.stack, outline.layers[own.start : own.stop]
    renumber_layers(stack, decoder, own)
    has_keys = any(map(attention_in, layers))
    stateless = [index for index, layer in enumerate(layers) if not bodies_of(layer, Mixer)]
    # Transformers asks a cache's first layer for its length, and takes a cache with no keys and
    # an empty layer for a static one.
    if stateless and len(own) < len(outline.layers) and (stateless[0] == 0 or not has_keys):
        _add_counter(stack[stateless[0]], stateless[0], decoder)
        has_keys = True
    if ranks.stage > 0:
        add(stack[0], BorderLayer, receive=ranks.receive)
    if ranks.stage < ranks.sizes.pipeline - 1:
        add(stack[-1], BorderLayer, send=ranks.send_on)
    if outline.layer_inputs is not None:
        add(decoder, SplitLayerInputs, own_layers=own)
    ropes = filter(None, map(rope_in, outline.layers))
    add(
        decoder,
        SplitDecoder,
        ranks=ranks,
        lacks_attention=not has_keys and any(map(attention_in, outline.layers)),
        has_multimodal_rope=any(rope.multimodal for rope in ropes),
    )


def _add_counter(layer: nn.Module, index: int, decoder: Any) -> None:
    heads, config = EagerCountingLayer.heads, decoder.config
    dtype, counter = decoder.get_input_embeddings().weight.dtype, nn.ModuleList()
    for shape in (heads.qkv_width, config.hidden_size), (config.hidden_size, heads.query_width):
        counter.append(linear := nn.Linear(shape[1], shape[0], bias=False, device="meta"))
        linear.weight = nn.Parameter(torch.zeros(shape, dtype=dtype, device="cpu"))
    layer.counter = counter.train(layer.training)
    add(layer, EagerCountingLayer, index=index)
    config.layer_types[index] = "full_attention"
