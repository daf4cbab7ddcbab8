"""Fuses layers one at a time, inside the decoder's own forward.

That serves a model with layers of other kinds among ours, and masks that the caller has built.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import internals
from ..backends import Backend, Plan, ops
from ..backends.split import plan_of
from ..backends.step import Batch, KvTable, Step
from ..compiler import rotary
from ..compiler.exchanges import with_borders
from ..compiler.linears import QUERY_SCALES, Context
from ..compiler.lowering import lower_layer
from ..compiler.program import hidden_of
from ..families.spec import (
    AttentionSpec,
    BlockList,
    Family,
    LayerInputSpec,
    Mixer,
    NotFusable,
    bodies_of,
)
from ..kv.layer import NormalLayer
from ..kv.specs import KvSpec
from ..mixins import Mixin
from ..runtime.pauses import run_with_pauses
from ..runtime.runner import as_rows
from .arguments import by_name, cache_of, unknown_argument

_SERVED = {
    "hidden_states",
    "attention_mask",
    "position_ids",
    "position_embeddings",
    "use_cache",
    "return_dict",
    "output_hidden_states",
    "shared_kv_states",
}


class LayerRunner:
    def __init__(
        self, decoder: Any, family: Family, spec: BlockList, index: int, backend: Backend
    ) -> None:
        self._decoder, self._query_scales = weakref.ref(decoder), family.query_scales
        self.spec, self.index = spec, index
        self.dtype = decoder.get_input_embeddings().weight.dtype
        self.returns_pair = False
        """Whether the stock layer also returns a place for attention weights."""
        attention, *others = bodies_of(spec, Mixer | LayerInputSpec) or [None]
        if others or not isinstance(attention, AttentionSpec):
            raise NotFusable(
                "blocks other than attention and MLPs need the whole decoder to be fused"
            )
        if "reuse" in (getattr(decoder.config, "kv_sharing_modes", None) or ()):
            raise NotFusable("shared keys and values need the whole decoder to be fused")
        self.attention, rope = attention, attention.rope
        if attention.slopes is not None or attention.blocks or family.places_are_cache_indices:
            raise NotFusable("ALiBi and block patterns need the whole decoder to be fused")
        self.hidden = hidden_of([spec])
        self._angles = None if rope is None else ops.Buffer("angles", rotary.width_of(rope))
        scales = QUERY_SCALES if family.query_scales else None
        op_list = lower_layer(spec, Context(self.hidden, backend.device, self._angles, scales))
        op_list = with_borders(getattr(decoder, family.layers)[index], op_list, self.hidden)
        plan = partial(plan_of, backends=[backend] * len(op_list), carried=())
        # A mask says all that there is to say about which keys a query sees.
        self._masked = plan(
            [
                replace(op, causal=False, window=None) if isinstance(op, ops.Attention) else op
                for op in op_list
            ]
        )
        # Eager attention hides nothing unless a mask says so.
        is_causal = attention.causal and internals.attention_name(decoder.config) != "eager"
        self._unmasked = plan(op_list) if is_causal else self._masked

    def start(
        self, call: dict[str, Any], mask: Tensor | None, kv: NormalLayer
    ) -> tuple[Plan, Step]:
        """`mask` is boolean [batch or 1, query, the last keys]."""
        states, attention = call["hidden_states"], self.attention
        sequences, count, _ = states.shape
        length = kv.length + count
        given = {self.hidden: as_rows(states.detach(), sequences).clone()}
        if attention.rope and self._angles:
            angles = rotary.as_angles(attention.rope, call["position_embeddings"])
            given[self._angles] = as_rows(angles, sequences)
        if self._query_scales:
            scales = self._query_scales(self._decoder(), call["position_ids"])
            given[QUERY_SCALES] = as_rows(scales[..., None], sequences)
        kv.initialize_for(KvSpec(attention.heads), sequences, states.new_empty(0, dtype=self.dtype))
        kv.check_batch(sequences)
        if mask is not None:
            dropped = length - mask.shape[2]
            mask = (F.pad(mask, (dropped, 0)) if dropped else mask).expand(sequences, -1, -1)
        plan = self._unmasked if mask is None else self._masked
        buffers, table = plan.allocate(sequences * count, given), KvTable([kv.reserve(count)])
        batch = Batch.dense(sequences, count, length)
        return plan, Step(batch, buffers, table, mask=mask, dtype=self.dtype)

    def __call__(self, call: dict[str, Any], mask: Tensor | None, kv: NormalLayer) -> Tensor:
        states, (plan, step) = call["hidden_states"], self.start(call, mask, kv)
        run_with_pauses(plan, step, [kv])
        kv.advance(states.shape[1])
        return step.buffers[self.hidden].view(states.shape)


@dataclass
class LayerCalls:
    """The layers that run fused during one forward of their decoder."""

    runners: dict[nn.Module, LayerRunner]
    trusts_masks: bool
    """Transformers has built them from padding, so an additive one holds only 0 and the lowest."""
    widens: bool = False
    """A float16 model's residual, which can pass 65,504, stays float32 from layer to layer."""
    reasons: list[str] = field(default_factory=list)
    """Why some did not."""
    _masks: dict[int, tuple[Tensor, Tensor | None]] = field(default_factory=dict)

    def boolean(self, mask: Tensor) -> Tensor | None:
        """As [batch or 1, query, key]. None if it does more than hide keys from all heads."""
        if id(mask) not in self._masks:
            shown: Any = None
            if type(mask) is Tensor and mask.ndim == 4 and mask.shape[1] == 1:
                shown = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
                if mask.dtype != torch.bool and not self.trusts_masks:
                    lowest = torch.finfo(mask.dtype).min if mask.is_floating_point() else -torch.inf
                    shown = shown if (shown | (mask[:, 0] <= lowest)).all() else None
            self._masks[id(mask)] = mask, None if shown is None else shown.contiguous()
        return self._masks[id(mask)][1]

    def run(self, runner: LayerRunner, call: dict[str, Any]) -> Tensor | str:
        """The layer's output, or why Transformers has to compute it."""
        if reason := unknown_argument(call, _SERVED):
            return reason
        cache, window = cache_of(call), runner.attention.window
        if cache is not None and cache.layer_class_to_replicate is not None:
            cache.layers += [
                cache.layer_class() for _ in range(len(cache.layers), runner.index + 1)
            ]
        kv = NormalLayer() if cache is None else cache.layers[runner.index]
        if not isinstance(kv, NormalLayer) or kv.sliding_window not in (None, window):
            return "the cache's layers differ from the model's"
        given, (sequences, count, _) = call.get("attention_mask"), call["hidden_states"].shape
        mask = None if given is None else self.boolean(given)
        shape = count, kv.get_mask_sizes(count)[0]
        fits = mask is not None and mask.shape[1:] == shape and len(mask) in (1, sequences)
        if given is not None and not fits:
            return "attention_mask does more than hide keys, the same ones from all heads"
        states = runner(call, mask, kv)
        return states if self.widens else states.to(call["hidden_states"].dtype)

    def narrowed(self, output: Any) -> Any:
        """The decoder's output in the model's dtype."""
        return internals.map_only(Tensor, Tensor.half, output) if self.widens else output


_current: ContextVar[LayerCalls | None] = ContextVar("layer calls", default=None)


@contextmanager
def serving(calls: LayerCalls) -> Iterator[None]:
    token = _current.set(calls)
    try:
        yield
    finally:
        _current.reset(token)


def layer_call(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    call = by_name(type(layer), args, kwargs)
    if call is not None and "layer_past" in call:
        call["cache"] = call.pop("layer_past")
    return call


class FusedLayer(Mixin, nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        calls = None if torch.compiler.is_compiling() else _current.get()
        if calls and self in calls.runners and (call := layer_call(self, args, kwargs)):
            result = calls.run(calls.runners[self], call)
            if not isinstance(result, str):
                return (result, None) if calls.runners[self].returns_pair else result
            calls.reasons.append(result)
            if calls.widens:
                return super().forward(**call | {"hidden_states": call["hidden_states"].half()})
        return super().forward(*args, **kwargs)
