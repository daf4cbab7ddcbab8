"""Which of a plan's ops go to the XMX kernels, for each kind of step."""

import torch

from .. import ops
from ..step import Step
from .kernels import KernelPlan
from .tuning import LONG_CONTEXT, Tuning


class Router:
    def __init__(self, plan: KernelPlan, tuning: Tuning) -> None:
        self._plan = plan
        self._tuning = tuning
        segments = (segment for op in plan.ops for segment in ops.segments_of(op))
        self._is_quantized = any(segment.format.group_rows > 1 for segment in segments)
        self._layers = {i: op.layer for i, op in enumerate(plan.ops) if type(op) is ops.Attention}
        self._plans: dict[object, KernelPlan] = {}

    def plan_for(self, step: Step, indices: range) -> KernelPlan:
        """The first step of a kind may test and time kernels. Later ones cost one look-up."""
        if not self._tuning.lanes:
            return self._plan
        batch = step.batch
        is_long = max(batch.key_counts, default=0) >= LONG_CONTEXT
        # XMX multiplies in 16 bits, which only a float32 model with float weights would notice.
        may_round = self._is_quantized or step.dtype in (torch.float16, torch.bfloat16)
        if not may_round or batch.tokens <= (0 if is_long else 1):
            return self._plan
        sizes = (batch.tokens - 1).bit_length(), (max(batch.query_counts) - 1).bit_length()
        layers = (step.kv.layers[layer] for i, layer in self._layers.items() if i in indices)
        hides_by_query = step.mask is not None and step.mask.shape[1] > 1
        caches = tuple(layer.keys.dtype for layer in layers)
        key = indices, sizes, is_long, step.dtype, hides_by_query, caches
        if key not in self._plans:
            chosen = (
                i in indices and self._tuning.prefers_xmx(op, step)
                for i, op in enumerate(self._plan.ops)
            )
            self._plans[key] = self._plan.on_xmx(
                bytes(self._tuning.lanes * each for each in chosen)
            )
        return self._plans[key]
