"""Runs a decoder's plan on the inputs of a forward."""

import weakref
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import get_backend
from ..backends.base import check_ids
from ..backends.ops import POSITION_AXES, Attention, Buffer
from ..backends.split import plan_of
from ..backends.step import Batch, KvTable, Step
from ..compiler import rotary
from ..compiler.exchanges import peers_of, vocabulary_size
from ..compiler.linears import QUERY_SCALES
from ..compiler.program import device_of, program_of, state_of
from ..compiler.sparse_attention import SHOWN
from ..families.spec import BlockList, Family, rope_in
from ..kv import SteppedCache
from ..kv.rollback import undone_on_failure
from ..kv.specs import IndexSpec, KvSpec
from .pauses import PausedPlan, run_with_pauses
from .ropes import RopeByRequest

# A long prompt runs this many tokens at a time, which bounds scratch memory.
CHUNK_TOKENS = 512
_FEWEST_CHUNK_COLUMNS = 16


@dataclass(slots=True)
class Inputs:
    """`tokens` is [batch, length] ids, or [batch, length, width] embeddings."""

    tokens: Tensor
    cache: SteppedCache
    mask: Tensor | None = None
    positions: Tensor | None = None
    """[batch or 1, length]. For a multimodal rope, axes may come first: the last three count."""
    prompt_lengths: list[int] | None = None
    """If the tokens are those of many requests, the length of each one's prompt."""
    layer_inputs: Tensor | None = None
    """The call's value for the family's `layer_inputs_argument`."""
    skips_owner: bool = False
    """Whether the decoder got the tokens, and not the model around it."""
    keep: int = 0
    """If positive, the result is only of this many last tokens."""


@dataclass(slots=True)
class Prepared:
    """What the plan reads. Those with a column for each new token are [batch or 1, length, ...]."""

    sequences: int
    length: int
    ids: Tensor | None
    positions: Tensor | None
    given: dict[Buffer, Tensor]
    mask: Tensor | None
    key_positions: Tensor | None

    def part(self, first: int, count: int) -> "Prepared":
        if count >= self.length:
            return self
        columns = slice(first, min(first + count, self.length))
        ids, positions = (None if t is None else t[:, columns] for t in (self.ids, self.positions))
        given = {buffer: values[:, columns] for buffer, values in self.given.items()}
        length = columns.stop - first
        return Prepared(
            self.sequences, length, ids, positions, given, self.mask, self.key_positions
        )


def as_rows(tensor: Tensor, sequences: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """[batch or 1, length, ...] with a row for each token."""
    if len(tensor) != sequences:
        tensor = tensor.expand(sequences, *tensor.shape[1:])
    return tensor.flatten(0, 1).to(dtype).contiguous()


class Runner:
    def __init__(
        self,
        decoder: Any,
        owner: nn.Module | None,
        family: Family,
        layers: list[BlockList],
        backend: str,
    ) -> None:
        """With an `owner`, the plan includes its head."""
        head = None if owner is None else owner.get_output_embeddings()  # type: ignore[operator]
        # Strong references would be cycles, which keep weights alive after `del model`.
        self._decoder, self._owner = weakref.ref(decoder), weakref.ref(owner or decoder)
        self.family, self.layers, self._peers = family, layers, peers_of(decoder)
        self.program = program = program_of(
            decoder,
            family,
            layers,
            head,
            lambda device: get_backend(backend, device).name != "torch",
        )
        backends = [get_backend(backend, device) for device in program.devices]
        self.plan = plan_of(program.op_list, backends, program.carried)
        if program.pauses:
            self.plan = PausedPlan(self.plan, program.pauses)
        self.backend, self.layout = backend, list(map(state_of, layers))
        self.states = [spec for state in self.layout for spec in state]
        """In the order in which ops count them."""
        # Earlier tokens need only the layers up to the last that has state.
        stateful = max(index for index, state in enumerate(self.layout) if state) + 1
        self._state_end = program.bounds[stateful] if len(layers) - stateful > 1 else None
        self.is_multimodal = any(rope.multimodal for rope in filter(None, map(rope_in, layers)))
        # A stage without attention gets the same positions as the others.
        self.is_multimodal |= vars(decoder).get("has_multimodal_rope", False)
        self._only_grows = all(isinstance(each, KvSpec) and not each.window for each in self.states)
        self._has_index = IndexSpec in map(type, self.states)
        self.embedding = decoder.get_input_embeddings()
        self.like = torch.empty(0, dtype=self.embedding.weight.dtype, device=self.plan.device)
        modules = zip(getattr(decoder, family.layers), self.layout, strict=True)
        self.likes = [self.like.to(device_of(module)) for module, state in modules for _ in state]
        """The dtype and device of each state."""
        self._counts_keys = any(
            isinstance(op, Attention) and op.uses_positions for op in self.plan.ops
        )
        self._reads_positions = bool(
            self.program.called_ropes or family.first_states or family.query_scales
        )

    def __call__(
        self, inputs: Inputs, logits: bool = False, states: list[Tensor] | None = None
    ) -> Tensor:
        """The last hidden states, or the logits, as [batch, length, width].

        `states` gets the first layer's input, each layer's output, and the last hidden states.
        """
        peers = self._peers
        if peers is not None:
            peers.agree(inputs.tokens, inputs.cache, inputs.mask, inputs.positions, 1 + logits)
        with undone_on_failure(inputs.cache):
            result = self._run(inputs, logits, states)
            # Only now, so that the stages of a pipeline work on a prompt's chunks at the same time.
            return result if peers is None or logits else peers.take_last_stages(result)

    def _run(self, inputs: Inputs, logits: bool, states: list[Tensor] | None) -> Tensor:
        program, cache, prepared = self.program, inputs.cache, self.prepare(inputs)
        sequences, length = prepared.sequences, prepared.length
        start = int(program.embeds and prepared.ids is None)
        result = program.logits if logits else program.output
        assert result is not None
        stop = None if logits else program.head_start
        columns = max(CHUNK_TOKENS // sequences, _FEWEST_CHUNK_COLUMNS)
        if length > columns and self._only_grows:
            # At once: growing chunk by chunk would leave the heap full of holes.
            cache.reserve(self.states, sequences, length, self.likes)

        unkept = max(length - inputs.keep, 0) if inputs.keep else 0
        skips = self._state_end is not None and states is None and not self.is_split
        skipped = unkept if skips else 0
        starts = [*range(0, skipped, columns), *range(skipped, length, columns)]
        outputs, recorded = [], []
        for first, end in pairwise([*starts, length]):
            own_stop = self._state_end if end <= skipped else stop
            step = self.step(prepared.part(first, end - first), cache, start, own_stop)
            if states is None:
                run_with_pauses(self.plan, step, cache.parts, start, own_stop)
            else:
                recorded.append(self._run_recording(step, cache, start, own_stop))
            cache.advance(len(self.states), end - first)
            if end > unkept:
                rows = step.buffers[result].view(sequences, -1, result.width)
                rows = rows[:, unkept - first :] if unkept > first else rows
                outputs.append((self.finish(rows) if logits else rows).to(self.like))
        if states is not None:
            states += (torch.cat(chunks, -2) for chunks in zip(*recorded, strict=True))
            decoder: Any = self._decoder()
            is_tied = getattr(decoder.config, "tie_last_hidden_states", None)
            if not (is_tied or self.family.ties_last_states):
                states[-1] = states[-2]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _run_recording(
        self, step: Step, cache: SteppedCache, start: int, stop: int | None
    ) -> list[Tensor]:
        program, states = self.program, list[Tensor]()
        for first, end in pairwise([start, *program.bounds, stop or len(self.plan.ops)]):
            run_with_pauses(self.plan, step, cache.parts, first, end)
            is_last = len(states) == len(program.bounds)
            rows = step.buffers[program.output if is_last else program.hidden]
            rows = rows.unflatten(0, (step.batch.sequences, -1)).to(self.like, copy=True)
            if program.streams and program.streams.stacked and not is_last:
                rows = rows.unflatten(2, (program.streams.count, -1)).movedim(2, 0)
            states.append(rows)
        return states

    @property
    def is_split(self) -> bool:
        """Over processes."""
        return self._peers is not None

    @property
    def has_static_step(self) -> bool:
        """Whether one token's step can run again as it is, with new values in its buffers."""
        is_in_one_place = self._peers is None and len(set(self.program.devices)) == 1
        return is_in_one_place and not self._counts_keys

    @property
    def needs_python(self) -> bool:
        """Whether `prepare` computes any of a step's buffers."""
        return self._reads_positions or not self.program.embeds

    def finish(self, logits: Tensor) -> Tensor:
        finish = self.family.finish_logits
        return logits if finish is None else finish(self._owner(), logits)

    def prepare(self, inputs: Inputs) -> Prepared:
        """All that Python computes. Whatever raises here does so before the cache changes."""
        family, program, device = self.family, self.program, self.like.device
        tokens = inputs.tokens.to(device)
        mask = None if inputs.mask is None else inputs.mask.to(device, torch.bool).contiguous()
        positions = None if inputs.positions is None else inputs.positions.to(device)
        if positions is not None and positions.ndim == 3:
            positions = positions[-POSITION_AXES:].expand(POSITION_AXES, -1, -1).movedim(0, 2)
        sequences, length = tokens.shape[:2]
        if family.owner_ids and tokens.ndim == 2 and not inputs.skips_owner:
            tokens = family.owner_ids(self._owner(), tokens)
        if tokens.ndim == 2 and length > 1:
            # A prompt can afford the wait for the device.
            check_ids(tokens, vocabulary_size(self.embedding))

        counted = None
        follows_mask = positions is None and family.positions_follow_mask
        if mask is not None and (follows_mask or self._counts_keys):
            # Where they follow the cache, only the padding before a sequence does not count.
            shown = mask.cumsum(1) > 0 if family.places_are_cache_indices else mask
            counted = (shown.cumsum(1) - 1).clamp_(min=0)
            positions = counted[:, -length:] if follows_mask else positions
            if positions is not None and follows_mask and family.padding_position is not None:
                positions = positions.where(mask[:, -length:], family.padding_position)
        given = {}
        if self._has_index:
            shown = torch.ones(1, length, device=device) if mask is None else mask[:, -length:]
            given[SHOWN] = shown[..., None]
        if self._reads_positions:
            if positions is None:
                past = inputs.cache.get_seq_length()
                positions = torch.arange(past, past + length, device=device)[None]
            for rope, buffer in program.called_ropes.items():
                if inputs.prompt_lengths is None:
                    given[buffer] = rotary.call(rope, positions, inputs.cache)
                else:
                    given[buffer] = RopeByRequest(rope).angles(positions, inputs.prompt_lengths)
            if family.query_scales:
                places = positions
                if family.places_are_cache_indices and inputs.prompt_lengths is None:
                    past = inputs.cache.get_seq_length()
                    places = torch.arange(past, past + length, device=device)[None]
                given[QUERY_SCALES] = family.query_scales(self._decoder(), places)[..., None]

        all_ids = tokens if tokens.ndim == 2 else None
        ids = all_ids if program.embeds else None
        if ids is None:
            states = tokens.detach() if all_ids is None else self.embedding(tokens)
            if all_ids is not None and family.scale_embeddings:
                states = family.scale_embeddings(self._decoder(), states)
            if all_ids is not None and family.owner_embeddings and not inputs.skips_owner:
                states = family.owner_embeddings(self._owner(), all_ids, states)
            if family.first_states and positions is not None:
                states = family.first_states(self._decoder(), states, positions)
            given[program.embedded] = states
            if family.layer_inputs and program.layer_inputs:
                values = family.layer_inputs(self._decoder(), all_ids, states, inputs.layer_inputs)
                given[program.layer_inputs] = values.flatten(2)
        key_positions = counted if self._counts_keys else None
        return Prepared(sequences, length, ids, positions, given, mask, key_positions)

    def step(
        self, part: Prepared, cache: SteppedCache, start: int = 0, stop: int | None = None
    ) -> Step:
        """Reserve cache and scratch memory for the next tokens."""
        table = cache.reserve(self.states, part.sequences, part.length, self.likes)
        return self.step_over(part, cache.batch(part.sequences, part.length), table, start, stop)

    def step_over(
        self, part: Prepared, batch: Batch, table: KvTable, start: int, stop: int | None
    ) -> Step:
        sequences, hidden, length = part.sequences, self.program.embedded, batch.key_counts[0]
        given = {buffer: as_rows(values, sequences) for buffer, values in part.given.items()}
        if hidden in given:
            # The layers add to this buffer, so it must not be the caller's tensor.
            given[hidden] = given[hidden].clone()
        ids, positions, keys = part.ids, part.positions, part.key_positions
        return Step(
            batch,
            self.plan.allocate(sequences * part.length, given, start, stop),
            table,
            ids=None if ids is None else as_rows(ids, sequences, torch.int64),
            positions=None if positions is None else as_rows(positions, sequences, torch.int64),
            mask=None if part.mask is None else part.mask[:, None, :length],
            dtype=self.like.dtype,
            key_positions=None if keys is None else keys[:, :length].int().contiguous(),
        )
