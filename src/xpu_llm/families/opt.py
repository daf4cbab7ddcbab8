"""OPT: learned positions, with norms before each block or after its sum."""

from typing import Any

from torch import Tensor

from .reading import attention_of, mlp_of, norm_of
from .spec import Family, LayerSpec


def _layer(layer: Any, decoder: Any, index: int) -> LayerSpec:
    blocks = attention_of(layer.self_attn), mlp_of(layer)
    norms = norm_of(layer.self_attn_layer_norm), norm_of(layer.final_layer_norm)
    if layer.do_layer_norm_before:
        return LayerSpec(*blocks, *norms)
    return LayerSpec(*blocks, None, None, *norms, norms_follow_sums=True)


def _first_states(decoder: Any, embeddings: Tensor, positions: Tensor) -> Tensor:
    if decoder.project_in is not None:
        embeddings = decoder.project_in(embeddings)
    return embeddings + decoder.embed_positions(None, position_ids=positions)


FAMILIES = {
    "opt": Family(
        _layer,
        final_norm="final_layer_norm",
        output_projection="project_out",
        first_states=_first_states,
        positions_follow_mask=True,
        padding_position=-1,
    )
}
