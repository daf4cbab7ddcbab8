"""Encodes the ops of a plan, once."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import torch

from .. import ops, structs
from . import checks
from .checks import FLOAT_DTYPES, INT32_MAX, TILE_ALIGNMENT, Addresses, Checker, require


class OpEncoder(Checker):
    def __init__(self, plan_ops: Sequence[ops.Op], device: torch.device) -> None:
        super().__init__(device)
        self._buffers: dict[ops.Buffer, int] = {}
        self._heads: dict[int, ops.Heads] = {}
        self._queries_are_keys = False
        self.addresses = Addresses(plan_ops)
        self.ops = (structs.Op * len(plan_ops))(*map(self._op, plan_ops))
        require(len(self._buffers) <= structs.MAX_BUFFERS, "the plan has too many buffers")

    def op_address(self, index: int) -> int:
        return ctypes.addressof(self.ops) + index * structs.OP_SIZE

    def _buffer(self, buffer: ops.Buffer | None, width: int | None = None) -> Any:
        if buffer is None:
            return structs.Buffer()
        require(0 < buffer.width <= INT32_MAX, f"buffer {buffer.name} has no usable width")
        require(width in (None, buffer.width), f"{buffer} should be {width} wide")
        return structs.Buffer(self._buffers.setdefault(buffer, len(self._buffers)), buffer.width)

    def _segment(self, segment: ops.Segment, columns: int) -> Any:
        format, rows = segment.format, segment.rows
        require(format.name in structs.FORMATS, f"there is no kernel for {format.name}")
        require(segment.columns == columns, f"a weight's {segment.columns} columns meet {columns}")
        require(0 < rows <= INT32_MAX, "a weight has no usable number of rows")
        shape = format.stored_shape(rows, columns)
        stored = segment.data
        transposed = format.group_rows == 1 and stored.ndim == 2 and not stored.is_contiguous()
        if transposed:
            stored, shape = stored.T, shape[::-1]
        data = self._dense("a weight", stored, [format.stored_dtype], *shape)
        if format.group_rows > 1:
            require((data or 0) % TILE_ALIGNMENT == 0, "a packed weight is misaligned")
        permutation = self._dense("a permutation", segment.permutation, [torch.int32], columns)
        if segment.permutation is not None:
            low, high = segment.permutation.aminmax()
            require(bool(low >= 0) and bool(high < columns), "a permutation is out of range")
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
        require(segment.data.is_contiguous(), "a table is not contiguous")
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
        require(min(heads.queries, heads.keys, heads.dim) > 0, f"{heads} is empty")
        require(heads.queries % heads.keys == 0, f"{heads} makes unequal groups")
        require(heads.dim <= ops.MAX_HEAD_DIM, f"{heads} is too wide")
        require(layer >= 0, "a layer index is negative")
        require(self._heads.setdefault(layer, heads) == heads, f"layer {layer} has two shapes")
        return structs.Heads(heads.queries, heads.keys, heads.dim, heads.grouped)

    def _linear(self, op: ops.Linear) -> Any:
        rows = [segment.rows for segment in op.segments]
        require(0 < len(rows) <= structs.MAX_SEGMENTS, f"a linear has {len(rows)} segments")
        require(op.input != op.output, "a linear overwrites its input")
        if op.gated:
            kinds = {(segment.rows, segment.format.name) for segment in op.segments}
            require(len(rows) == 2 and len(kinds) == 1, "a gated linear needs two like segments")
        width, first = rows[0] if op.gated else sum(rows), op.first_column or 0
        require(0 <= first <= op.output.width - width, f"{width} results overrun {op.output}")
        return structs.LinearOp(
            structs.Segments(*(self._segment(each, op.input.width) for each in op.segments)),
            self._norm(op.norm, op.input.width),
            self._buffer(op.input),
            self._buffer(op.output, width if op.first_column is None else None),
            len(rows),
            op.gated,
            structs.ACTIVATIONS.index(op.activation),
            structs.COMBINES.index(op.combine),
            op.scale,
            first,
        )

    def _normalize(self, op: ops.Normalize) -> Any:
        span = op.span
        fits = span.step == 1 and 0 <= span.start < span.stop <= op.input.width
        require(fits and op.groups > 0 and len(span) % op.groups == 0, "a norm's columns are odd")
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
        require(op.groups > 0 and op.output.width % op.groups == 0, "a gate's groups are unequal")
        has_ups = op.interleaved or op.input.width != op.output.width
        return structs.GateOp(
            self._buffer(op.input, (1 + has_ups) * op.output.width),
            self._buffer(op.output),
            structs.ACTIVATIONS.index(op.activation),
            op.groups,
            op.interleaved,
            math.inf if op.limit is None else op.limit,
            op.up_offset,
        )

    def _route(self, op: ops.Route) -> Any:
        rule, chosen = op.routing, op.routing.chosen
        size, rest = divmod(op.logits.width, max(rule.groups, 1))
        are_sane = 0 < rule.open_groups <= rule.groups <= 16 and not rest and size < 2**20
        can_rank = rule.open_groups == rule.groups or (size > 1 and rule.bias is not None)
        require(are_sane and can_rank, "the groups of experts are unequal, or cannot be ranked")
        require(chosen <= size * rule.open_groups, "more experts are chosen than there are")
        require(op.logits != op.output, "routing overwrites its input")
        return structs.RouteOp(
            self._vector("a router's bias", rule.bias, op.logits.width),
            self._buffer(op.logits),
            self._buffer(op.output, 2 * chosen),
            structs.SCORINGS.index(rule.scoring),
            rule.groups,
            rule.open_groups,
            rule.normalizes,
            rule.scale,
        )

    def _expert_linear(self, op: ops.ExpertLinear) -> Any:
        stack, chosen = op.experts, op.routes.width // 2
        data, scales, count = stack.data, stack.column_scale, len(stack.data)
        require(0 < count * stack.rows <= INT32_MAX, "a stack has no usable number of experts")
        require(stack.permutation is None, "experts have a permutation")
        require(scales is None or len(scales) == count, "experts and their scales differ in number")
        require(
            op.input.width in (stack.columns, chosen * stack.columns), "experts get a wrong width"
        )
        require(op.output not in (op.input, op.routes), "experts overwrite their input")
        stride = data.stride(0) * data.itemsize
        require(
            stack.format.group_rows == 1 or stride % TILE_ALIGNMENT == 0, "experts are misaligned"
        )
        first = self._segment(stack.expert(0), stack.columns)
        first.data, first.column_scale = (
            checks.address_of(data),
            None if scales is None else checks.address_of(scales),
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
        require(rest == 0 and parts <= op.weights.width, "a mix lacks a weight for some part")
        require(op.output not in (op.input, op.weights), "a mix overwrites its input")
        return structs.MixOp(*buffers, op.adds, op.scale)

    def _rope_append(self, op: ops.RopeAppend) -> Any:
        self._queries_are_keys = True
        heads, angles = op.heads, op.angles
        fits = angles is None or (angles.width % 2 == 0 and angles.width <= heads.dim)
        require(fits, "the rotary width is odd, or wider than a head")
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
        require(op.queries.width >= least, "the queries' buffer is too narrow")
        require(op.queries != op.output, "attention overwrites its queries")
        require(op.window is None or op.window > 0, "a window is not positive")
        require(op.softcap is None or op.softcap > 0, "a soft cap is not positive")
        if op.blocks is not None:
            *counts, step, first = astuple(op.blocks)
            sane = 0 < min(counts) <= max(counts) < 2**24 and 0 <= first < 2**24
            sane = sane and 0 <= step * (first + heads.queries) < 2**24
            require(sane, f"{op.blocks} is out of range")
            blocks = structs.BlockPattern(*counts, step, first)
        return structs.AttentionOp(
            self._vector("the sinks", op.sinks, heads.queries),
            self._vector("the slopes", op.slopes, heads.queries),
            self._buffer(op.queries),
            self._buffer(op.output, heads.query_width),
            self._attention_heads(heads, op.layer),
            blocks,
            op.layer,
            min(op.window or 0, INT32_MAX),
            op.causal,
            op.scale,
            op.softcap or 0,
        )

    def _body(self, op: ops.Op) -> Any:
        match op:
            case ops.Embed(table, output):
                plain = table.bias is table.permutation is None
                require(plain, "an embedding table has a bias or a permutation")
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
