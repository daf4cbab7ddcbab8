"""Runs neighbouring layers of a stack on the arguments that they were called with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ..backends import Backend, Plan, ops
from ..backends.split import plan_of
from ..backends.step import Batch, KvPages, KvTable, Step
from ..compiler.linears import Context
from ..compiler.program import hidden_of
from ..compiler.stack import Mode, StackProgram, stack_program
from ..families.spec import AttentionSpec, NotFusable, bodies_of
from ..families.stacks import StackLayer
from ..kv.beams import PAGE_TOKENS
from ..kv.cross import CrossLayer
from ..kv.layer import NormalLayer
from ..kv.specs import KvSpec
from .pauses import run_with_pauses
from .runner import as_rows

# Where Transformers' layers clamp.
_LARGEST_HALF = torch.finfo(torch.float16).max - 1000


@dataclass
class StackInputs:
    states: Tensor
    """Float32 [batch, length, width], which the layers overwrite."""
    causal: bool = False
    mask: Tensor | None = None
    """Boolean [batch, query or 1, key]."""
    angles: Tensor | None = None
    counts: list[int] | None = None
    """The lengths of the sequences, if they lie end to end in one row."""
    cache: Any = None
    encoder_states: Any = None
    encoder_mask: Tensor | None = None
    shown: Tensor | None = None
    """Boolean [batch, length], if `states` has only these tokens. The others' outputs are zeros."""

    def without_padding(self) -> "StackInputs":
        """Packed, if the mask hides the same keys from all queries, and never the first."""
        mask = self.mask
        is_plain = self.cache is self.encoder_states is self.angles is None
        if not is_plain or mask is None or mask.shape[1] > 1 or not mask[:, 0, 0].all():
            return self
        shown = mask[:, 0]
        return StackInputs(self.states[shown][None], counts=shown.sum(1).tolist(), shown=shown)

    @cached_property
    def origins(self) -> list[int]:
        """Numbers the encoder's rows, with one number for equal neighbours, such as beams."""
        rows = self.encoder_states.flatten(1)
        return [0, *accumulate((rows[1:] != rows[:-1]).any(1).int().tolist())]


def layer_in(cache: Any, index: int) -> Any:
    """The cache's layer, or the part of an `EncoderDecoderCache` that self-attention uses."""
    cache = getattr(cache, "self_attention_cache", cache)
    if cache.layer_class_to_replicate is not None:
        cache.layers += [cache.layer_class_to_replicate() for _ in range(len(cache), index + 1)]
    return cache.layers[index]


def _ending_at(end: int, pages: KvPages, length: int) -> KvPages:
    return pages if end == length else replace(pages, first=pages.first + end - length)


@dataclass(frozen=True)
class _Plans:
    program: StackProgram
    whole: Plan
    crossings: Plan | None
    """Only the attention to the encoder, for when it cannot share a step with the rest."""


class StackRunner:
    def __init__(self, layers: Sequence[StackLayer], backend: Backend, dtype: torch.dtype) -> None:
        self.layers, self._backend = layers, backend
        self.like = torch.empty(0, dtype=dtype, device=backend.device)
        attentions = [bodies_of(layer.blocks, AttentionSpec) for layer in layers]
        self.heads = attentions[0][0].heads
        if any(each.heads != self.heads for own in attentions for each in own):
            raise NotFusable("its layers differ in their heads")
        self.causal = [own[0].causal for own in attentions]
        self.hidden = hidden_of([layers[0].blocks])
        self._angles = ops.Buffer("angles", self.heads.dim) if layers[0].rotates else None
        self._plans: dict[Mode, _Plans] = {}

    def _plans_for(self, mode: Mode) -> _Plans:
        def plan(op_list: list[ops.Op]) -> Plan:
            return plan_of(op_list, [self._backend] * len(op_list), ())

        if mode not in self._plans:
            context = Context(self.hidden, self.like.device, self._angles)
            program = stack_program(self.layers, context, mode)
            crossings = (
                plan([program.op_list[i] for i in program.crossings]) if mode.crosses else None
            )
            self._plans[mode] = _Plans(program, plan(program.op_list), crossings)
        return self._plans[mode]

    def __call__(self, inputs: StackInputs, first: int, outputs: Sequence[Tensor | None]) -> None:
        """Run a layer for each of `outputs`, from `first` on. A tensor gets its layer's output."""
        (sequences, count, _), cache = inputs.states.shape, inputs.cache
        crosses, indices = inputs.encoder_states is not None, range(first, first + len(outputs))
        plans = self._plans_for(Mode(inputs.causal, crosses, crosses or cache is not None))
        if cache is None:
            held, own = [], [NormalLayer()] * len(indices)
            batch, scratch = self._without_cache(inputs)
            pages = [scratch] * len(indices)
        else:
            held = [layer_in(cache, self.layers[i].attention.layer_idx) for i in indices]
            own = [self._ours(layer, sequences) for layer in held]
            pages = [layer.make_room(count) for layer in own]
            batch = Batch.dense(sequences, count, own[0].length + count)
        step, crossing = self._steps(inputs, plans.whole, indices, batch, pages)

        program, states = plans.program, self._by_op(indices, own, own)
        start = program.bounds[first]
        for index, output in zip(indices, outputs, strict=True):
            if crossing and plans.crossings:
                run_with_pauses(plans.whole, step, states, start, program.crossings[index])
                plans.crossings.run(crossing, index, index + 1)
                start = program.crossings[index] + 1
            if output is not None or index == indices[-1]:
                run_with_pauses(plans.whole, step, states, start, program.bounds[index + 1])
                start = program.bounds[index + 1]
            if output is not None:
                self._fill(output, inputs)
        for layer, ours in zip(held, own, strict=False):
            ours.advance(count)
            if layer is not ours:
                layer.update(*(each[:, :, -count:] for each in ours.contents()))  # type: ignore[index]

    def _fill(self, output: Tensor, inputs: StackInputs) -> None:
        if inputs.shown is None:
            output.copy_(inputs.states.view(output.shape))
        else:
            output.zero_()[inputs.shown] = inputs.states[0].to(output.dtype)
        if self.layers[0].clamps and output.dtype == torch.float16:
            output.clamp_(-_LARGEST_HALF, _LARGEST_HALF)

    def _by_op(self, indices: range, own: Sequence[Any], encoded: Sequence[Any]) -> list[Any]:
        """As ops count states. A plan wants an entry even for the layers that do not run."""
        places = (min(max(i - indices.start, 0), len(indices) - 1) for i in range(len(self.layers)))
        return [each for i in places for each in (own[i], encoded[i])]

    def _steps(
        self, inputs: StackInputs, plan: Plan, indices: range, batch: Batch, pages: list[KvPages]
    ) -> tuple[Step, Step | None]:
        """A step has one length and one mask, so cross-attention may need a second."""
        sequences, count, _ = inputs.states.shape
        given = {self.hidden: inputs.states.view(-1, self.hidden.width)}
        if self._angles and inputs.angles is not None:
            given[self._angles] = as_rows(inputs.angles, sequences)
        buffers = plan.allocate(sequences * count, given)

        def step(batch: Batch, own: Any, encoded: Any, mask: Tensor | None) -> Step:
            table = KvTable(self._by_op(indices, own, encoded))
            return Step(batch, buffers, table, mask=mask, dtype=self.like.dtype)

        if inputs.encoder_states is None:
            return step(batch, pages, pages, inputs.mask), None
        encoded = [self._encoded(inputs, index) for index in indices]
        length, source = batch.key_counts[0], inputs.encoder_states.shape[1]
        if inputs.mask is inputs.encoder_mask is None and count <= source:
            # The shorter keys start later, like those of a sliding layer, and so all end together.
            end = max(length, source)
            pages = [_ending_at(end, each, length) for each in pages]
            encoded = [_ending_at(end, each, source) for each in encoded]
            return step(Batch.dense(sequences, count, end), pages, encoded, None), None
        crossing = step(Batch.dense(sequences, count, source), pages, encoded, inputs.encoder_mask)
        return step(batch, pages, pages, inputs.mask), crossing

    def _without_cache(self, inputs: StackInputs) -> tuple[Batch, KvPages]:
        """With room for one layer's keys and values, which each layer uses in turn."""
        (rows, slots, _), counts = inputs.states.shape, inputs.counts
        if counts is None or len(set(counts)) == 1:
            rows, slots = (rows, slots) if counts is None else (len(counts), counts[0])
            batch = Batch.dense(rows, slots, slots)
        else:
            sizes = [-(-count // PAGE_TOKENS) for count in counts]
            rows, slots, width = sum(sizes), PAGE_TOKENS, max(sizes)
            table = [
                [*range(end - size, end), *[0] * (width - size)]
                for size, end in zip(sizes, accumulate(sizes), strict=True)
            ]
            batch = Batch.packed(counts, counts, table, self.like.device)
        return batch, KvPages(*self.like.new_empty(2, rows, self.heads.keys, slots, self.heads.dim))

    def _ours(self, layer: Any, sequences: int) -> NormalLayer:
        """The kernels append in place, so Transformers' own layer is copied."""
        ours = layer if isinstance(layer, NormalLayer) else NormalLayer()
        if ours is not layer and (length := layer.get_seq_length()):
            ours.fill(layer.keys, layer.values, length)
        ours.initialize_for(KvSpec(self.heads), sequences, self.like)
        ours.check_batch(sequences)
        return ours

    def _encoded(self, inputs: StackInputs, index: int) -> KvPages:
        """The encoder's keys and values, which only a cache's first call computes."""
        cache, spec = inputs.cache, self.layers[index]
        if cache is None:
            return KvPages(*self._project(inputs, spec))
        place, store = spec.attention.layer_idx, cache.cross_attention_cache
        if not cache.is_updated.get(place):
            keys, values = self._project(inputs, spec)
            if type(layer_in(store, place)) in (DynamicLayer, CrossLayer):
                store.layers[place] = CrossLayer(keys, values, inputs.origins)
            else:
                store.update(keys, values, place)
            cache.is_updated[place] = True
        layer = store.layers[place]
        if isinstance(layer, NormalLayer):
            return layer.make_room(0)
        return KvPages(layer.keys, layer.values)

    def _project(self, inputs: StackInputs, spec: StackLayer) -> tuple[Tensor, Tensor]:
        origins, states = inputs.origins, inputs.encoder_states
        rows = [origins.index(origin) for origin in range(origins[-1] + 1)]
        distinct = states if len(rows) == len(states) else states[rows]

        def project(linear: Any) -> Tensor:
            heads = linear(distinct).unflatten(2, (-1, self.heads.dim)).transpose(1, 2)
            heads = heads.contiguous()
            if len(rows) in (1, len(states)):
                return heads.expand(len(states), -1, -1, -1)
            return heads[origins]

        assert spec.cross is not None
        return project(spec.cross[0]), project(spec.cross[1])
