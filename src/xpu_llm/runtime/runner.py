"""Runs a decoder's plan on the inputs of a forward."""

import weakref
from dataclasses import dataclass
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
from ..compiler.lowering import QUERY_SCALES
from ..compiler.program import device_of, program_of, state_of
from ..families.spec import BlockList, Family, rope_in
from ..kv import SteppedCache
from ..kv.rollback import undone_on_failure
from ..kv.specs import KvSpec
from .pauses import run_with_pauses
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
        self.program = program = program_of(decoder, family, layers, head)
        backends = [get_backend(backend, device) for device in program.devices]
        self.plan = plan_of(program.op_list, backends, program.carried)
        self.backend, self.states = backend, list(map(state_of, layers))
        self.is_multimodal = any(rope.multimodal for rope in filter(None, map(rope_in, layers)))
        self._only_grows = all(isinstance(each, KvSpec) and not each.window for each in self.states)
        self.embedding = decoder.get_input_embeddings()
        self.like = torch.empty(0, dtype=self.embedding.weight.dtype, device=self.plan.device)
        self.likes = [self.like.to(device_of(layer)) for layer in layers]
        """The dtype and device of each layer's cache."""
        self._counts_keys = any(
            isinstance(op, Attention) and op.uses_positions for op in self.plan.ops
        )
        self._reads_positions = bool(
            self.program.called_ropes or family.first_states or family.query_scales
        )

    def __call__(self, inputs: Inputs, logits: bool = False) -> Tensor:
        """The last hidden states, or the logits, as [batch, length, width]."""
        peers = self._peers
        if peers is not None:
            peers.agree(inputs.tokens, inputs.cache, inputs.mask, inputs.positions, 1 + logits)
        with undone_on_failure(inputs.cache):
            result = self._run(inputs, logits)
            # Only now, so that the stages of a pipeline work on a prompt's chunks at the same time.
            return result if peers is None or logits else peers.take_last_stages(result)

    def _run(self, inputs: Inputs, logits: bool) -> Tensor:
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

        outputs = []
        for first in range(0, length, columns):
            step = self.step(prepared.part(first, columns), cache, start, stop)
            run_with_pauses(self.plan, step, cache.layers, start, stop)
            cache.advance(len(self.states), step.batch.query_counts[0])
            rows = step.buffers[result].view(sequences, -1, result.width)
            outputs.append((self.finish(rows) if logits else rows).to(self.like))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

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
        if tokens.ndim == 2 and length > 1:
            # A prompt can afford the wait for the device.
            check_ids(tokens, vocabulary_size(self.embedding))

        counted = None
        follows_mask = positions is None and family.positions_follow_mask
        if mask is not None and (follows_mask or self._counts_keys):
            counted = (mask.cumsum(1) - 1).clamp_(min=0)
            positions = counted[:, -length:] if follows_mask else positions
            if positions is not None and follows_mask and family.padding_position is not None:
                positions = positions.where(mask[:, -length:], family.padding_position)
        given = {}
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
                given[QUERY_SCALES] = family.query_scales(self._decoder(), positions)[..., None]

        ids = tokens if tokens.ndim == 2 and program.embeds else None
        if ids is None:
            states = self.embedding(tokens) if tokens.ndim == 2 else tokens.detach()
            if family.first_states and positions is not None:
                states = family.first_states(self._decoder(), states, positions)
            given[program.hidden] = states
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
        sequences, hidden, length = part.sequences, self.program.hidden, batch.key_counts[0]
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
