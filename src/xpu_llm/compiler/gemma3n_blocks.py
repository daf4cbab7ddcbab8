"""LAuReL, and MLPs with sparse activations, as ops."""

import torch

from ..backends import ops
from ..backends.ops import Buffer, Norm, Op
from ..families.spec import Gating, LaurelSpec, NotFusable, SparseMlpSpec
from .linears import Context, Lowered, ending_in, lower_linears, rows_of
from .streams import TINY, means


def lower_laurel(spec: LaurelSpec, norm: Norm | None, context: Context) -> Lowered:
    hidden, low = context.hidden, Buffer("bottleneck", rows_of(spec.left))
    x, term = Buffer("normed", hidden.width), Buffer("block", hidden.width)
    first: list[Op] = [
        ops.Mix(hidden, None, x) if norm is None else ops.Normalize(norm, hidden, x),
        *lower_linears([spec.left], x, low),
        *lower_linears([spec.right], low, term),
        ops.Normalize(spec.norm, term, x, adds=True),
    ]
    return first, [ops.Mix(x, None, hidden)]


def lower_sparse_mlp(spec: SparseMlpSpec, norm: Norm | None, context: Context) -> Lowered:
    mlp, hidden, start = spec.mlp, context.hidden, context.indices([0])
    if isinstance(mlp.activation, Gating) or len(mlp.inputs) != 2 or mlp.gate_scale != 1:
        raise NotFusable("sparse activations need a linear for the gate, and one for the ups")
    gates, inner = (Buffer(name, rows_of(mlp.inputs[0])) for name in ("sparse gates", "mlp"))
    ones = torch.ones(gates.width, dtype=torch.float32, device=context.device)
    cutoff = Buffer("negated cutoff", 1)
    first: list[Op] = [
        *lower_linears(mlp.inputs[:1], hidden, gates, norm),
        # A row's standard deviation is the mean of its product with its own layer norm.
        ops.Normalize(Norm("layer", TINY, -ones * spec.deviations, -ones), gates, inner),
        ops.Gather(gates, inner, start, combine="multiply"),
        *means(inner, cutoff, context),
        ops.Gather(cutoff, gates, start, combine="add", broadcasts=True),
        ops.Gate(gates, gates, "relu"),
        *lower_linears(mlp.inputs[1:], hidden, inner, norm),
        ops.Gather(gates, inner, start, mlp.activation, "multiply"),
    ]
    return ending_in(first, mlp.output, inner, hidden)
