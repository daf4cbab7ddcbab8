"""Turns ops and steps into the structs that native code reads.

No address crosses anywhere else, and none crosses before its tensor's dtype, shape, strides and
device have been checked.
"""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from . import ops, structs
from .step import Batch, KvPages, KvTable, Step

FLOAT_DTYPES = structs.DTYPES[:3]
# SYCL kernels read tiles 16 bytes at a time.
TILE_ALIGNMENT = 16
_INT32_MAX = 2**31 - 1


def address_of(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    _require(address != 0, "a tensor has no memory of its own")
    return address


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"The kernels cannot run this: {problem}.")


class Addresses:
    """Notices when a tensor's memory moves, as it does on being sent to another process."""

    def __init__(self, holders: Iterable[Any]) -> None:
        tensors = (each for each in _tensors_in(tuple(holders)) if type(each) is Tensor)
        # Views share one, and a storage is quicker to ask than a tensor.
        self._storages = list(dict.fromkeys(map(Tensor.untyped_storage, tensors)))
        self._known = list(map(UntypedStorage.data_ptr, self._storages))

    def have_moved(self) -> bool:
        return list(map(UntypedStorage.data_ptr, self._storages)) != self._known


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.detach() if isinstance(value, torch.nn.Parameter) else value
    elif isinstance(value, tuple) or is_dataclass(value):
        for each in value if isinstance(value, tuple) else vars(value).values():
            yield from _tensors_in(each)


@dataclass(frozen=True)
class _EncodedKv:
    owner: object
    addresses: Addresses
    layers: Any
    fewest_pages: int
    last_first: int
    # The longest sequence that every layer can hold, by the number of pages that it has.
    reach: set[tuple[int, int]]


class Encoder:
    """Encodes one plan's ops, and then each step that runs them."""

    def __init__(self, plan_ops: Sequence[ops.Op], device: torch.device) -> None:
        self._device = device
        self._buffers: dict[ops.Buffer, int] = {}
        self._heads: dict[int, ops.Heads] = {}
        self._queries_are_keys = False
        self._identity = object()
        self.addresses = Addresses(plan_ops)
        self.ops = (structs.Op * len(plan_ops))(*map(self._op, plan_ops))
        _require(len(self._buffers) <= structs.MAX_BUFFERS, "the plan has too many buffers")

    def op_address(self, index: int) -> int:
        return ctypes.addressof(self.ops) + index * structs.OP_SIZE

    def _check(
        self, what: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shape: tuple[int, ...]
    ) -> None:
        if tensor.device != self._device or tensor.dtype not in dtypes or tensor.shape != shape:
            raise ValueError(
                f"The kernels cannot run this: {what} is {tensor.dtype} {list(tensor.shape)} on "
                f"{tensor.device}, where they need {' or '.join(map(str, dtypes))} {list(shape)} "
                f"on {self._device}."
            )

    def _dense(
        self, what: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype], *shape: int
    ) -> int | None:
        if tensor is None:
            return None
        self._check(what, tensor, dtypes, shape)
        _require(tensor.is_contiguous(), f"{what} is not contiguous")
        return address_of(tensor)

    def _vector(self, what: str, tensor: Tensor | None, length: int) -> Any:
        if tensor is None:
            return structs.Vector()
        address = self._dense(what, tensor, FLOAT_DTYPES, length)
        return structs.Vector(address, structs.DTYPES.index(tensor.dtype))

    def _buffer(self, buffer: ops.Buffer | None, width: int | None = None) -> Any:
        if buffer is None:
            return structs.Buffer()
        _require(0 < buffer.width <= _INT32_MAX, f"buffer {buffer.name} has no usable width")
        _require(width in (None, buffer.width), f"{buffer} should be {width} wide")
        return structs.Buffer(self._buffers.setdefault(buffer, len(self._buffers)), buffer.width)

    def _segment(self, segment: ops.Segment, columns: int) -> Any:
        format, rows = segment.format, segment.rows
        _require(format.name in structs.FORMATS, f"there is no kernel for {format.name}")
        _require(segment.columns == columns, f"a weight's {segment.columns} columns meet {columns}")
        _require(0 < rows <= _INT32_MAX, "a weight has no usable number of rows")
        shape = format.stored_shape(rows, columns)
        data = self._dense("a weight", segment.data, [format.stored_dtype], *shape)
        if format.group_rows > 1:
            _require((data or 0) % TILE_ALIGNMENT == 0, "a packed weight is misaligned")
        permutation = self._dense("a permutation", segment.permutation, [torch.int32], columns)
        if segment.permutation is not None:
            low, high = segment.permutation.aminmax()
            _require(bool(low >= 0) and bool(high < columns), "a permutation is out of range")
        return structs.Segment(
            data,
            self._dense("a column scale", segment.column_scale, [torch.float32], columns),
            permutation,
            self._vector("a bias", segment.bias, rows),
            structs.FORMATS.index(format.name),
            rows,
        )

    def lone_segment(self, segment: ops.Segment) -> Any:
        return self._segment(segment, segment.columns)

    def _norm(self, norm: ops.Norm | None, width: int) -> Any:
        if norm is None:
            return structs.Norm()
        return structs.Norm(
            self._vector("a norm's weight", norm.weight, width),
            self._vector("a norm's bias", norm.bias, width),
            structs.NORM_KINDS.index(norm.kind),
            norm.eps,
        )

    def _attention_heads(self, heads: ops.Heads, layer: int) -> Any:
        _require(min(heads.queries, heads.keys, heads.dim) > 0, f"{heads} is empty")
        _require(heads.queries % heads.keys == 0, f"{heads} makes unequal groups")
        _require(heads.dim <= ops.MAX_HEAD_DIM, f"{heads} is too wide")
        _require(layer >= 0, "a layer index is negative")
        _require(self._heads.setdefault(layer, heads) == heads, f"layer {layer} has two shapes")
        return structs.Heads(heads.queries, heads.keys, heads.dim)

    def _linear(self, op: ops.Linear) -> Any:
        rows = [segment.rows for segment in op.segments]
        _require(0 < len(rows) <= structs.MAX_SEGMENTS, f"a linear has {len(rows)} segments")
        _require(op.input != op.output, "a linear overwrites its input")
        if op.gated:
            kinds = {(segment.rows, segment.format.name) for segment in op.segments}
            _require(len(rows) == 2 and len(kinds) == 1, "a gated linear needs two like segments")
        return structs.LinearOp(
            structs.Segments(*(self._segment(each, op.input.width) for each in op.segments)),
            self._norm(op.norm, op.input.width),
            self._buffer(op.input),
            self._buffer(op.output, rows[0] if op.gated else sum(rows)),
            len(rows),
            op.gated,
            structs.ACTIVATIONS.index(op.activation),
            structs.COMBINES.index(op.combine),
        )

    def _body(self, op: ops.Op) -> Any:
        match op:
            case ops.Embed(table, output):
                plain = table.bias is table.permutation is None
                _require(plain, "an embedding table has a bias or a permutation")
                return structs.EmbedOp(self._segment(table, output.width), self._buffer(output))
            case ops.RopeTable(frequencies, scale, output):
                vector = self._vector("the rope frequencies", frequencies, output.width // 2)
                return structs.RopeTableOp(
                    vector, self._buffer(output, 2 * len(frequencies)), scale
                )
            case ops.Normalize(norm, source, output):
                buffers = self._buffer(source), self._buffer(output, source.width)
                return structs.NormOp(self._norm(norm, source.width), *buffers)
            case ops.Linear():
                return self._linear(op)
            case ops.RopeAppend(qkv, angles, heads, layer):
                self._queries_are_keys = True
                fits = angles is None or (angles.width % 2 == 0 and angles.width <= heads.dim)
                _require(fits, "the rotary width is odd, or wider than a head")
                buffers = self._buffer(qkv, heads.qkv_width), self._buffer(angles)
                return structs.RopeAppendOp(*buffers, self._attention_heads(heads, layer), layer)
            case ops.Attention(queries, output, heads, layer, scale, window, causal):
                self._queries_are_keys |= causal or window is not None
                _require(queries.width >= heads.query_width, "the queries' buffer is too narrow")
                _require(queries != output, "attention overwrites its queries")
                _require(window is None or window > 0, "a window is not positive")
                return structs.AttentionOp(
                    self._buffer(queries),
                    self._buffer(output, heads.query_width),
                    self._attention_heads(heads, layer),
                    layer,
                    min(window or 0, _INT32_MAX),
                    causal,
                    scale,
                )

    def _op(self, op: ops.Op) -> Any:
        body = self._body(op)
        kind = type(body)
        return structs.Op(structs.OP_KINDS.index(kind), structs.AnyOp(**{kind.__name__: body}))

    def _pages(self, data: Tensor, scales: Tensor | None, like: Tensor, heads: ops.Heads) -> Any:
        shape = (like.shape[0], heads.keys, like.shape[2], heads.dim)
        self._check("a cache tensor", data, [like.dtype], shape)
        _require(data.stride(3) == 1 or heads.dim == 1, "a cache's channels are not adjacent")
        _require((scales is None) == (data.dtype in FLOAT_DTYPES), "only 8-bit codes have scales")
        pages = structs.Pages(address_of(data), None, data.stride()[:3])
        if scales is not None:
            self._check("a cache's scales", scales, [torch.float32], shape[:3])
            pages.scales, pages.scale_strides = address_of(scales), scales.stride()
        return pages

    def _kv_layer(self, pages: KvPages, heads: ops.Heads) -> Any:
        keys = pages.keys
        _require(keys.ndim == 4 and keys.dtype in structs.DTYPES, f"a cache is {keys.dtype}")
        _require(0 <= pages.first <= _INT32_MAX - keys.shape[2], "a cache is too long")
        centers, spreads = (None, None) if pages.key_profile is None else pages.key_profile
        _require(spreads is None or pages.key_scales is not None, "float keys have a profile")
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
            _require(max(self._heads) < len(table.layers), "the cache has too few layers")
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
        _require(max(batch.key_counts) <= room, "a sequence is longer than its cache")
        _require(batch.pages_used <= encoded.fewest_pages, "the cache has too few pages")
        past = min(
            keys - queries * self._queries_are_keys
            for keys, queries in zip(batch.key_counts, batch.query_counts, strict=True)
        )
        _require(past >= encoded.last_first, "a token comes before the start of its cache")
        return encoded

    def step(self, step: Step, buffers: Sequence[ops.Buffer], uses_kv: bool) -> Any:
        """Encode a step for ops that use `buffers`. The result is valid while `step` lives."""
        batch = step.batch
        tokens, sequences = batch.tokens, batch.sequences
        _require(min(batch.query_counts) >= 0 and tokens <= _INT32_MAX, "a token count is absurd")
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
        if uses_kv:
            out.encoded_kv = self._kv(step.kv, batch)
            out.layers = ctypes.addressof(out.encoded_kv.layers)
        if (mask := step.mask) is not None:
            queries = 1 if mask.shape[1] == 1 else out.max_queries
            self._check("the mask", mask, [torch.bool], (sequences, queries, out.max_length))
            _require(mask.stride(2) == 1 or out.max_length == 1, "the mask's keys are not adjacent")
            out.mask, out.mask_sequence_stride = address_of(mask), mask.stride(0)
            out.mask_query_stride = 0 if queries == 1 else mask.stride(1)
        return out
