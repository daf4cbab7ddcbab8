"""Runs a decoder's plan on the inputs of a forward."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..backends.base import check_ids
from ..backends.ops import Buffer, RopeAppend
from ..backends.step import Batch, Step
from ..backends.torch_attention import keys_to_append
from ..kv import SteppedCache
from .lowering import lower
from .spec import DecoderSpec

# A long prompt runs this many tokens at a time, which bounds scratch memory and lets Ctrl-C in.
CHUNK_TOKENS = 512
_FEWEST_CHUNK_COLUMNS = 16


@dataclass(slots=True)
class Inputs:
    """`tokens` is [batch, length] ids, or [batch, length, width] embeddings."""

    tokens: Tensor
    cache: SteppedCache
    mask: Tensor | None = None
    positions: Tensor | None = None

    def to(self, device: torch.device) -> "Inputs":
        mask, positions = (None if t is None else t.to(device) for t in (self.mask, self.positions))
        return Inputs(self.tokens.to(device), self.cache, mask, positions)


class Runner:
    def __init__(self, spec: DecoderSpec, head: nn.Module | None, backend: Backend) -> None:
        self.spec = spec
        self.backend = backend
        self.lowered = lower(spec, head, backend.device)
        self.plan = backend.plan(self.lowered.op_list)
        self.heads = [layer.heads for layer in spec.layers.values()]
        self.windows = [layer.window for layer in spec.layers.values()]
        dtype = spec.embedding.weight.dtype
        self.like = torch.empty(0, dtype=dtype, device=backend.device)

    def __call__(self, inputs: Inputs, logits: bool = False) -> Tensor:
        """The last hidden states, or the logits, as [batch, length, width]."""
        lowered, inputs = self.lowered, inputs.to(self.like.device)
        tokens, cache = inputs.tokens, inputs.cache
        sequences, length = tokens.shape[:2]
        if tokens.ndim == 2 and not lowered.embeds:
            tokens = self.spec.embedding(tokens)
        start = int(lowered.embeds and tokens.ndim == 3)
        result = lowered.logits if logits else lowered.output
        assert result is not None
        stop = lowered.final_norm + 1 + logits
        angles = self.angles(inputs)
        mask = None if inputs.mask is None else inputs.mask.bool().contiguous()[:, None]
        columns = max(CHUNK_TOKENS // sequences, _FEWEST_CHUNK_COLUMNS)
        if length > 1 and tokens.ndim == 2:
            # Before any chunk changes the cache. A prompt can afford the wait for the device.
            check_ids(tokens, self.spec.embedding.weight.shape[0])

        if length > columns and not any(self.windows):
            # At once: growing chunk by chunk would leave the heap full of holes.
            cache.reserve(self.heads, sequences, length, self.like)

        outputs = []
        for first in range(0, length, columns):
            part = slice(first, first + columns)
            chunk = [tokens, inputs.positions, angles]
            if length > columns:
                chunk = [None if each is None else each[:, part] for each in chunk]
            step = self.step(*chunk, cache=cache, mask=mask, start=start, stop=stop)  # type: ignore[arg-type,misc]
            rest = (
                self._make_profiles(step, cache, start) if cache.layers[0].wants_profile else start
            )
            self.plan.run(step, rest, stop)
            cache.advance(len(self.heads), step.batch.query_counts[0])
            outputs.append(
                step.buffers[result].view(sequences, -1, result.width).to(self.like.dtype)
            )
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _make_profiles(self, step: Step, cache: SteppedCache, start: int) -> int:
        """Pause before each layer's append, for an 8-bit cache to see its first keys.

        Returns the index of the op to go on from.
        """
        for index, op in enumerate(self.lowered.op_list):
            if isinstance(op, RopeAppend) and cache.layers[op.layer].wants_profile:
                self.plan.run(step, start, index)
                keys = keys_to_append(op, step).unflatten(0, (step.batch.sequences, -1))
                cache.layers[op.layer].make_profile(keys.transpose(1, 2))
                start = index
        return start

    def angles(self, inputs: Inputs) -> Tensor | None:
        """Cosines and sines from the model's rotary module, unless the plan makes its own."""
        if self.lowered.makes_angles:
            return None
        positions = inputs.positions
        if positions is None:
            past, length = inputs.cache.get_seq_length(), inputs.tokens.shape[1]
            positions = torch.arange(past, past + length, device=self.like.device)[None]
        half = self.lowered.angles.width // 2
        cos, sin = self.spec.rotary(self.like.float(), positions)
        return torch.cat([cos[..., :half], sin[..., :half]], -1)

    def step(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        angles: Tensor | None,
        cache: SteppedCache,
        mask: Tensor | None = None,
        start: int = 0,
        stop: int | None = None,
    ) -> Step:
        """Reserve cache and scratch memory for the next tokens."""
        sequences, count = tokens.shape[:2]
        length = cache.get_seq_length() + count

        def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            if len(tensor) != sequences:
                tensor = tensor.expand(sequences, *tensor.shape[1:])
            return tensor.flatten(0, 1).to(dtype).contiguous()

        given: dict[Buffer, Tensor] = {}
        if tokens.ndim == 3:
            # The layers add to this buffer, so it must not be the caller's tensor.
            given[self.lowered.hidden] = flat(tokens.detach(), torch.float32).clone()
        if angles is not None:
            given[self.lowered.angles] = flat(angles, torch.float32)
        return Step(
            Batch.dense(sequences, count, length),
            self.plan.allocate(sequences * count, given, start, stop),
            cache.reserve(self.heads, sequences, count, self.like),
            ids=flat(tokens, torch.int64) if tokens.ndim == 2 else None,
            positions=None if positions is None else flat(positions, torch.int64),
            mask=None if mask is None else mask[..., :length],
            dtype=self.like.dtype,
        )
