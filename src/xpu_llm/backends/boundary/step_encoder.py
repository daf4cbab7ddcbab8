"""Encodes each step that runs a plan: its tokens, buffers and caches."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import ops, structs
from ..step import Batch, KvPages, KvTable, Step
from . import checks
from .checks import FLOAT_DTYPES, INT32_MAX, Addresses, require
from .op_encoder import OpEncoder


@dataclass(frozen=True)
class _EncodedKv:
    owner: object
    addresses: Addresses
    layers: Any
    fewest_pages: int
    last_first: int
    # The longest sequence that every layer can hold, by the number of pages that it has.
    reach: set[tuple[int, int]]


class Encoder(OpEncoder):
    def __init__(self, plan_ops: Sequence[ops.Op], device: torch.device) -> None:
        super().__init__(plan_ops, device)
        self._identity = object()

    def _pages(self, data: Tensor, scales: Tensor | None, like: Tensor, heads: ops.Heads) -> Any:
        shape = (like.shape[0], heads.keys, like.shape[2], heads.dim)
        self._check("a cache tensor", data, [like.dtype], shape)
        require(data.stride(3) == 1 or heads.dim == 1, "a cache's channels are not adjacent")
        require((scales is None) == (data.dtype in FLOAT_DTYPES), "only 8-bit codes have scales")
        pages = structs.Pages(checks.address_of(data), None, data.stride()[:3])
        if scales is not None:
            self._check("a cache's scales", scales, [torch.float32], shape[:3])
            pages.scales, pages.scale_strides = checks.address_of(scales), scales.stride()
        return pages

    def _kv_layer(self, pages: KvPages, heads: ops.Heads) -> Any:
        keys = pages.keys
        require(keys.ndim == 4 and keys.dtype in structs.DTYPES, f"a cache is {keys.dtype}")
        require(0 <= pages.first <= INT32_MAX - keys.shape[2], "a cache is too long")
        centers, spreads = (None, None) if pages.key_profile is None else pages.key_profile
        require(spreads is None or pages.key_scales is not None, "float keys have a profile")
        return structs.KvLayer(
            self._pages(keys, pages.key_scales, keys, heads),
            self._pages(pages.values, pages.value_scales, keys, heads),
            self._dense("the keys' centers", centers, [torch.float32], heads.keys, heads.dim),
            self._dense("the keys' spreads", spreads, [torch.float32], heads.keys, heads.dim),
            structs.DTYPES.index(keys.dtype),
            keys.shape[0],
            keys.shape[2],
            pages.first,
        )

    def _kv(self, table: KvTable, batch: Batch) -> _EncodedKv:
        encoded = table.memo
        if encoded is None or encoded.owner is not self._identity or encoded.addresses.have_moved():
            require(max(self._heads) < len(table.layers), "the cache has too few layers")
            layers = (structs.KvLayer * len(table.layers))()
            for index, heads in self._heads.items():
                layers[index] = self._kv_layer(table.layers[index], heads)
            used = [table.layers[index] for index in self._heads]
            encoded = table.memo = _EncodedKv(
                self._identity,
                Addresses(used),
                layers,
                min(pages.keys.shape[0] for pages in used),
                max(pages.first for pages in used),
                {(pages.first, pages.keys.shape[2]) for pages in used},
            )
        width = 1 if batch.block_table is None else batch.block_table.shape[1]
        room = min(first + size * width for first, size in encoded.reach)
        require(max(batch.key_counts) <= room, "a sequence is longer than its cache")
        require(batch.pages_used <= encoded.fewest_pages, "the cache has too few pages")
        past = min(
            keys - queries * self._queries_are_keys
            for keys, queries in zip(batch.key_counts, batch.query_counts, strict=True)
        )
        require(past >= encoded.last_first, "a token comes before the start of its cache")
        return encoded

    def step(self, step: Step, buffers: Sequence[ops.Buffer], uses_kv: bool) -> Any:
        """Encode a step for ops that use `buffers`. The result is valid while `step` lives."""
        batch = step.batch
        tokens, sequences = batch.tokens, batch.sequences
        require(min(batch.query_counts) >= 0 and tokens <= INT32_MAX, "a token count is absurd")
        out = structs.Step(
            ids=self._dense("the ids", step.ids, [torch.int64], tokens),
            positions=self._dense("the positions", step.positions, [torch.int64], tokens),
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
