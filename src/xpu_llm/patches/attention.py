"""The eager path's attention function: the plan's attention op behind Transformers' interface."""

import sys
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from .. import internals
from ..backends import BACKEND_NAMES, Plan, get_backend, ops
from ..backends.boundary import FLOAT_DTYPES
from ..backends.step import Batch, KvPages, KvTable, Step
from ..errors import warn_slow_path
from ..families.registry import family_of
from ..kv.states import CachedStates

_NAMES = {backend: f"xpu_llm_{backend}" for backend in BACKEND_NAMES}
_SCORE_MODIFIERS = ("position_bias", "s_aux")
# These folders of `transformers.models` ask whether their attention is called "sdpa", and under
# another name drop their causal mask or their sparse pattern. No other does, up to this release.
_NEEDS_SDPA = ("gemma4", "gemma4_unified", "minimax_m3_vl")
_CHECKED_RELEASE = 5, 27


def register() -> None:
    for backend, name in _NAMES.items():
        AttentionInterface.register(name, partial(attention, backend))
        # Without a mask function of the same name, padded batches would get no mask at all.
        AttentionMaskInterface.register(name, sdpa_mask)


def _may_branch_on_name(model: nn.Module) -> bool:
    """Code that we have not seen may do so too, and SDPA is right for all of it."""
    # A module learns the name from its config.
    for origin in {type(each).__module__ for each in model.modules() if hasattr(each, "config")}:
        package, *folders = origin.split(".")
        if package not in ("transformers", "xpu_llm") or any(f in _NEEDS_SDPA for f in folders):
            return True
    is_newer = tuple(map(int, transformers.__version__.split(".")[:2])) > _CHECKED_RELEASE
    # A fused family's self-check compares its eager path with our own description.
    return is_newer and not any(map(family_of, model.modules()))


def use_our_attention(model: Any, backend: str) -> bool:
    """Replace SDPA in the text decoder. Any other choice was made for a reason, and stays."""
    config = model.config.get_text_config(decoder=True)
    current = internals.attention_name(config)
    if not internals.uses_attention_interface(model) or current not in ("sdpa", *_NAMES.values()):
        return False
    if _may_branch_on_name(model):
        return False
    internals.set_attention_name(config, _NAMES[backend])
    return True


def attention(
    backend: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    causal = bool(causal) and attention_mask is None and query.shape[2] > 1
    config = getattr(module, "config", None)
    wants_weights = options.get("output_attentions") or getattr(config, "output_attentions", False)
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    softcap = options.get("softcap")
    if not wants_weights and _kernels_serve(query, key, value, attention_mask, causal, options):
        scale = options.get("scaling")
        return _attend(backend, query, key, value, attention_mask, causal, scale, softcap), None
    if isinstance(key, CachedStates) and not wants_weights:
        warn_slow_path("this attention call converts the 8-bit cache to floats before reading it.")
    key, value = _floats(key), _floats(value)
    # SDPA would leave the cap out.
    if (wants_weights or softcap) and eager is not None:
        mask = _additive_mask(attention_mask, causal, query, key)
        return eager(module, query, key, value, mask, **options)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _floats(states: Tensor) -> Tensor:
    return states.dequantize() if isinstance(states, CachedStates) else states


def _additive_mask(mask: Tensor | None, causal: bool, query: Tensor, key: Tensor) -> Tensor | None:
    if causal:
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if mask is None or mask.dtype != torch.bool:
        return mask
    return query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)


def _kernels_serve(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, options: Any
) -> bool:
    if internals.is_watched():
        return False
    if options.get("dropout") or any(options.get(name) is not None for name in _SCORE_MODIFIERS):
        return False
    if torch.is_grad_enabled() and (
        query.requires_grad or key.requires_grad or value.requires_grad
    ):
        return False
    sequences, heads, queries, dim = query.shape
    mask_fits = mask is None or (
        mask.dtype == torch.bool
        and mask.ndim == 4
        and mask.shape[1::2] == (1, key.shape[2])
        and mask.shape[0] in (1, sequences)
        and mask.shape[2] in (1, queries)
    )
    return (
        mask_fits
        and type(key) is type(value)
        and type(key) in (Tensor, CachedStates)
        # Some models cache one thing as keys, and attend to it as values.
        and getattr(value, "profile", None) is None
        and key.dtype == value.dtype
        and key.dtype in FLOAT_DTYPES
        and key.shape == value.shape
        and key.shape[::3] == (sequences, dim)
        and min(query.numel(), key.numel()) > 0
        and dim <= ops.MAX_HEAD_DIM
        and heads % key.shape[1] == 0
        and key.stride(3) == value.stride(3) == 1
        # A static cache hands over its whole buffer, whose first keys are the queries' own.
        and (not causal or queries == key.shape[2])
    )


@lru_cache(maxsize=64)
def _plan(
    backend: str,
    device: torch.device,
    heads: ops.Heads,
    scale: float,
    causal: bool,
    softcap: float | None,
) -> Plan:
    queries, output = (ops.Buffer(name, heads.query_width) for name in ("queries", "attended"))
    op = ops.Attention(queries, output, heads, 0, scale, causal=causal, softcap=softcap)
    return get_backend(backend, device).plan([op])


def _attend(
    backend: str,
    query: Tensor,
    key: Any,
    value: Any,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    sequences, head_count, count, dim = query.shape
    heads = ops.Heads(head_count, key.shape[1], dim)
    plan = _plan(
        backend,
        query.device,
        heads,
        dim**-0.5 if scale is None else float(scale),
        causal,
        softcap or None,
    )
    queries, output = plan.buffers()
    if isinstance(key, CachedStates):
        pages = KvPages(key.codes, value.codes, key.scales, value.scales, key_profile=key.profile)
    else:
        pages = KvPages(key, value)
    if mask is not None:
        mask = mask[:, 0] if mask.stride(3) == 1 else mask[:, 0].contiguous()
        mask = mask.expand(sequences, -1, -1)
    rows = query.transpose(1, 2).reshape(-1, heads.query_width).float().contiguous()
    buffers = plan.allocate(len(rows), {queries: rows})
    batch = Batch.dense(sequences, count, key.shape[2])
    plan.run(Step(batch, buffers, KvTable([pages]), mask=mask, dtype=query.dtype))
    return buffers[output].view(sequences, count, head_count, dim).to(query.dtype)
