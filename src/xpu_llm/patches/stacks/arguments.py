"""Reads the arguments of a layer's forward, or says why the fused tier cannot serve them."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from ... import internals
from ...families.spec import NotFusable
from ...kv.cross import CrossLayer
from ...kv.layer import NormalLayer
from ...runtime.stack import StackInputs, StackRunner, layer_in
from ..arguments import cache_of, unknown_argument
from ..layerwise import LayerCalls

_SERVED = {
    *("hidden_states", "attention_mask", "encoder_hidden_states", "encoder_attention_mask"),
    *("is_causal", "position_embeddings", "cu_seqlens"),
    # Models hand these on to their layers, which ignore them.
    *("use_cache", "return_dict", "output_hidden_states", "position_ids", "max_seqlen"),
    *("token_type_ids", "mm_token_type_ids", "image_sizes", "interpolate_pos_encoding"),
}


def attention_name(runner: StackRunner) -> str:
    name = internals.attention_name(runner.layers[0].attention.config) or "eager"
    if name not in ("eager", "sdpa") and not name.startswith("xpu_llm_"):
        raise NotFusable(f"its attn_implementation is {name!r}")
    return name


def _is_plain(layer: Any) -> bool:
    is_ours = isinstance(layer, NormalLayer) and not layer.is_sliding
    return is_ours or type(layer) in (DynamicLayer, CrossLayer)


def past_of(runner: StackRunner, index: int, call: dict[str, Any]) -> int:
    """How many tokens the call's cache holds for this layer."""
    if (cache := cache_of(call)) is None:
        return 0
    place, states = runner.layers[index].attention.layer_idx, call.get("encoder_hidden_states")
    parts = [cache]
    if isinstance(cache, EncoderDecoderCache):
        parts = [cache.self_attention_cache, cache.cross_attention_cache][: 2 - (states is None)]
    elif states is not None:
        raise NotFusable("cross-attention got no EncoderDecoderCache")
    for part in parts:
        if not isinstance(part, DynamicCache) or part.offloading:
            raise NotFusable(f"the cache is a {type(part).__name__}, or is offloaded")
        if not _is_plain(layer_in(part, place)):
            raise NotFusable("the cache's layers differ from the model's")
    if states is not None:
        wanted = states.shape[1] if cache.is_updated.get(place) else 0
        if parts[1].layers[place].get_seq_length() != wanted:
            raise NotFusable("the cache holds the keys of other encoder states")
    return parts[0].layers[place].get_seq_length()


class Masks:
    """Converts each mask once."""

    def __init__(self) -> None:
        self._converter = LayerCalls({}, trusts_masks=False)

    def read(self, given: Any, sequences: int, queries: int, keys: int) -> Tensor | None:
        if given is None:
            return None
        mask = self._converter.boolean(given)
        if mask is None or not (
            len(mask) in (1, sequences) and mask.shape[1] in (1, queries) and mask.shape[2] == keys
        ):
            raise NotFusable("a mask does more than hide keys, the same ones from all heads")
        # The kernels never read a key that is hidden from all queries.
        if mask.shape[1] > 1 and torch.equal(mask[:, 1:], mask[:, :-1]):
            mask = mask[:, :1]
        return mask.expand(sequences, -1, -1)


def _angles(given: Any, shape: torch.Size, dim: int) -> Tensor:
    halves = [each.reshape(-1, *each.shape[-2:]).chunk(2, -1) for each in given or ()]
    shapes = {(rows, shape[1], dim // 2) for rows in (1, shape[0])}
    if len(halves) != 2 or not all(a.shape in shapes and torch.equal(a, b) for a, b in halves):
        raise NotFusable("position_embeddings are not those of a usual rope")
    return torch.cat([first for first, _ in halves], -1)


def _check_states(states: Any, dimensions: int, runner: StackRunner) -> None:
    is_usual = type(states) is Tensor and states.ndim == dimensions and states.numel()
    if not (is_usual and states.is_floating_point() and states.device == runner.like.device):
        raise NotFusable("a layer's input is not a plain tensor of states on its device")


def inputs_of(runner: StackRunner, index: int, call: dict[str, Any], masks: Masks) -> StackInputs:
    spec, states = runner.layers[index], call.get("hidden_states")
    encoded: Any = call.get("encoder_hidden_states")
    if reason := unknown_argument(call, _SERVED):
        raise NotFusable(reason)
    _check_states(states, 3 - spec.is_packed, runner)
    assert states is not None
    states = states[None] if spec.is_packed else states
    (sequences, count, width), cache = states.shape, cache_of(call)
    if width != runner.hidden.width:
        raise NotFusable(f"a layer's input is {width} wide")
    if cache is not None and getattr(spec.attention, "layer_idx", None) is None:
        raise NotFusable("a layer that has no state got a cache")
    if encoded is not None:
        _check_states(encoded, 3, runner)
        if spec.cross is None or len(encoded) != sequences or call.get("is_causal"):
            raise NotFusable("its layers cannot attend to these encoder_hidden_states")

    past = past_of(runner, index, call)
    mask = masks.read(call.get("attention_mask"), sequences, count, past + count)
    causal = runner.causal[index] if call.get("is_causal") is None else call["is_causal"]
    # A mask says all that there is to say, and eager attention hides nothing without one.
    causal = attention_name(runner) != "eager" and bool(causal) and mask is None
    if causal and past and count > 1:
        raise NotFusable("several tokens follow a cache without a mask")
    rows = states.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    inputs = StackInputs(rows, causal, mask, cache=cache, encoder_states=encoded)
    if encoded is not None:
        given = call.get("encoder_attention_mask")
        inputs.encoder_mask = masks.read(given, sequences, count, encoded.shape[1])
    if spec.rotates:
        inputs.angles = _angles(call.get("position_embeddings"), states.shape, runner.heads.dim)
    if spec.is_packed:
        inputs.counts = counts = call["cu_seqlens"].diff().tolist()
        if sum(counts) != count or min(counts) < 1 or mask is not None:
            raise NotFusable("cu_seqlens does not divide the tokens into sequences")
    return inputs
