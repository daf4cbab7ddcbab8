"""How tensor parallelism divides each kind of block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..backends.ops import BLOCK, Norm
from ..compiler.linears import Projection
from ..families.spec import (
    AttentionSpec,
    CallSpec,
    DeltaNetSpec,
    ExpertsSpec,
    Gating,
    LatentAttentionSpec,
    LayerInputSpec,
    MambaSpec,
    MlpSpec,
    ShortConvSpec,
)
from ..quant.cutting import column_unit, held_columns
from ..quant.formats import Format
from .cuts import Columns, Cut, Cuts, HeadShare, Rows, Shared, channels_of
from .outline import height_of, is_turned, width_of

# PyTorch's grouped products need rows of whole 16-byte words.
_FEWEST_EXPERT_CHANNELS = 8


class Indivisible(Exception):
    """No `tp_size` can divide this block. The message says why."""


class Uneven(Exception):
    """This `tp_size` cannot. The message names what there is too little of."""


@dataclass(frozen=True)
class Place:
    part: int
    parts: int
    layer: int = 0
    format_of: Callable[[nn.Module, str], Format | None] = lambda module, attribute: None

    def heads(self, count: int, groups: int, kind: str) -> HeadShare:
        if count % self.parts:
            raise Uneven(f"{count} {kind} heads")
        return HeadShare.of(count, groups, self.part, self.parts)

    def channels(self, width: int, units: Sequence[int], kind: str, turn: int = 0) -> range:
        if width < units[-1] * self.parts:
            raise Uneven(f"{width} channels of {kind}")
        return channels_of(width, units, (self.part + turn) % self.parts, self.parts)

    def inputs_of(self, output: nn.Module, kind: str) -> range:
        unit = column_unit(self.format_of(output, "weight"))
        return self.channels(width_of(output), (unit, BLOCK, 1), kind)


@dataclass(frozen=True)
class Vector:
    """A small tensor with entries for each head or channel, as a spec shows it."""

    values: Tensor
    rows: Rows
    sizes: dict[str, int] = field(default_factory=dict)
    """For the module that holds it."""


@dataclass
class BlockShare:
    linears: Cuts
    sizes: dict[str, int] = field(default_factory=dict)
    """Attributes of the block's module. A name that is missing here makes the self-check fail."""
    vectors: list[Vector] = field(default_factory=list)
    split_norms: dict[str, HeadShare] = field(default_factory=dict)
    """By their fields in the spec, the norms whose groups reach over several ranks."""
    stacks: dict[str, Cut] = field(default_factory=dict)
    """By the names of the experts' parameters."""

    def add(self, rows: Rows, *tensors: Tensor | None, **sizes: int) -> None:
        self.vectors += [Vector(each, rows, sizes) for each in tensors if each is not None]

    def add_convolution(self, rows: Rows, *tensors: Tensor | None) -> None:
        sizes = dict.fromkeys(["in_channels", "out_channels", "groups"], rows.count)
        self.add(rows, *tensors, **sizes)

    def add_norm(self, name: str, norm: Norm, rows: Rows, groups: HeadShare) -> None:
        """One whose groups are those of heads."""
        if norm.kind != "rms" or norm.weight is None or norm.bias is not None:
            raise Indivisible("a norm across its heads is not a plain RMS norm")
        self.add(rows, norm.weight, n_groups=groups.groups, group_size=rows.count // groups.groups)
        if groups.firsts.step < groups.whole_size:
            self.split_norms[name] = groups


def _side_by_side(projections: Sequence[Projection], rows: Rows) -> Cuts:
    """Of a pair of linears, each rank has all of the narrow first one."""
    cuts: Cuts = {}
    start = 0
    for each in projections:
        linear = each[1] if isinstance(each, tuple) else each
        cuts[linear] = rows.among(range(start, start := start + height_of(linear)))
    return cuts


def _gate(gate: nn.Module | None, heads: HeadShare) -> Cuts:
    every = heads.whole_groups * heads.whole_size
    return {} if gate is None else {gate: heads.rows(height_of(gate) // every)}


def _attention(spec: AttentionSpec, place: Place) -> BlockShare:
    if spec.slopes is not None:
        raise Indivisible("its heads have ALiBi slopes")
    whole, dim = spec.heads, spec.heads.dim
    heads = place.heads(whole.queries, whole.keys, "attention")
    kv = [Shared(dim)] * (2 if spec.shared_from is None else 0)
    rows = heads.rows(dim * (1 + spec.gated), *kv, grouped=whole.grouped)
    share = BlockShare(
        _side_by_side(spec.qkv, rows) | _gate(spec.gate, heads) | {spec.output: heads.columns(dim)},
        {
            **dict.fromkeys(["num_heads", "num_attention_heads"], heads.count),
            **dict.fromkeys(["num_key_value_heads", "num_kv_heads", "kv_heads"], heads.groups),
            **dict.fromkeys(["embed_dim", "split_size"], heads.count * dim),
            "kv_dim": heads.groups * dim,
            "num_key_value_groups": heads.count // heads.groups,
            "first_head": heads.firsts.start,
        },
    )
    share.add(heads.rows(1), spec.sinks)
    for name, kind in ("query_norm", int), ("key_norm", Shared):
        if isinstance(norm := getattr(spec, name), tuple):
            raise Indivisible("each of its heads has a norm module of its own")
        if norm is None or norm.weight is None or norm.weight.numel() == dim:
            continue
        if norm.weight.ndim == 2:
            share.add(heads.rows(kind(1)), norm.weight, norm.bias)
        else:
            # All KV heads have equally many copies, so these leave the mean as it is.
            as_one = place.heads(whole.queries, 1, "attention")
            share.add_norm(name, norm, heads.rows(kind(dim)), as_one)
    return share


def _latent_attention(spec: LatentAttentionSpec, place: Place) -> BlockShare:
    """Each rank computes and caches all of the latent."""
    count = spec.heads.queries
    heads = place.heads(count, 1, "attention")
    cuts: Cuts = {
        each: heads.rows(height_of(each) // count) for each in (spec.queries, spec.expansion)
    }
    cuts[spec.output] = heads.columns(width_of(spec.output) // count)
    return BlockShare(cuts | _gate(spec.gate, heads), {"num_heads": heads.count})


def _delta_net(spec: DeltaNetSpec, place: Place) -> BlockShare:
    whole = spec.heads
    heads = place.heads(whole.values, whole.keys, "delta net")
    key, value, decays = Shared(whole.key_dim), whole.value_dim, len(spec.dt_bias) // whole.values
    convolved = heads.rows(key, key, value)
    share = BlockShare(
        _side_by_side(spec.qkvz, heads.rows(key, key, value, value, grouped=spec.grouped))
        | _side_by_side(spec.ba, heads.rows(1, decays, grouped=spec.grouped))
        | {spec.output: heads.columns(value)},
        {
            **dict.fromkeys(["num_v_heads", "num_heads"], heads.count),
            **dict.fromkeys(["value_dim", "qkv_dim"], heads.count * value),
            "num_k_heads": heads.groups,
            "key_dim": heads.groups * key,
            "conv_dim": convolved.count,
        },
    )
    share.add_convolution(convolved, spec.conv_weight)
    share.add(heads.rows(1), spec.a_log, **share.sizes)
    share.add(heads.rows(decays), spec.dt_bias)
    return share


def _mamba(spec: MambaSpec, place: Place) -> BlockShare:
    whole, dim, state = spec.heads, spec.heads.dim, Shared(spec.heads.state_dim)
    heads = place.heads(whole.count, whole.groups, "Mamba")
    projected, convolved = heads.rows(dim, dim, state, state, 1), heads.rows(dim, state, state)
    share = BlockShare(
        {spec.input: projected, spec.output: heads.columns(dim)},
        {
            "num_heads": heads.count,
            "n_groups": heads.groups,
            "intermediate_size": heads.count * dim,
            "conv_dim": convolved.count,
        },
    )
    share.add_convolution(convolved, spec.conv_weight, spec.conv_bias)
    share.add(heads.rows(1), spec.a_log, spec.dt_bias, spec.skip)
    share.add(projected, spec.input_scales)
    if spec.norm is not None:
        if whole.count % spec.norm_groups:
            raise Indivisible("the groups of its norm end inside a head")
        groups = place.heads(whole.count, spec.norm_groups, "Mamba")
        share.add_norm("norm", spec.norm, heads.rows(dim), groups)
    return share


def _in_each_part(own: range, width: int, parts: int) -> list[range]:
    return [range(own.start + each * width, own.stop + each * width) for each in range(parts)]


def _short_convolution(spec: ShortConvSpec, place: Place) -> BlockShare:
    own = place.inputs_of(spec.output, "a convolution")
    rows = Rows(_in_each_part(own, len(spec.conv_weight), 3))
    share = BlockShare({spec.input: rows, spec.output: Columns(own)})
    share.add_convolution(Rows([own]), spec.conv_weight)
    return share


def _first_rows(own: range, held: range, width: int, rows: int, gating: Any) -> Rows:
    """Of an MLP's first linear, with `rows` in all. Channels that are only `held` get zeros."""
    is_interleaved = isinstance(gating, Gating) and gating.interleaved
    step, parts = (2, 1) if is_interleaved else (1, rows // width)
    before, after = (
        range(step * (held.start - own.start), 0),
        range(step * (own.stop - held.stop), 0),
    )
    runs = _in_each_part(range(step * own.start, step * own.stop), width, parts)
    return Rows([each for run in runs for each in (before, run, after) if each])


def _mlp(spec: MlpSpec, place: Place) -> BlockShare:
    own, width = place.inputs_of(spec.output, "an MLP"), width_of(spec.output)
    rows = _first_rows(own, own, width, height_of(spec.inputs[0]), spec.activation)
    cuts: Cuts = dict.fromkeys(spec.inputs, rows)
    return BlockShare(cuts | {spec.output: Columns(own)})


def _experts(spec: ExpertsSpec, place: Place) -> BlockShare:
    """Each rank has some channels of every expert, so all have as much to do for any token."""
    experts = spec.experts
    if spec.gating.activation == "sigmoid":
        raise Indivisible("the activation of its experts does not keep zeros")
    up = "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj"
    rows = getattr(experts, up).shape[2 if is_turned(experts, up) else 1]
    width = experts.down_proj.shape[1 if is_turned(experts, "down_proj") else 2]
    format = place.format_of(experts, "down_proj")
    units = max(column_unit(format), BLOCK), BLOCK, _FEWEST_EXPERT_CHANNELS
    # An expert may have only three super-blocks, so the ranks take turns with the larger part.
    own = place.channels(width, units, "an expert", turn=place.layer)
    held = held_columns(own, width, format)
    first = _first_rows(own, held, width, rows, spec.gating)
    share = BlockShare({}) if spec.shared is None else _mlp(spec.shared, place)
    share.stacks = {up: first, "down_proj": Columns(own)}
    share.sizes = dict.fromkeys(["intermediate_dim", "intermediate_size", "expert_dim"], len(held))
    if spec.latent is not None:
        # It gets a term of the experts' sum, so only one rank may add its bias.
        share.linears[spec.latent[1]] = Columns(range(width_of(spec.latent[1])))
    return share


_KINDS: dict[type, Callable[[Any, Place], BlockShare]] = {
    AttentionSpec: _attention,
    LatentAttentionSpec: _latent_attention,
    DeltaNetSpec: _delta_net,
    MambaSpec: _mamba,
    ShortConvSpec: _short_convolution,
    MlpSpec: _mlp,
    ExpertsSpec: _experts,
}


def share_of(body: Any, place: Place) -> BlockShare | None:
    """None for a block that is too small to be worth an all-reduce, which each rank has whole."""
    if isinstance(body, LayerInputSpec):
        return None
    if isinstance(body, CallSpec):
        raise Indivisible(f"its {type(body.module).__name__} runs outside the kernels")
    if type(body) not in _KINDS:
        raise Indivisible(f"one of its blocks is a {type(body).__name__}")
    return _KINDS[type(body)](body, place)
