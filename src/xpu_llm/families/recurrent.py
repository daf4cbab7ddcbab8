"""Reads recurrent blocks that have Transformers' usual names and attributes."""

import math
from typing import Any

from torch import Tensor

from ..backends.ops import Activation, DeltaHeads, Norm, ScanHeads
from .reading import first_of, norm_of, required_norm
from .spec import DeltaNetSpec, MambaSpec, NotFusable, ShortConvSpec

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise NotFusable(f"the kernels have no {name} in a recurrent block")
    return _ACTIVATIONS[name]


def _taps(conv: Any, may_have_bias: bool = False) -> Tensor:
    if conv.bias is not None and not may_have_bias:
        raise NotFusable("its recurrent block has another convolution than the kernels")
    return conv.weight.detach()[:, 0]


def _gated_norm(module: Any) -> tuple[Norm, Activation]:
    return required_norm(module), _activation(getattr(module, "activation", "silu"))


def delta_net_of(module: Any) -> DeltaNetSpec:
    norm, gate = _gated_norm(first_of(module, "norm", "o_norm"))
    grouped = hasattr(module, "in_proj_qkvz")
    qkvz: tuple[Any, ...]
    ba: tuple[Any, ...]
    if grouped:
        qkvz, ba = (module.in_proj_qkvz,), (module.in_proj_ba,)
    elif hasattr(module, "in_proj_qkv"):
        qkvz, ba = (module.in_proj_qkv, module.in_proj_z), (module.in_proj_b, module.in_proj_a)
    else:
        qkvz = module.q_proj, module.k_proj, module.v_proj, module.g_proj
        ba = module.b_proj, module.a_proj
    return DeltaNetSpec(
        qkvz,
        ba,
        first_of(module, "out_proj", "o_proj"),
        DeltaHeads(module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim),
        _taps(module.conv1d),
        _activation(module.activation),
        module.A_log.detach(),
        module.dt_bias.detach(),
        norm,
        grouped,
        gate,
        beta_scale=2 if getattr(module, "allow_neg_eigval", False) else 1,
    )


def kda_of(module: Any) -> DeltaNetSpec:
    """Kimi Delta Attention: a delta net with a decay for each channel of a key."""
    forget, (norm, gate) = module.forget_gate, _gated_norm(module.o_norm)
    gates = first_of(module, "g_proj") or (module.g_a_proj, module.g_b_proj)
    decays = first_of(forget, "f_proj") or (forget.f_a_proj, forget.f_b_proj)
    return DeltaNetSpec(
        (module.q_proj, module.k_proj, module.v_proj, gates),
        (module.b_proj, decays),
        module.o_proj,
        DeltaHeads(module.num_heads, module.num_heads, module.head_dim, module.head_dim),
        _taps(module.conv1d),
        _activation(module.activation),
        forget.A_log.detach().view(-1),
        forget.dt_bias.detach(),
        norm,
        gate_activation=gate,
        lowest_decay=forget.lower_bound if getattr(forget, "safe_gate", False) else None,
    )


def mamba_of(module: Any) -> MambaSpec:
    if tuple(module.time_step_limit) != (0, math.inf):
        # Transformers applies it to a prompt, and not to a single token.
        raise NotFusable("the kernels have no time_step_limit")
    heads = ScanHeads(module.num_heads, module.n_groups, module.head_dim, module.ssm_state_size)
    bias, scales = module.conv1d.bias, first_of(module, "mup_vector")
    group_size = first_of(module.norm, "group_size")
    return MambaSpec(
        module.in_proj,
        module.out_proj,
        heads,
        _taps(module.conv1d, may_have_bias=True),
        None if bias is None else bias.detach(),
        _activation(module.activation),
        module.A_log.detach(),
        module.dt_bias.detach(),
        module.D.detach(),
        norm_of(module.norm),
        heads.width // group_size if group_size else getattr(module.norm, "n_groups", 1),
        getattr(module.norm, "norm_before_gate", False),
        getattr(module, "ssm_in_multiplier", 1),
        None if scales is None else scales.view(-1),
    )


def short_conv_of(module: Any) -> ShortConvSpec:
    return ShortConvSpec(module.in_proj, module.out_proj, _taps(module.conv))
