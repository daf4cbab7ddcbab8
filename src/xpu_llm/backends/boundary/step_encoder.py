"""Encodes each step that runs a plan: its tokens, buffers and caches."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import ops, structs
from ..step import Batch, KvPages, KvTable, RecurrentState, Step
from . import checks
from .checks import FLOAT_DTYPES, INT32_MAX, Addresses, require
from .op_encoder import OpEncoder

_RecurrentOp = ops.CausalConv | ops.DeltaRule | ops.SelectiveScan


@dataclass(frozen=True)
class _EncodedKv:
    owner: object
    addresses: Addresses
    layers: Any
    fewest_pages: int
    fewest_slots: int
    last_first: int
    # The longest sequence that every layer can hold, by the number of pages that it has.
    reach: set[tuple[int, int]]


class Encoder(OpEncoder):
    def __init__(self, plan_ops: Sequence[ops.Op], device: torch.device) -> None:
        super().__init__(plan_ops, device)
        self._identity = object()
        self._heads: dict[int, ops.Heads | ops.LatentHeads] = {}
        self._queries_are_keys = False
        self._recurrent = [op for op in plan_ops if isinstance(op, _RecurrentOp)]
        for op in plan_ops:
            if isinstance(
                op, ops.RopeAppend | ops.Attention | ops.LatentAppend | ops.LatentAttention
            ):
                known = self._heads.setdefault(op.layer, op.heads)
                require(known == op.heads, f"layer {op.layer} has two shapes")
                self._queries_are_keys |= not isinstance(op, ops.Attention) or bool(
                    op.causal or op.window or op.uses_positions
                )

    def _pages(
        self, data: Tensor, scales: Tensor | None, like: Tensor, heads: int, dim: int
    ) -> Any:
        shape = (like.shape[0], heads, like.shape[2], dim)
        self._check("a cache tensor", data, [like.dtype], shape)
        require(data.stride(3) == 1 or dim == 1, "a cache's channels are not adjacent")
        require((scales is None) == (data.dtype in FLOAT_DTYPES), "only 8-bit codes have scales")
        pages = structs.Pages(checks.address_of(data), None, data.stride()[:3])
        if scales is not None:
            self._check("a cache's scales", scales, [torch.float32], shape[:3])
            pages.scales, pages.scale_strides = checks.address_of(scales), scales.stride()
        return pages

    def _add_recurrent(self, out: Any, state: Any, op: _RecurrentOp) -> None:
        require(isinstance(state, RecurrentState), f"layer {op.layer} has no recurrent state")
        inputs, history = state.inputs, state.history
        out.slots = slots = len(inputs)
        if isinstance(op, ops.CausalConv):
            out.input_count = count = inputs.shape[-1]
            require(count >= op.taps - 1, "a convolution's state is too short")
            shape: Any = slots, op.output.width, count
            out.inputs = self._dense("a convolution's state", inputs, FLOAT_DTYPES, *shape)
            out.dtype = structs.DTYPES.index(inputs.dtype)
            return
        shape = slots, *op.heads.state_shape
        require(state.matrices is not None, f"layer {op.layer} has only a convolution's state")
        out.matrices = self._dense("a recurrent state", state.matrices, [torch.float32], *shape)
        if history is not None:
            out.history_length = len(history)
            out.history = self._dense("its history", history, [torch.float32], len(history), *shape)

    def _kv_layer(self, pages: Any, heads: ops.Heads | ops.LatentHeads) -> Any:
        require(isinstance(pages, KvPages), "an attention layer's cache has no keys")
        keys = pages.keys
        require(keys.ndim == 4 and keys.dtype in structs.DTYPES, f"a cache is {keys.dtype}")
        require(0 <= pages.first <= INT32_MAX - keys.shape[2], "a cache is too long")
        centers, spreads = (None, None) if pages.key_profile is None else pages.key_profile
        require(spreads is None or pages.key_scales is not None, "float keys have a profile")
        count, key_dim, value_dim = heads.cache_shape
        return structs.KvLayer(
            self._pages(keys, pages.key_scales, keys, count, key_dim),
            self._pages(pages.values, pages.value_scales, keys, count, value_dim),
            self._dense("the keys' centers", centers, [torch.float32], count, key_dim),
            self._dense("the keys' spreads", spreads, [torch.float32], count, key_dim),
            structs.Recurrent(),
            structs.DTYPES.index(keys.dtype),
            keys.shape[0],
            keys.shape[2],
            pages.first,
        )

    def _kv(self, table: KvTable, batch: Batch) -> _EncodedKv:
        encoded = table.memo
        if encoded is None or encoded.owner is not self._identity or encoded.addresses.have_moved():
            indices = {*self._heads, *(op.layer for op in self._recurrent)}
            require(max(indices) < len(table.layers), "the cache has too few layers")
            layers = (structs.KvLayer * len(table.layers))()
            for index, heads in self._heads.items():
                layers[index] = self._kv_layer(table.layers[index], heads)
            for op in self._recurrent:
                self._add_recurrent(layers[op.layer].recurrent, table.layers[op.layer], op)
            paged = [layers[index] for index in self._heads]
            states = [layers[op.layer].recurrent for op in self._recurrent]
            encoded = table.memo = _EncodedKv(
                self._identity,
                Addresses(table.layers[index] for index in indices),
                layers,
                min((each.page_count for each in paged), default=INT32_MAX),
                min((each.slots for each in states), default=INT32_MAX),
                max((each.first for each in paged), default=0),
                {(each.first, each.page_size) for each in paged},
            )
        width = 1 if batch.block_table is None else batch.block_table.shape[1]
        room = min((first + size * width for first, size in encoded.reach), default=INT32_MAX)
        require(max(batch.key_counts) <= room, "a sequence is longer than its cache")
        require(batch.pages_used <= encoded.fewest_pages, "the cache has too few pages")
        slots = batch.slots_used or batch.sequences
        require(slots <= encoded.fewest_slots, "the cache has too few slots")
        past = min(
            keys - queries * (self._queries_are_keys or bool(self._recurrent))
            for keys, queries in zip(batch.key_counts, batch.query_counts, strict=True)
        )
        require(past >= encoded.last_first, "a token comes before the start of its cache")
        return encoded

    def step(self, step: Step, buffers: Sequence[ops.Buffer], uses_kv: bool) -> Any:
        """Encode a step for ops that use `buffers`. The result is valid while `step` lives."""
        batch = step.batch
        tokens, sequences = batch.tokens, batch.sequences
        require(min(batch.query_counts) >= 0 and tokens <= INT32_MAX, "a token count is absurd")
        axes = [ops.POSITION_AXES] if getattr(step.positions, "ndim", 1) == 2 else []
        out = structs.Step(
            ids=self._dense("the ids", step.ids, [torch.int64], tokens),
            positions=self._dense("the positions", step.positions, [torch.int64], tokens, *axes),
            position_axes=math.prod(axes),
            slots=self._dense("the slots", batch.slots, [torch.int32], sequences),
            starts=self._dense("the starts", batch.starts, [torch.int32], sequences + 1),
            lengths=self._dense("the lengths", batch.lengths, [torch.int32], sequences),
            tokens=tokens,
            sequences=sequences,
            max_queries=max(batch.query_counts),
            max_length=max(batch.key_counts),
        )
        for buffer in buffers:
            out.buffers[self._buffers[buffer]] = self._dense(
                buffer.name, step.buffers[buffer], [torch.float32], tokens, buffer.width
            )
        if (table := batch.block_table) is not None:
            out.table_width = width = table.shape[1]
            out.block_table = self._dense("the block table", table, [torch.int32], sequences, width)
        if (positions := step.key_positions) is not None:
            shape = sequences, out.max_length
            out.key_positions = self._dense("the keys' positions", positions, [torch.int32], *shape)
        if uses_kv:
            out.encoded_kv = self._kv(step.kv, batch)
            out.layers = ctypes.addressof(out.encoded_kv.layers)
        if (mask := step.mask) is not None:
            queries = 1 if mask.shape[1] == 1 else out.max_queries
            self._check("the mask", mask, [torch.bool], (sequences, queries, out.max_length))
            require(mask.stride(2) == 1 or out.max_length == 1, "the mask's keys are not adjacent")
            out.mask, out.mask_sequence_stride = checks.address_of(mask), mask.stride(0)
            out.mask_query_stride = 0 if queries == 1 else mask.stride(1)
        return out
