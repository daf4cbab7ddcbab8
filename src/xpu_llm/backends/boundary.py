"""Turns ops and steps into the structs that native code reads.

No address crosses anywhere else, and none crosses before its tensor's dtype, shape, strides and
device have been checked.
"""

import ctypes
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, is_dataclass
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
        stored = segment.data
        transposed = format.group_rows == 1 and stored.ndim == 2 and not stored.is_contiguous()
        if transposed:
            stored, shape = stored.T, shape[::-1]
        data = self._dense("a weight", stored, [format.stored_dtype], *shape)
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
            transposed,
        )

    def lone_segment(self, segment: ops.Segment) -> Any:
        """For a kernel that reads whole rows."""
        _require(segment.data.is_contiguous(), "a table is not contiguous")
        return self._segment(segment, segment.columns)

    def _norm(self, norm: ops.Norm | None, width: int) -> Any:
        if norm is None:
            return structs.Norm()
        return structs.Norm(
            self._vector("a norm's weight", norm.weight, width),
            self._vector("a norm's bias", norm.bias, width),
            structs.NORM_KINDS.index(norm.kind),
            norm.eps,
            norm.weight_offset,
        )

    def _attention_heads(self, heads: ops.Heads, layer: int) -> Any:
        _require(min(heads.queries, heads.keys, heads.dim) > 0, f"{heads} is empty")
        _require(heads.queries % heads.keys == 0, f"{heads} makes unequal groups")
        _require(heads.dim <= ops.MAX_HEAD_DIM, f"{heads} is too wide")
        _require(layer >= 0, "a layer index is negative")
        _require(self._heads.setdefault(layer, heads) == heads, f"layer {layer} has two shapes")
        return structs.Heads(heads.queries, heads.keys, heads.dim, heads.grouped)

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
            op.scale,
        )

    def _normalize(self, op: ops.Normalize) -> Any:
        span = op.span
        fits = span.step == 1 and 0 <= span.start < span.stop <= op.input.width
        _require(fits and op.groups > 0 and len(span) % op.groups == 0, "a norm's columns are odd")
        return structs.NormOp(
            self._norm(op.norm, len(span)),
            self._buffer(op.input),
            self._buffer(op.output, op.input.width),
            span.start,
            op.groups,
            len(span) // op.groups,
            op.adds,
            op.scale,
        )

    def _gate(self, op: ops.Gate) -> Any:
        _require(op.groups > 0 and op.output.width % op.groups == 0, "a gate's groups are unequal")
        return structs.GateOp(
            self._buffer(op.input, 2 * op.output.width),
            self._buffer(op.output),
            structs.ACTIVATIONS.index(op.activation),
            op.groups,
            op.interleaved,
            math.inf if op.limit is None else op.limit,
            op.up_offset,
        )

    def _route(self, op: ops.Route) -> Any:
        chosen = op.output.width // 2
        size, rest = divmod(op.logits.width, max(op.groups, 1))
        are_sane = 0 < op.open_groups <= op.groups <= 16 and not rest and size < 2**20
        can_rank = op.open_groups == op.groups or (size > 1 and op.bias is not None)
        _require(are_sane and can_rank, "the groups of experts are unequal, or cannot be ranked")
        _require(chosen <= size * op.open_groups, "more experts are chosen than there are")
        _require(op.logits != op.output, "routing overwrites its input")
        return structs.RouteOp(
            self._vector("a router's bias", op.bias, op.logits.width),
            self._buffer(op.logits),
            self._buffer(op.output, 2 * chosen),
            structs.SCORINGS.index(op.scoring),
            op.groups,
            op.open_groups,
            op.normalizes,
            op.scale,
        )

    def _expert_linear(self, op: ops.ExpertLinear) -> Any:
        stack, chosen = op.experts, op.routes.width // 2
        data, scales, count = stack.data, stack.column_scale, len(stack.data)
        _require(0 < count * stack.rows <= _INT32_MAX, "a stack has no usable number of experts")
        _require(stack.permutation is None, "experts have a permutation")
        _require(
            scales is None or len(scales) == count, "experts and their scales differ in number"
        )
        _require(
            op.input.width in (stack.columns, chosen * stack.columns), "experts get a wrong width"
        )
        _require(op.output not in (op.input, op.routes), "experts overwrite their input")
        stride = data.stride(0) * data.itemsize
        _require(
            stack.format.group_rows == 1 or stride % TILE_ALIGNMENT == 0, "experts are misaligned"
        )
        first = self._segment(stack.expert(0), stack.columns)
        first.data, first.column_scale = (
            address_of(data),
            None if scales is None else address_of(scales),
        )
        first.bias.data = self._dense(
            "the experts' biases", stack.bias, FLOAT_DTYPES, count, stack.rows
        )
        return structs.ExpertLinearOp(
            first,
            stride,
            0 if scales is None else scales.stride(0),
            self._buffer(op.input),
            self._buffer(op.routes, 2 * chosen),
            self._buffer(op.output, chosen * stack.rows),
            count,
            stack.columns,
        )

    def _mix(self, op: ops.Mix) -> Any:
        buffers = [self._buffer(each) for each in (op.input, op.weights, op.output)]
        parts, rest = divmod(op.input.width, op.output.width)
        _require(rest == 0 and parts <= op.weights.width, "a mix lacks a weight for some part")
        _require(op.output not in (op.input, op.weights), "a mix overwrites its input")
        return structs.MixOp(*buffers, op.adds, op.scale)

    def _rope_append(self, op: ops.RopeAppend) -> Any:
        self._queries_are_keys = True
        heads, angles = op.heads, op.angles
        fits = angles is None or (angles.width % 2 == 0 and angles.width <= heads.dim)
        _require(fits, "the rotary width is odd, or wider than a head")
        return structs.RopeAppendOp(
            self._norm(op.query_norm, heads.dim),
            self._norm(op.key_norm, heads.dim),
            self._buffer(op.qkv, heads.qkv_width),
            self._buffer(angles),
            self._buffer(op.query_scales, 1),
            self._attention_heads(heads, op.layer),
            op.layer,
            op.interleaved,
        )

    def _attention(self, op: ops.Attention) -> Any:
        heads, blocks = op.heads, structs.BlockPattern()
        self._queries_are_keys |= op.causal or op.window is not None or op.uses_positions
        least = heads.qkv_width if heads.grouped else heads.query_width
        _require(op.queries.width >= least, "the queries' buffer is too narrow")
        _require(op.queries != op.output, "attention overwrites its queries")
        _require(op.window is None or op.window > 0, "a window is not positive")
        _require(op.softcap is None or op.softcap > 0, "a soft cap is not positive")
        if op.blocks is not None:
            *counts, step = astuple(op.blocks)
            sane = 0 < min(counts) <= max(counts) < 2**24 and 0 <= step * heads.queries < 2**24
            _require(sane, f"{op.blocks} is out of range")
            blocks = structs.BlockPattern(*counts, step)
        return structs.AttentionOp(
            self._vector("the sinks", op.sinks, heads.queries),
            self._vector("the slopes", op.slopes, heads.queries),
            self._buffer(op.queries),
            self._buffer(op.output, heads.query_width),
            self._attention_heads(heads, op.layer),
            blocks,
            op.layer,
            min(op.window or 0, _INT32_MAX),
            op.causal,
            op.scale,
            op.softcap or 0,
        )

    def _body(self, op: ops.Op) -> Any:
        match op:
            case ops.Embed(table, output):
                plain = table.bias is table.permutation is None
                _require(plain, "an embedding table has a bias or a permutation")
                return structs.EmbedOp(
                    self.lone_segment(table), self._buffer(output, table.columns)
                )
            case ops.RopeTable(frequencies, scale, output):
                vector = self._vector("the rope frequencies", frequencies, output.width // 2)
                return structs.RopeTableOp(
                    vector, self._buffer(output, 2 * len(frequencies)), scale
                )
            case ops.Normalize():
                return self._normalize(op)
            case ops.Linear():
                return self._linear(op)
            case ops.Gate():
                return self._gate(op)
            case ops.Route():
                return self._route(op)
            case ops.ExpertLinear():
                return self._expert_linear(op)
            case ops.Mix():
                return self._mix(op)
            case ops.RopeAppend():
                return self._rope_append(op)
            case ops.Attention():
                return self._attention(op)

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
        if (positions := step.key_positions) is not None:
            shape = sequences, out.max_length
            out.key_positions = self._dense("the keys' positions", positions, [torch.int32], *shape)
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
