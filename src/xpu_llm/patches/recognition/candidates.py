"""The ways in which a module that no family describes may be read, the likeliest first."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from ...families import mixtures, recurrent
from ...families.deepseek import latent_attention_of, softmax_group_experts
from ...families.reading import attention_of, first_of, mlp_of, rope_of
from ...families.spec import CallSpec, NotFusable, Rope
from .recipes import Reader

_ROPES = "halves", "interleaved", "none"
_ROUTERS = (
    mixtures.softmax_experts,
    mixtures.sigmoid_experts,
    mixtures.plain_sigmoid_experts,
    softmax_group_experts,
)


def _of_module(read: Any, module: Any, decoder: Any, index: int) -> Any:
    return read(module)


def _rope(decoder: Any, index: int, style: str) -> Rope | None:
    rope = None if style == "none" else rope_of(decoder, index)
    if rope is None:
        return None
    is_multimodal = hasattr(rope.module, "mrope_section")
    positions = torch.ones((3, 1, 1)[not is_multimodal :], dtype=torch.int64, device=decoder.device)
    cos = rope.module(positions.float(), positions, *filter(None, [rope.layer_type]))[0].flatten()
    repeats = not cos.is_complex() and torch.equal(cos[::2], cos[1::2])
    return Rope(
        rope.module, rope.layer_type, style == "interleaved", repeats, multimodal=is_multimodal
    )


def _window(module: Any, decoder: Any, index: int) -> int | None:
    """As Transformers' caches find it."""
    config = decoder.config
    kinds = getattr(config, "layer_types", None)
    if kinds is None or kinds[index] == "sliding_attention":
        return getattr(config, "sliding_window", None)
    if kinds[index] not in ("full_attention", "hybrid"):
        raise NotFusable(f"it has layers of {kinds[index]}")
    return None


def _attention(module: Any, decoder: Any, index: int, style: str, **fields: Any) -> Any:
    return attention_of(
        module, rope=_rope(decoder, index, style), window=_window(module, decoder, index), **fields
    )


def _latent(module: Any, decoder: Any, index: int, style: str, separates: bool) -> Any:
    if _window(module, decoder, index) is not None:
        raise NotFusable("its latent attention has a window")
    return latent_attention_of(module, _rope(decoder, index, style), separates)


def mixers(module: Any) -> Iterator[Reader]:
    if hasattr(module, "kv_b_proj"):
        yield from (partial(_latent, style=style, separates=True) for style in _ROPES)
        yield partial(_latent, style="interleaved", separates=False)
    elif first_of(module, "conv1d", "conv") is not None:
        readers = (
            recurrent.delta_net_of,
            recurrent.kda_of,
            recurrent.mamba_of,
            recurrent.short_conv_of,
        )
        yield from (partial(_of_module, read) for read in readers)
    else:
        has_norms = first_of(module, "q_norm", "q_layernorm", "query_layernorm") is not None
        norms = [(0, False), (1, False), (0, True)][: 3 if has_norms else 1]
        # Some have a cap, and do not use it.
        caps: list[Any] = [{}, {"softcap": None}][: 1 + hasattr(module, "attn_logit_softcapping")]
        layouts: Any = {}, {"gated" if first_of(module, "k_proj") else "grouped": True}
        for layout, style, (offset, follows), cap in product(layouts, _ROPES, norms, caps):
            yield partial(
                _attention,
                style=style,
                **layout,
                weight_offset=offset,
                norms_follow_rope=follows,
                **cap,
            )


def feed_forwards(module: Any) -> Iterator[Reader]:
    for read in _ROUTERS if hasattr(module, "experts") else [mlp_of]:
        yield partial(_of_module, read)


call = partial(_of_module, CallSpec)
